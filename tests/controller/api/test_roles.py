"""Every route against every role and every kind of certificate."""

import re
import ssl
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from hasched.controller.api.table import ROUTES
from hasched.model.link import SYSTEM_HEADER, USER_HEADER
from hasched.node import pki
from hasched.node.ca import Authority, load_key
from tests.controller.api.wire import ask, bearer, connect, exchange
from tests.support.cluster import wait_until

# Written out, not derived: a new route fails here until somebody has decided who may use it.
LEAST_ROLE = {
    "public": """
        GET /  GET /static/{name}  GET /healthz  GET /readyz  GET /metrics  GET /openapi.json
        GET /v1/join  POST /v1/renew  GET /v1/proof
    """,
    "join": "POST /v1/join  POST /v1/join/controller",
    "backup": "GET /v1/backup",
    "viewer": """
        GET /v1/jobs  GET /v1/history  GET /v1/jobs/{id}  GET /v1/jobs/{id}/why  POST /v1/jobs/wait
        GET /v1/status  GET /v1/throughput  GET /v1/queues  GET /v1/limits  GET /v1/resources  GET /v1/workers
        GET /v1/reservations  GET /v1/config  GET /v1/config/history  GET /v1/whoami  GET /v1/events  GET /v1/usage
        GET /v1/controllers  GET /v1/steps  GET /v1/shares
        GET /v1/jobs/{id}/samples  GET /v1/jobs/{id}/summary
    """,
    "user": """
        POST /v1/jobs  PATCH /v1/jobs/{id}  GET /v1/jobs/{id}/script  GET /v1/jobs/{id}/logs
        POST /v1/jobs/cancel  POST /v1/jobs/hold  POST /v1/jobs/release  POST /v1/jobs/requeue
        POST /v1/jobs/suspend  POST /v1/jobs/resume  POST /v1/jobs/signal
        GET /v1/jobs/{id}/hosts  PUT /v1/jobs/{id}/steps/{step}  GET /v1/jobs/{id}/steps/{step}/output
        POST /v1/jobs/{id}/steps/{step}/input  POST /v1/jobs/{id}/steps/{step}/control
        PUT /v1/jobs/{id}/steps/{step}/allocation  PUT /v1/jobs/{id}/steps/{step}/tasks
        POST /v1/jobs/{id}/steps/{step}/end  POST /v1/jobs/{id}/steps/{step}/signal  POST /v1/jobs/{id}/attendance
        GET /v1/schedules  POST /v1/schedules  DELETE /v1/schedules/{name}  GET /v1/crontab  PUT /v1/crontab
        POST /v1/lines
        POST /v1/schedules/{name}/pause  POST /v1/schedules/{name}/resume
        GET /v1/tokens  POST /v1/tokens  DELETE /v1/tokens/{token}
    """,
    "admin": """
        POST /v1/workers/drain  POST /v1/workers/resume  DELETE /v1/workers/{name}  POST /v1/workers/{name}/revoke
        POST /v1/reservations  DELETE /v1/reservations/{name}  POST /v1/leader/transfer  GET /v1/digest
        PUT /v1/config  POST /v1/config/check  POST /v1/config/rollback  GET /v1/audit
        POST /v1/controllers  DELETE /v1/controllers/{name}  GET /v1/recording  POST /v1/accept-loss
        GET /v1/locks  PUT /v1/locks/{name}  DELETE /v1/locks/{name}
    """,
}
EXPECTED = {pair: role for role, text in LEAST_ROLE.items() for pair in re.findall(r"(\w+) (/\S*)", text)}
MAY_USE = {
    "nobody": {"public"},
    "join": {"public", "join"},
    "backup": {"public", "backup"},
    "viewer": {"public", "viewer"},
    "user": {"public", "viewer", "user"},
    "admin": set(LEAST_ROLE),
}
NO_JOB = 2**50


def probe(connection, route, job, headers):
    """A request that changes nothing even where it is let through."""
    path = re.sub(r"{\w+}", "-absent", route.path.replace("{id}", str(job))) + "?no_such_field=1" * bool(route.query)
    return exchange(connection, route.method, path, {"no_such_field": 1} if route.body else None, headers)[0]


def let_through(cluster, name, job=NO_JOB, headers=None, certificate=None):
    with closing(connect(cluster, name, certificate)) as connection:
        statuses = {(route.method, route.path): probe(connection, route, job, headers) for route in ROUTES}
    assert max(statuses.values()) < 500, statuses
    return {pair for pair, status in statuses.items() if status not in (401, 403)}


def routes_of(role):
    return {pair for pair, least in EXPECTED.items() if least in MAY_USE[role]}


def test_every_route_has_the_role_that_was_decided():
    assert {(route.method, route.path): route.access for route in ROUTES} == EXPECTED
    assert len(ROUTES) == len(EXPECTED)


