"""Job options in three dialects, our own, Slurm's and LSF's, on command lines and in scripts.

A dialect (`native`, `slurm`, `lsf`) is a table with a row for each option, which gives its names, its help and the
settings that it makes. `table` scans words by such a table into a layer of settings, and `scripts` makes layers of a
script's directives. `translate` merges the layers into the fields of one job. A setting that has the name of a field
of `JobSpec` passes through as it is, so such an option needs nothing here but its row.
"""
