"""A cluster of real processes on loopback, and the faults that can be done to it without root."""
