"""Drains and resumes Slurm nodes."""
