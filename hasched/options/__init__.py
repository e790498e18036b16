"""Job options in three dialects, our own, Slurm's and LSF's, on command lines and in scripts."""
