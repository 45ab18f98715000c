"""Receives visitors on a machine. The agent runs it as a process, and never imports it."""
