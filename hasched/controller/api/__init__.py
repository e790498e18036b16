"""The HTTP API: one table of routes drives the router, authorisation and the OpenAPI document."""
