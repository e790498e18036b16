"""A TLS connection that has carried much keeps its buffers, so a user may have only so many of those open."""

import json
from contextlib import ExitStack, closing

import pytest

from hasched.controller.api.places import MAX_SWOLLEN, TLS_PIECE
from tests.controller.api.wire import bearer, connect, exchange
from tests.support.cluster import wait_until

SCRIPT = "#" + "x" * 5 * TLS_PIECE


@pytest.mark.parametrize("large", ["answer", "body"])
def test_a_users_further_connections_are_closed_after_a_large_transfer(cluster, new_token, held, large):
    ann, bob = f"ann-{large}", f"bob-{large}"
    leader, jobs = cluster.leader(), {user: held(user, script=SCRIPT) for user in (ann, bob)}
    tokens = {user: bearer(new_token(user)["secret"]) for user in jobs}

    def stays_open(connection, user):
        if large == "answer":
            status, answer = exchange(connection, "GET", f"/v1/jobs/{jobs[user]}/script", headers=tokens[user])
            assert answer["script"] == SCRIPT
        else:
            body = {"jobs": [{"command": ["true"], "script": SCRIPT}]}
            status, answer = exchange(connection, "POST", "/v1/jobs?dry_run=true", body, tokens[user])
        assert status == 200, json.dumps(answer)
        return connection.sock is not None

    with ExitStack() as stack:

        def another():
            return stack.enter_context(closing(connect(cluster, leader, cluster.dir / "w1")))

        kept = [another() for _ in range(MAX_SWOLLEN)]
        assert all(stays_open(each, ann) for each in kept)
        assert not stays_open(another(), ann)
        assert stays_open(kept[0], ann) and stays_open(another(), bob)
        assert exchange(small := another(), "GET", "/v1/whoami", headers=tokens[ann])[0] == 200 and small.sock
        kept[0].close()
        wait_until(lambda: stays_open(another(), ann))
