"""The Slurm and LSF commands."""
