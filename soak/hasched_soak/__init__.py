"""Fault injection, checkers and benchmarks that drive hasched from outside."""
