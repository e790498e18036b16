"""Real controllers and a real keeper sync before they acknowledge, vote and spawn.

SIGKILL keeps the page cache, so only a trace of system calls can show this. strace follows a whole cluster into one
ordered file, and holds up each sync, so that anything which did not wait for it would overtake it.
"""

import re
import shutil
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.support.cluster import CONTROLLERS, HASCHED, Cluster, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")]

SYNCS = ("fsync", "fdatasync")
STRACE = [
    *("strace", "-f", "--seccomp-bpf", "-qq", "-y", "-s", "8192", "-e", "signal=none"),
    *("-e", "trace=write,writev,pwrite64,sendto,sendmsg,fsync,fdatasync,execve"),
    *("-e", "inject=fsync,fdatasync:delay_enter=60000"),
]
NO_SYNC = """
import os, hasched_storage.database
hasched_storage.database.SYNCHRONOUS = "OFF"
os.fdatasync = os.fsync = lambda descriptor: None
"""


class Call(NamedTuple):
    name: str
    text: str
    began: int
    ended: int


def read_trace(path):
    calls, unfinished = [], {}
    for number, line in enumerate(path.read_text(errors="replace").splitlines()):
        pid, rest = line.split(None, 1)
        if rest.startswith("<... ") and pid in unfinished:
            calls.append(unfinished.pop(pid)._replace(ended=number))
        elif name := re.match(r"(\w+)\(", rest):
            call = Call(name[1], rest, number, number)
            if rest.endswith("<unfinished ...>"):
                unfinished[pid] = call
            else:
                calls.append(call)
    return sorted(calls, key=lambda call: call.began)


def first(calls, pattern, after=-1):
    return next((call for call in calls if call.began > after and re.search(pattern, call.text)), None)


def synced(calls, file, content, after, before):
    """Whether, between these lines, `content` was written to `file`, and a sync of it then began and ended."""
    write = first(calls, rf"^p?write\w*\(\d+<[^>]*{file}[^>]*>.*{content}", after)
    sync = write and first(calls, rf"^({'|'.join(SYNCS)})\(\d+<[^>]*{file}", write.ended)
    return bool(sync) and sync.ended < before


@contextmanager
def traced_cluster(folder, trace, env):
    cluster = Cluster(folder)
    up = [*HASCHED, "up", "--dir", str(folder)]
    strace = subprocess.Popen([*STRACE, "-o", str(trace), *up], env=cluster.env | env, stdout=subprocess.PIPE)
    try:
        assert b"Started" in strace.stdout.readline()
        wait_until(lambda: cluster.run("up", "--dir", folder, check=False).returncode == 0, "the first up to end")
        cluster.up()
        yield cluster
    finally:
        cluster.run("down", "--dir", folder, check=False)
        strace.communicate(timeout=60)


def unsynced_steps(tmp_path, env):
    """The kinds of step that went ahead without their sync."""
    trace, marks = tmp_path / "trace", {}
    with traced_cluster(tmp_path / "cluster", trace, env) as cluster:
        for number in range(5):
            mark = f"sync-mark-{number}"
            marks[mark] = cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["true", mark]}]})["ids"][0]
            cluster.wait_for(marks[mark])
        leader, survivors = cluster.leader(), cluster.followers()
        wait_until(lambda: not any(member["lag"] for member in cluster.status()["controllers"]), "a quiet log")
        last_term = cluster.status()["controllers"][0]["term"]
        cluster.kill(leader)
        term = max(member["term"] for member in cluster.status()["controllers"])
        assert term > last_term
    calls, missing = read_trace(trace), set()

    for mark, job in marks.items():
        answer = first(calls, rf'^(write|send).*socket:.*\\"ids\\":\[{job}\]')
        if sum(synced(calls, f"/{name}/raft.db", mark, -1, answer.began) for name in CONTROLLERS) < 2:
            missing.add("acknowledgement")
        spawn = first(calls, rf"^execve.*{mark}")
        # The worker may have the job before its client has the answer.
        if not synced(calls, "/w1/journal", rf'accepted\\",\\"job\\":{job},', -1, spawn.began):
            missing.add("spawn")

    # In a quiet cluster, all that the survivors write between the leader's last word and the next election is votes.
    last_word = max(call.ended for call in calls if f"/{leader}/raft.db" in call.text)
    elected = first(calls, rf"leads in term {term}\b")
    winner = re.search(r"(c\d) leads in term", elected.text)[1]
    if not all(synced(calls, f"/{name}/raft.db", winner, last_word, elected.began) for name in survivors):
        missing.add("vote")
    return missing


def test_syncs_come_before_acknowledgements_votes_and_spawns(tmp_path):
    assert unsynced_steps(tmp_path, {}) == set()


def test_the_trace_shows_when_syncs_are_turned_off(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_SYNC)
    assert unsynced_steps(tmp_path, {"PYTHONPATH": str(tmp_path)}) == {"acknowledgement", "vote", "spawn"}
