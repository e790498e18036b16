import time

import pytest

from hasched.model.hostnames import short_hosts
from hasched.model.launch import Element, Peer
from hasched.worker.keeper.launch.notices import notice
from hasched.worker.keeper.launch.patterns import expand
from hasched.worker.keeper.machine import Result
from tests.worker.keeper.harness import assignment

ELEMENT = {"element": Element(40, 7)}


@pytest.mark.parametrize(
    ("pattern", "fields", "expected"),
    [
        ("%j %J %A %a %I", ELEMENT, "42 42 40 7 7"),
        ("%J.%I", ELEMENT | {"flavor": "lsf"}, "40.7"),
        ("%A_%a_%I", {"flavor": "slurm"}, "42_4294967294_0"),
        ("%4j %03a %99t %9u", ELEMENT, "0042 007 0000000005 ada"),
        ("%x %N %n %t %s", {"name": "../%j"}, ".._%j w1 1 5 batch"),
        ("%x", {}, "train.sh"),
        ("100%%j %z %", {}, "100%j %z %"),
    ],
)
def test_patterns(pattern, fields, expected):
    job = assignment("/a/train.sh", job=42, peers=(Peer("w0", 5, 5), Peer("w1", 1, 1)), **fields)
    assert expand(pattern, job, 5) == expected


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ("n1", "n1"),
        ("n1 n2 n3 n7", "n[1-3,7]"),
        ("n9 n10 n2", "n[9-10,2]"),
        ("g08 g09 g10 g011", "g[08-10,011]"),
        ("login n n1 r1n1 r1n2", "login,n,n1,r1n[1-2]"),
    ],
)
def test_host_lists_keep_their_order(hosts, expected):
    assert short_hosts(hosts.split()) == expected


def test_a_notice_shows_a_users_control_characters_as_text():
    line = notice(assignment("x"), Result("launch_failed", reason="no \x1b[2J\x9b file"), None, time.localtime())
    assert line.endswith(": no \\x1b[2J\\x9b file\n")
