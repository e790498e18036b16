"""The API while leaders change, without a quorum, and under overload. These tests have a cluster of their own."""

import asyncio
import json
import resource
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import aiohttp
import pytest

from hasched.controller.api.places import MAX_BYTES, MAX_IN_FLIGHT
from hasched.model.api import MAX_BODY
from tests.controller.api.wire import bearer, connect, event_stream
from tests.support.cluster import CONTROLLERS, Cluster, wait_until

pytestmark = pytest.mark.slow
HELD = {"command": ["true"], "hold": True}


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("faults")) as running:
        yield running


@pytest.fixture
def cluster(own_cluster):
    yield own_cluster
    own_cluster.up()


def submit(cluster, count=1, **spec):
    return cluster.api("POST", "/v1/jobs", {"jobs": [HELD | spec] * count})["ids"]


def until_answered(send):
    """An election on a busy machine may outlast the moment for which a request waits."""
    return wait_until(lambda: answer if (answer := send())[0] != 503 else None, "an answer other than 503")


def test_events_go_on_after_a_failover_with_none_lost_or_repeated(cluster):
    leader, follower = cluster.leader(), cluster.followers()[0]
    with event_stream(cluster, follower, "kinds=job") as events:
        ids = submit(cluster, 5)
        seen = [next(events) for _ in range(2)]
        cluster.kill(leader)
    ids += submit(cluster, 2)
    with event_stream(cluster, follower, "kinds=job", {"Last-Event-ID": seen[-1][0]}) as events:
        seen += [next(events) for _ in range(5)]
    assert [data["id"] for _, _, data in seen] == ids


def test_a_follower_leaves_a_frozen_leader_and_the_woken_one_says_nothing_stale(cluster):
    leader, follower, (job,) = cluster.leader(), cluster.followers()[0], submit(cluster)
    cluster.kill(leader, signum=signal.SIGSTOP)
    try:
        with ThreadPoolExecutor() as pool:
            unkeyed = pool.submit(cluster.http, "POST", "/v1/jobs", {"jobs": [HELD]}, to=follower)
            key = {"Idempotency-Key": "frozen"}
            keyed = until_answered(lambda: cluster.http("POST", "/v1/jobs", {"jobs": [HELD]}, to=follower, headers=key))
            status, answer, _ = unkeyed.result()
        assert keyed[0] == 200
        assert status == 200 or "nothing was changed" in answer["error"]["message"] or answer["error"]["maybe_applied"]
        cluster.api("POST", "/v1/jobs/cancel", {"ids": [job]})
        token = cluster.api("POST", "/v1/tokens", {"user": "alice"})["secret"]
    finally:
        cluster.kill(leader, signum=signal.SIGCONT)
    assert (
        until_answered(lambda: cluster.http("GET", f"/v1/jobs/{job}", to=leader, token=token))[1]["state"]
        == "cancelled"
    )


def test_a_handover_that_is_retried_happens_once(cluster):
    before = cluster.leader()
    heir = cluster.api("POST", "/v1/leader/transfer", key="handover")["leader"]
    assert cluster.api("POST", "/v1/leader/transfer", key="handover")["leader"] == heir == cluster.leader() != before
    assert cluster.api("POST", "/v1/leader/transfer", {"to": before})["leader"] == before == cluster.leader()


def test_without_a_quorum_every_answer_says_so(cluster):
    survivor, (job,) = cluster.leader(), submit(cluster)
    for name in cluster.followers():
        cluster.kill(name)
    for path, token in ((f"/v1/jobs/{job}", None), ("/v1/jobs/999999999", None), ("/v1/jobs", "hs_unknown")):
        status, _, headers = cluster.http("GET", path, to=survivor, token=token)
        assert (status, headers["Retry-After"]) == (503, "1")
    status, answer, headers = cluster.http("POST", "/v1/jobs", {"jobs": [HELD]}, to=survivor)
    assert (status, answer["error"]["maybe_applied"], headers["X-Hasched-Leader"]) == (503, False, None)

    status, answer, _ = cluster.http("GET", "/v1/status", to=survivor)
    assert (status, answer["leader"], answer["controllers"][0]["name"]) == (503, None, survivor)
    probes = ("/healthz", "/readyz", "/metrics", "/openapi.json", "/")
    assert [cluster.http("GET", path, to=survivor, token="")[0] for path in probes] == [200, 503, 200, 200, 200]


