import pytest


@pytest.fixture
def new_token(cluster):
    """Makes tokens as the admin, and revokes those that are left afterwards."""
    before = {token["id"] for token in cluster.api("GET", "/v1/tokens")["tokens"]}
    yield lambda user, role="user", **more: cluster.api("POST", "/v1/tokens", {"user": user, "role": role, **more})
    for token in reversed(cluster.api("GET", "/v1/tokens")["tokens"]):
        if token["id"] not in before:
            cluster.api("DELETE", f"/v1/tokens/{token['id']}")


@pytest.fixture
def held(cluster):
    """Submits one held job, and returns its id."""

    def submit(user="", **spec):
        return cluster.api("POST", "/v1/jobs", {"user": user, "jobs": [{"command": ["true"], "hold": True, **spec}]})[
            "ids"
        ][0]

    return submit
