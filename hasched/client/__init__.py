"""Talking to a cluster over its HTTP API. Standard library only, until a request has to be retried.

From the bottom up: `http` is one connection, and `transport` finds the leader and retries until a request is answered.
`routes` names each route with the types in `requests` and `answers`. `submission`, `jobs` and `streams` join calls into
what the commands need: batches, pages, long polls and output. `client` and `calls` are the public Python interface
on top of these. `Client` has its further methods from `changes` and `reports`, and `display` prints its results.
"""
