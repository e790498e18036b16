"""A durable replicated log on pysyncobj."""
