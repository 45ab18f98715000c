"""The commands that enter a job's machine."""