@pytest.mark.parametrize("role", MAY_USE)
def test_a_role_reaches_its_routes_and_no_others(cluster, new_token, role):
    headers = {} if role == "nobody" else bearer(new_token("alice", role)["secret"])
    for name in (cluster.leader(), cluster.followers()[0]):
        assert let_through(cluster, name, headers=headers) == routes_of(role)


def test_unknown_revoked_and_expired_tokens_reach_only_public_routes(cluster, new_token):
    revoked, expired = new_token("alice", "admin"), new_token("alice", "admin", lifetime=0.001)
    cluster.api("DELETE", f"/v1/tokens/{revoked['id']}")
    for secret in ("hs_unknown", revoked["secret"], expired["secret"], revoked["id"]):
        assert let_through(cluster, cluster.followers()[0], headers=bearer(secret)) == routes_of("nobody")


@pytest.fixture
def host(cluster, new_token, tmp_path):
    """Enrolls a host under a name of its own, and returns its folder."""

    def enroll(name, vouch):
        Authority.load(cluster.dir / "c1").equip(tmp_path, pki.Identity("worker", name))
        key = load_key(tmp_path / pki.KEY_FILE).public_key()
        body = {"name": name, "public_key": key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()}
        assert cluster.http("POST", "/v1/join", body, token=new_token("ops", "join", vouch=vouch)["secret"])[0] == 200
        return tmp_path

    return enroll


def test_a_certificate_alone_is_nobody(cluster):
    for node in ("w1", "c1"):
        assert let_through(cluster, cluster.leader(), certificate=cluster.dir / node) == routes_of("nobody")


def test_only_a_worker_on_the_link_port_can_name_a_user(cluster):
    named, leader = {USER_HEADER: "alice"}, cluster.leader()
    assert let_through(cluster, leader, headers=named, certificate=cluster.dir / "c1") == routes_of("nobody")
    for name in (leader, cluster.followers()[0]):
        assert ask(cluster, name, "GET", "/v1/whoami", headers=named)[0] == 401
        assert ask(cluster, name, "GET", "/v1/whoami", headers=named | bearer("hs_unknown"))[0] == 401


def test_the_link_port_needs_a_certificate(cluster):
    with closing(connect(cluster, cluster.leader(), cluster.dir / "w1")) as connection:
        connection._context = ssl.create_default_context(cafile=cluster.dir / "w1" / pki.CA_FILE)
        connection._context.check_hostname = False
        with pytest.raises(OSError):
            connection.request("GET", "/healthz")
            connection.getresponse()


def test_a_plain_worker_cannot_vouch(cluster, host):
    options = {"headers": {USER_HEADER: "alice"}, "certificate": host("plain-host", vouch=False)}
    assert let_through(cluster, cluster.leader(), **options) == routes_of("nobody")


def test_a_plain_worker_speaks_for_the_owner_of_a_job_that_runs_on_it_but_not_about_tokens(cluster):
    (job,) = cluster.api(
        "POST", "/v1/jobs", {"user": "alice", "jobs": [{"command": ["sleep", "60"], "only_hosts": ["w1"]}]}
    )["ids"]
    cluster.wait_for(job, "running")

    def reach(folder, user):
        options = {"job": job, "headers": {USER_HEADER: user}, "certificate": folder}
        return let_through(cluster, cluster.leader(), **options)

    assert reach(cluster.dir / "w1", "alice") == {pair for pair in routes_of("user") if "/tokens" not in pair[1]}
    assert reach(cluster.dir / "w1", "bob") == reach(cluster.dir / "w2", "alice") == routes_of("nobody")
    assert reach(cluster.dir / "w1", "root") == routes_of("viewer")


def test_a_vouching_host_gives_the_role_user_to_ordinary_users_until_it_is_revoked(cluster, host, new_token):
    folder, leader = host("login-host", vouch=True), cluster.leader()
    new_token("operator", "admin")

    def reach(user):
        return let_through(cluster, leader, headers={USER_HEADER: user}, certificate=folder)

    assert reach("alice") == reach("operator") == routes_of("user")
    assert reach("root") == reach("r%6Fot") == routes_of("viewer")
    for headers in ({USER_HEADER: "daemon"}, {USER_HEADER: "alice", SYSTEM_HEADER: "1"}):
        assert ask(cluster, leader, "GET", "/v1/whoami", headers=headers, certificate=folder)[0] == 403
    who = ask(cluster, leader, "GET", "/v1/whoami", headers={USER_HEADER: "alice"}, certificate=folder)[1]
    assert (who["user"], who["role"], who["host"]) == ("alice", "user", "login-host")
    follower = cluster.followers()[0]
    assert ask(cluster, follower, "GET", "/v1/whoami", headers={USER_HEADER: "alice"}, certificate=folder)[0] == 503

    cluster.api("POST", "/v1/workers/login-host/revoke")
    assert reach("alice") == routes_of("nobody")


