"""Talking to a cluster over its HTTP API. Standard library only, until a request has to be retried."""
