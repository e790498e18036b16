"""A job's input and output."""
