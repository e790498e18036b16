"""Slurm's commands, one to a module."""
