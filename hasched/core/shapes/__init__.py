"""A job's request, compiled for the hosts."""
