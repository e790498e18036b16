"""Frozen, typed data that every other part shares. It imports nothing else of ours."""
