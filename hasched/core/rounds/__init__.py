"""Which jobs start now."""
