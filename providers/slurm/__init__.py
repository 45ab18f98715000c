"""Slurm, through its own commands and as an ordinary user."""