def test_users_change_and_read_only_their_own_jobs(cluster, new_token, held):
    job = held("alice", command=["sh", "private-argument"], script="private-script", env={"KEY": "private-value"})
    alice, bob, viewer = (new_token(*each)["secret"] for each in (("alice",), ("bob",), ("alice", "viewer")))

    for token in (bob, viewer):
        for path in (f"/v1/jobs/{job}", f"/v1/jobs?ids={job}", "/v1/jobs?state=held", f"/v1/jobs/{job}/why"):
            status, answer, _ = cluster.http("GET", path, token=token)
            assert status == 200 and "private" not in str(answer)
        for path in ("script", "logs"):
            assert cluster.http("GET", f"/v1/jobs/{job}/{path}", token=token)[0] == 403
        assert cluster.http("PATCH", f"/v1/jobs/{job}", {"changes": {"priority": 1}}, token=token)[0] == 403
        for selector in ({"ids": [job]}, {"user": "alice"}):
            assert cluster.http("POST", "/v1/jobs/cancel", selector, token=token)[0] == 403
    assert cluster.http("POST", "/v1/jobs/cancel", {"all": True}, token=bob)[1]["count"] == 0
    assert cluster.http("POST", "/v1/jobs", {"user": "alice", "jobs": [{"command": ["true"]}]}, token=bob)[0] == 403
    assert cluster.job(job)["state"] == "held"

    own = cluster.http("GET", f"/v1/jobs/{job}/script", token=alice)[1]
    assert own == {"command": ["sh", "private-argument"], "script": "private-script", "env": {"KEY": "private-value"}}
    assert cluster.http("POST", "/v1/jobs/cancel", {"all": True}, token=alice)[1]["ids"] == [job]


def test_a_user_makes_only_weaker_and_shorter_tokens(cluster, new_token):
    own, stronger = new_token("alice", lifetime=600), new_token("alice", "admin")

    def create(secret, **body):
        return cluster.http("POST", "/v1/tokens", body, token=secret)

    assert [create(own["secret"], **body)[0] for body in ({"role": "admin"}, {"role": "join"}, {"user": "bob"})] == [
        403
    ] * 3
    child = create(own["secret"], role="viewer", lifetime=10**6)[1]
    assert child["expires"] == own["expires"]
    lasting = create(new_token("bob")["secret"])[1]
    assert lasting["expires"] == pytest.approx(lasting["created"] + 86_400)

    listed = cluster.http("GET", "/v1/tokens", token=own["secret"])[1]["tokens"]
    assert [token["id"] for token in listed] == [own["id"], child["id"]]
    for other in (stronger, lasting):
        assert cluster.http("DELETE", f"/v1/tokens/{other['id']}", token=own["secret"])[0] == 404
    assert cluster.http("DELETE", f"/v1/tokens/{child['id']}", token=own["secret"])[0] == 200


def test_a_retry_shows_the_same_secret_which_is_stored_and_logged_nowhere(cluster, new_token):
    first, again = (cluster.api("POST", "/v1/tokens", {"user": "carol"}, key="carol's token") for _ in range(2))
    assert first == again
    assert cluster.http("GET", "/v1/whoami", token=first["secret"], to=cluster.followers()[0])[1]["user"] == "carol"
    files = [path for path in cluster.dir.glob("c?/**/*") if path.is_file()]
    wait_until(lambda: any(first["id"].encode() in path.read_bytes() for path in files), "the token to be on disk")
    for secret in (first["secret"], cluster.token):
        assert not [path for path in files if secret.encode() in path.read_bytes()]


def test_only_admins_see_the_receivers_in_the_config(cluster, new_token):
    cluster.apply_config('# private-comment\n[notify.hook]\ncommand = ["true", "private-key"]\n')
    assert "private-key" in cluster.api("GET", "/v1/config")["text"]
    status, answer, _ = cluster.http("GET", "/v1/config", token=new_token("alice")["secret"])
    assert status == 200 and "private" not in str(answer)


def test_admin_actions_are_audited_newest_first_in_pages(cluster, new_token, held):
    secret = new_token("operator", "admin")["secret"]
    job = cluster.http("POST", "/v1/jobs", {"user": "bob", "jobs": [{"command": ["true"], "hold": True}]}, token=secret)
    cluster.http("POST", "/v1/workers/drain", {"names": ["w*"], "reason": "fans"}, token=secret)
    cluster.http("POST", "/v1/workers/resume", {"names": ["w1", "w2"]}, token=secret)
    cluster.http("POST", "/v1/jobs/cancel", {"ids": job[1]["ids"]}, token=secret)

    first = cluster.api("GET", "/v1/audit", query={"limit": 3})
    second = cluster.api("GET", "/v1/audit", query={"limit": 1, "cursor": first["next"]})
    entries = [(entry["user"], entry["action"]) for entry in first["entries"] + second["entries"]]
    assert entries == [("operator", action) for action in ("cancel", "resume", "drain", "submit")]
