"""PMI-1 and PMI-2 as transcripts, between hosts that are only objects."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hasched.worker.keeper.pmi import exchange, wire
from hasched.worker.keeper.pmi.exchange import Exchange, PmiClient
from hasched.worker.keeper.pmi.messages import Abort, Gather, Layout, Presence, called_abort, framed, keeper_reader

INIT = "cmd=init pmi_version=1 pmi_subversion=1"


class Step:
    def __init__(self, *ranks):
        self.ranks, self.told = ranks, [[] for _ in ranks]
        hosts = tuple(f"h{node}" for node in range(len(ranks)))
        self.hosts = [Exchange(Layout("kvs", hosts, ranks, node), told.append) for node, told in enumerate(self.told)]

    def connect(self, rank, version=1):
        task = Task(self.hosts[next(node for node, own in enumerate(self.ranks) if rank in own)])
        if version == 1:
            task.say(f"cmd=initack pmiid={rank}")
            task.say(INIT)
        elif version == 2:
            task.say("cmd=init pmi_version=2 pmi_subversion=0")
            task.say(f"cmd=fullinit;pmirank={rank};threaded=FALSE;")
        return task

    def gather(self):
        data = [told.pop().data for told in self.told]
        for host in self.hosts:
            host.gathered(data)


class Task:
    def __init__(self, host):
        self.host, self.inbox = host, []
        self.client = PmiClient(self.inbox.append)

    def say(self, text):
        data = f"{text}\n" if self.client.version == 1 else f"{len(text):<6}{text}"
        for byte in data.encode("latin-1"):
            self.host.feed(self.client, bytes([byte]))
        return self.heard()

    def heard(self):
        text = b"".join(self.inbox).decode("latin-1")
        self.inbox.clear()
        return text.removesuffix("\n")


def test_pmi1_from_handshake_to_finalize():
    step = Step((0,), (1, 2))
    task = step.connect(2, version=None)
    for request, answer in [
        ("cmd=initack pmiid=2", "cmd=initack\ncmd=set size=3\ncmd=set rank=2\ncmd=set debug=0"),
        ("pmi_subversion=2  pmi_version=1 cmd=init", "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1"),
        ("cmd=get_maxes", "cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"),
        ("cmd=get_appnum", "cmd=appnum rc=0 appnum=0"),
        ("cmd=get_universe_size", "cmd=universe_size rc=0 size=3"),
        ("cmd=get_my_kvsname", "cmd=my_kvsname rc=0 kvsname=kvs"),
        ("cmd=get kvsname=kvs key=PMI_process_mapping", "cmd=get_result rc=0 value=(vector,(0,1,1),(1,1,2))"),
        ("cmd=get kvsname=kvs key=none", "cmd=get_result rc=-1 msg=key_not_found"),
        ("cmd=lookup_name service=s", "cmd=lookup_result rc=1 msg=not_served_by_srun"),
        ("cmd=finalize", "cmd=finalize_ack rc=0"),
    ]:
        assert task.say(request) == answer
    task.host.closed(task.client)
    assert step.told == [[], [Presence(1, "joined"), Presence(1, "finalized")]]


def test_a_barrier_opens_once_all_hosts_have_gathered_and_brings_their_values():
    step = Step((0, 2), (1,))
    tasks = [step.connect(rank) for rank in range(3)]
    for turn in "ab":
        for rank, task in enumerate(tasks):
            assert not isinstance(step.told[0][-1], Gather)
            task.say(f"cmd=put kvsname=kvs key=k{rank} value={turn} x=\xff\x85{rank}")
            assert task.say("cmd=barrier_in") == ""
        step.gather()
        assert [task.heard() for task in tasks] == ["cmd=barrier_out rc=0"] * 3
        assert tasks[1].say("cmd=get kvsname=kvs key=k2") == f"cmd=get_result rc=0 value={turn} x=\xff\x852"


def test_pmi2_escapes_semicolons_and_lets_a_rank_wait_for_a_node_attribute():
    step = Step((0, 1))
    first, second = step.connect(0, version=2), step.connect(1, version=2)
    assert second.say("cmd=info-getnodeattr;key=a;wait=FALSE;").endswith("rc=0;found=FALSE;")
    assert second.say("cmd=info-getnodeattr;thrid=7;key=a;wait=TRUE;") == ""
    first.say("cmd=info-putnodeattr;key=a;value=x;;y=;;;")
    assert second.heard() == "68    cmd=info-getnodeattr-response;thrid=7;rc=0;found=TRUE;value=x;;y=;;;"
    assert first.say("cmd=name-lookup;name=n;").endswith("rc=1;errmsg=not_served_by_srun;")


@pytest.mark.parametrize(
    ("lines", "reason", "code"),
    [
        (["cmd=abort exitcode=7 message=no memory"], "task 0 called MPI_Abort with code 7: no memory", 7),
        (["mcmd=spawn"], "task 0 called MPI_Comm_spawn.* mpiexec", 1),
        (["cmd=dance"], "task 0 broke the PMI protocol: 'dance' is no command", 1),
        (["cmd=put value=1"], "lacks its field 'key'", 1),
        (["cmd=barrier_in"] * 2, "entered a barrier twice", 1),
        ([INIT], "init came after init", 1),
        (["cmd=finalize", "cmd=initack pmiid=5"], "rank 5 is not on this host", 1),
        (["cmd=finalize", "cmd=get key=k"], "'get' came before init", 1),
        (["x" * 70_000], "longer than 65536 bytes", 1),
        ([f"cmd=put key={n} value={'v' * 999}" for n in range(99)], "between two barriers", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_ends_the_step(lines, reason, code, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_DATA", 50_000)
    step = Step((0, 1))
    task = step.connect(0)
    assert not task.host.feed(task.client, "".join(f"{line}\n" for line in lines).encode())
    assert re.search(reason, step.told[0][-1].reason) and step.told[0][-1].exit_code == code


@pytest.mark.parametrize(("code", "status"), [(0, 1), (3, 3), (256, 1), (-1, 255)])
def test_an_abort_never_looks_like_success(code, status):
    assert called_abort(0, code).exit_code == status


@settings(max_examples=50)
@given(
    st.sampled_from([None, 1, 2]), st.lists(st.binary() | st.sampled_from([b"cmd=", b"\n", b"9     ", b";", b"get"]))
)
def test_garbage_is_answered_or_ends_the_step(version, pieces):
    step = Step((0,))
    task = step.connect(0, version)
    assert task.host.feed(task.client, b"".join(pieces)) or isinstance(step.told[0][-1], Abort)


@settings(max_examples=50)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_the_process_mapping_names_each_ranks_host(hosts):
    mapping = wire.process_mapping([[rank for rank, host in enumerate(hosts) if host == node] for node in range(4)])
    blocks = [map(int, block) for block in re.findall(r"\((\d+),(\d+),(\d+)\)", mapping)]
    assert [host for first, count, each in blocks for host in range(first, first + count) for _ in range(each)] == hosts


def test_a_long_process_mapping_is_given_by_its_round_or_not_at_all():
    assert wire.process_mapping([range(node, 1000, 2) for node in range(2)]) == "(vector,(0,2,1))"
    assert wire.process_mapping([range(node, 1001, 2) for node in range(2)]) == ""


def test_the_keeper_takes_only_whole_and_bounded_messages():
    reader, data = keeper_reader(), framed(Gather(b"x")) * 2
    assert [[*reader.feed(piece)] for piece in (data[:5], data[5:-1], data[-1:])] == [
        [],
        [Gather(b"x")],
        [Gather(b"x")],
    ]
    for garbage in (b"\x7f\0\0\0", b"\0\0\0\1\xc1", framed(Presence(-1, "joined"))):
        with pytest.raises(ValueError):
            list(keeper_reader().feed(garbage))
