"""The HTTP API.

One table of routes (`table`, of the rows in `route`) drives the router, the check of roles and the OpenAPI document.
`app` takes a request from the socket to its handler, or to `forward` on a follower. `access` says who is calling, and
`bodies` decodes requests and words errors. Each other module has the routes of one subject, whose handlers leave the
work to `hasched.controller.service`.
"""