def test_jobs_in_the_history_are_listed_found_and_depended_on(cluster):
    (array,), (first,) = submit(cluster, array="1-3", name="old"), submit(cluster, name="old")
    cluster.api("POST", "/v1/jobs/cancel", {"name": "old"})
    ids = [array, first] + [id_ for _ in range(11) for id_ in submit(cluster, 1000, name="old")]
    cluster.api("POST", "/v1/jobs/cancel", {"name": "old"})
    wait_until(
        lambda: "history" in str(cluster.api("POST", "/v1/jobs/cancel", {"ids": [first]})), "jobs to be archived"
    )

    for order in ("asc", "desc"):
        listed, cursor = [], ""
        while cursor is not None:
            page = cluster.api("GET", "/v1/jobs", query={"name": "old", "order": order, "limit": 999, "cursor": cursor})
            listed, cursor = listed + [job["id"] for job in page["jobs"]], page["next"]
        assert listed == sorted(ids, reverse=order == "desc")
    assert cluster.job(f"{array}_2")["state"] == "cancelled"
    assert [job["index"] for job in cluster.api("GET", f"/v1/jobs?ids={array}&expand=1")["jobs"]] == [1, 2, 3]
    assert cluster.api("POST", "/v1/jobs/wait", {"ids": [array, first]})["counts"]["cancelled"] == 4
    (after,) = submit(cluster, hold=False, after=[{"job": first, "on": "ended"}])
    assert cluster.wait_for(after)["state"] == "done"


async def test_overload_is_shed_while_submits_go_on_and_no_election_is_held(cluster):
    for _ in range(5):
        submit(cluster, 1000)
    terms = {name: cluster.http("GET", "/healthz", to=name)[1]["term"] for name in CONTROLLERS}
    url = cluster.endpoints[CONTROLLERS.index(cluster.leader())]

    async def send(method, path, body=None):
        async with session.request(method, url + path, json=body) as response:
            await response.read()
            return response.status, response.headers.get("Retry-After")

    async with aiohttp.ClientSession(headers=bearer(cluster.token), connector=aiohttp.TCPConnector(limit=0)) as session:
        polls = asyncio.gather(
            *(send("GET", "/v1/jobs?state=held&limit=1000") for _ in range(MAX_IN_FLIGHT["read"] + 300))
        )
        submits = []
        while not polls.done():
            submits.append(await send("POST", "/v1/jobs", {"jobs": [HELD]}))
            assert await send("GET", "/healthz") == (200, None)

    assert Counter(polls.result()).keys() == {(200, None), (429, "1")}
    assert set(submits) == {(200, None)} and len(submits) > 10
    assert {name: cluster.http("GET", "/healthz", to=name)[1]["term"] for name in CONTROLLERS} == terms


@contextmanager
def stalled(cluster, name, start, length, count):
    """Requests that announce a body and never send it. The member has taken up each once it has said to go on."""
    url = urlsplit(cluster.endpoints[CONTROLLERS.index(name)])
    head = f"{start}\r\nHost: {url.netloc}\r\nContent-Length: {length}\r\nExpect: 100-continue\r\n\r\n".encode()
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < count + 500:
        pytest.skip("this needs a higher `ulimit -n`")
    with ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(socket.create_connection((url.hostname, url.port), timeout=30))
            connection.sendall(head)
            assert connection.recv(12) == b"HTTP/1.1 100"
        yield


@pytest.mark.parametrize(
    ("start", "length", "count"),
    [
        ("POST /v1/jobs HTTP/1.1\r\nAuthorization: Bearer hs_unknown", 10, MAX_IN_FLIGHT["write"]),
        ("POST /v1/jobs HTTP/1.1\r\nAuthorization: Bearer hs_unknown", MAX_BODY, 4 * MAX_BYTES // MAX_BODY),
        ("GET /v1/jobs HTTP/1.1\r\nAuthorization: Bearer hs_unknown", 10, MAX_IN_FLIGHT["read"]),
        ("POST /v1/renew HTTP/1.1", 10, MAX_IN_FLIGHT["write"]),
    ],
    ids=["writes", "bytes", "reads", "no token"],
)
@pytest.mark.parametrize("role", ["follower", "leader"])
def test_stalled_bodies_of_strangers_keep_no_user_out(cluster, role, start, length, count):
    name = cluster.leader() if role == "leader" else cluster.followers()[0]
    large = {"jobs": [HELD | {"script": "#" * 100_000}]}
    with stalled(cluster, name, start, length, count):
        assert until_answered(lambda: cluster.http("POST", "/v1/jobs", large, to=name))[0] == 200
        assert until_answered(lambda: cluster.http("GET", "/v1/status", to=name))[0] == 200


def test_a_follower_leaves_an_unknown_token_to_the_leader_also_when_the_body_comes_late(cluster):
    with closing(connect(cluster, cluster.followers()[0])) as connection:
        body = json.dumps({"jobs": [HELD | {"script": "#" * 2**20}]})
        connection.request("POST", "/v1/jobs", body, bearer("hs_unknown"))
        assert connection.getresponse().status == 401
