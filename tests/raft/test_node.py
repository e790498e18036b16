"""The node as an application uses it. Times here are virtual, so they are exact."""

import asyncio
import itertools
import pickle
import random
import statistics

import pytest

from hasched_raft import (
    MAX_ENTRY_BYTES,
    EntryTooLarge,
    Halt,
    Limits,
    LogGap,
    LogState,
    NotLeader,
    OutcomeUnknown,
    Overloaded,
    RaftNode,
    Timing,
    TransferFailed,
    library,
    messages,
)
from hasched_raft.memory import MemoryLog
from tests.raft.cluster import Disk, Violation, simulate, simulated


@simulated()
async def test_proposals_are_applied_in_order_and_share_writes_and_messages(cluster):
    await cluster.elect("a")
    appends, writes, first = cluster.watch(messages.Append), cluster.disks["a"].log.writes, cluster["a"].commit + 1
    results = await asyncio.gather(*(cluster.propose("a") for _ in range(1000)))
    assert [index for index, _ in results] == list(range(first, first + 1000))
    assert (len(appends), cluster.disks["a"].log.writes - writes) == (2, 1)


@simulated()
async def test_any_bytes_come_back_as_they_went_in(cluster):
    await cluster.elect("a")
    entries = [b"", b"\x00", b"\x01", b"\x02x", b"\x03x"]
    await asyncio.gather(*map(cluster["a"].propose, entries))
    await cluster.settle()
    assert [data for _, data in cluster.machines["b"].state if data] == entries[1:]


@simulated()
async def test_a_follower_refuses_and_names_the_leader(cluster):
    await cluster.elect("a")
    for request in (cluster.propose("b"), cluster["b"].read_barrier(), cluster["b"].transfer()):
        with pytest.raises(NotLeader, match="a is the leader") as refusal:
            await request
        assert refusal.value.leader == "a"


@simulated(limits=Limits(pending_entries=3, pending_bytes=1000), timing=Timing(request=0.5))
async def test_proposals_are_bounded_in_size_number_and_time(cluster):
    await cluster.elect("a")
    with pytest.raises(EntryTooLarge):
        await cluster["a"].propose(bytes(MAX_ENTRY_BYTES + 1))
    cluster.watch(messages.Append, drop=True)
    began = cluster.now
    outcomes = await asyncio.gather(
        *(cluster.propose("a", size) for size in (600, 600, 0, 0, 0)), return_exceptions=True
    )
    assert list(map(type, outcomes)) == [OutcomeUnknown, Overloaded, OutcomeUnknown, OutcomeUnknown, Overloaded]
    assert cluster.now - began == pytest.approx(0.5)
    cluster.heal()
    await cluster.settle()
    await cluster.commit("a", 3)


@simulated()
async def test_reads_share_rounds_and_write_nothing(cluster):
    await cluster.elect("a")
    heartbeats, writes = cluster.watch(messages.Heartbeat, to="b"), [disk.log.writes for disk in cluster.disks.values()]
    assert all(await asyncio.gather(*(cluster.read("a") for _ in range(100))))
    assert len(heartbeats) <= 2
    assert [disk.log.writes for disk in cluster.disks.values()] == writes


@simulated()
async def test_a_round_that_began_before_a_read_does_not_confirm_it(cluster):
    await cluster.elect("a")
    answers = cluster.watch(messages.HeartbeatAck, sender="b", drop=True)
    cluster.isolate("c")
    early = await cluster.until(lambda: answers and answers[0], "an answer")
    read = asyncio.create_task(cluster.read("a"))
    await asyncio.sleep(0)
    cluster.deliver("b", "a", early)
    await asyncio.sleep(0.5)
    assert not read.done()
    cluster.heal()
    assert await read


@simulated()
async def test_a_new_leader_serves_no_read_before_it_knows_what_is_committed(cluster):
    await cluster.elect("a")
    cluster.watch(messages.Heartbeat, sender="a", drop=True)
    await cluster.commit("a")
    cluster.crash("a")
    cluster.watch(messages.Append, drop=True)
    read = asyncio.create_task(cluster.read(await cluster.leader()))
    await asyncio.sleep(1)
    assert not read.done()
    cluster.heal()
    assert await read


@simulated(timing=Timing(request=0.5))
async def test_a_read_that_is_not_confirmed_fails_at_its_deadline(cluster):
    await cluster.elect("a")
    cluster.isolate("a")
    with pytest.raises(NotLeader, match="could not confirm in time"):
        await cluster["a"].read_barrier()


@simulated()
async def test_a_handover_under_load_leaves_no_outcome_unknown(cluster):
    await cluster.elect("a")
    pending = [cluster.propose("a") for _ in range(100)]
    handover = asyncio.create_task(cluster["a"].transfer("c"))
    await asyncio.sleep(0)
    with pytest.raises(NotLeader, match="handing over"):
        await cluster.propose("a")
    assert await handover == "c"
    await asyncio.gather(*pending)
    await cluster.commit("c")


@simulated()
async def test_a_handover_that_cannot_work_says_why_and_the_leader_goes_on(cluster):
    await cluster.elect("a")
    cluster.crash("c")
    await asyncio.sleep(0.01)
    cluster.watch(messages.HandOver, drop=True)
    for heir, reason in [("x", "not a member"), ("c", "c is not reachable"), ("b", "b to be elected")]:
        with pytest.raises(TransferFailed, match=reason):
            await cluster["a"].transfer(heir)
        await cluster.commit("a")


@simulated()
async def test_a_handover_fails_if_another_than_the_one_named_wins(cluster):
    await cluster.elect("a")
    sent = cluster.watch(messages.HandOver, drop=True)
    handover = asyncio.create_task(cluster["a"].transfer("b"))
    await cluster.until(lambda: sent, "the handover to begin")
    cluster.deliver("a", "c", sent[0])
    with pytest.raises(TransferFailed, match="c won the election, and b did not"):
        await handover


@pytest.mark.parametrize(("silently", "median", "worst"), [(False, 0.03, 0.1), (True, 0.9, 1.1)])
def test_failover_takes_one_election(silently, median, worst):
    times = []

    async def fail_over(cluster):
        await cluster.settle()
        await asyncio.sleep(cluster.rng.random())
        leader = await cluster.leader()
        term, began = cluster[leader].term, cluster.now
        cluster.crash(leader, silently=silently)
        leader = await cluster.leader()
        await cluster.commit(leader)
        times.append(cluster.now - began)
        assert cluster[leader].term == term + 1

    for seed in range(30):
        simulate(fail_over, seed=seed)
    assert statistics.median(times) < median
    assert max(times) < worst


@simulated()
async def test_a_pause_of_the_whole_machine_changes_nothing(cluster):
    await cluster.elect("a")
    changes = []
    cluster.on_change = changes.append
    for _ in range(20):
        asyncio.get_running_loop()._clock.now += 5
        await asyncio.sleep(0.5 + cluster.rng.random())
    assert changes == []


@simulated()
async def test_an_idle_cluster_writes_nothing_and_only_beats(cluster):
    await cluster.elect("a")
    await asyncio.sleep(1)
    sent, writes = cluster.watch(messages.Message), [disk.log.writes for disk in cluster.disks.values()]
    await asyncio.sleep(15)
    assert {type(message) for message in sent} == {messages.Heartbeat, messages.HeartbeatAck}
    assert len(sent) <= 4 * 101
    assert [disk.log.writes for disk in cluster.disks.values()] == writes


@simulated(timing=Timing(linger=0.5))
async def test_only_followers_let_entries_gather_before_they_apply_them(cluster):
    await cluster.elect("a")
    before, began = cluster["b"].applied, cluster.now
    for _ in range(5):
        await cluster.commit("a")
    await cluster.until(lambda: cluster["b"].commit == before + 5, "b to hear of the commit")
    assert cluster["b"].applied == before
    await cluster.until(lambda: cluster["b"].applied > before, "b to apply")
    assert cluster["b"].applied == before + 5 and cluster.now - began < 0.55
    await cluster.commit("a", 5)
    began = cluster.now
    await cluster["a"].transfer("b")
    await cluster.commit("b")
    assert cluster.now - began < 0.1


@simulated()
async def test_a_leader_whose_disk_hangs_gives_way(cluster):
    await cluster.elect("a")
    delays = iter([60])
    asyncio.get_running_loop().work_delay = lambda: next(delays, 0.001)
    cluster.propose("a")
    await cluster.commit(await cluster.leader("bc"))


@simulated()
async def test_syncs_slower_than_the_election_timeout_still_elect_a_leader(cluster):
    asyncio.get_running_loop().work_delay = lambda: 1.2
    await cluster.settle()
    await cluster.commit(await cluster.leader())


@simulated(names="abcde")
async def test_the_only_member_that_reaches_a_majority_is_elected(cluster):
    await cluster.elect("a")
    cluster.crash("a", silently=True)
    for one, other in ("bc", "bd", "cd"):
        cluster.hub.cut(one, other)
    assert await cluster.leader() == "e"


@simulated()
async def test_a_leader_with_a_full_disk_stops_at_once_and_comes_back_intact(cluster):
    await cluster.elect("a")
    cluster.disks["a"].log.error = OSError("disk full")
    began = cluster.now
    with pytest.raises(OutcomeUnknown, match="disk full"):
        await cluster.propose("a")
    assert (cluster["a"].role, cluster["a"].leader) == ("follower", None)
    assert cluster["a"].why_no_leader() == "a has stopped taking part: disk full"
    await cluster.commit(await cluster.leader())
    assert cluster.now - began < 0.1
    cluster.crash("a")
    await cluster.start("a")
    await cluster.settle()


@pytest.mark.parametrize("error", [Halt("too new"), MemoryError(), OSError("I/O")], ids=repr)
def test_an_error_that_other_replicas_may_not_meet_stops_the_node(error):
    async def scenario(cluster):
        await cluster.elect("a")
        cluster.machines["b"].raises[b"hard"] = error
        index, _ = await cluster["a"].propose(b"hard")
        assert await cluster["b"].failed() is error
        assert cluster["b"].applied == index - 1

    simulate(scenario)


@simulated(names="a", limits=Limits(apply_entries=10))
async def test_a_replay_yields_to_the_loop(cluster):
    await cluster.commit(await cluster.leader(), 100)
    await cluster.commit("a")
    cluster.crash("a")
    await cluster.start("a")
    seen = [0]
    while seen[-1] < 100:
        await asyncio.sleep(0)
        seen.append(cluster["a"].applied)
    assert max(after - before for before, after in itertools.pairwise(seen)) == 10


@simulated(limits=Limits(tail_entries=20))
async def test_a_slightly_lagging_follower_needs_no_snapshot(cluster):
    await cluster.elect("a")
    await cluster.commit("a", 100)
    await cluster.settle()
    cluster.crash("c")
    await cluster.commit("a", 15)
    cluster.compact("a")
    assert cluster["a"].log_entries == 20
    await cluster.start("c")
    await cluster.settle()
    assert cluster.machines["c"].installs == 0


@simulated(limits=Limits(tail_entries=0))
async def test_a_long_install_holds_up_neither_writes_nor_a_change_of_leader(cluster):
    await cluster.elect("a")
    await cluster.commit("a", 10)
    await cluster.settle()
    cluster.compact("a", "b")
    cluster.wipe("c")
    await cluster.start("c")
    cluster.machines["c"].install_seconds = 100
    await asyncio.sleep(50)
    await cluster.commit("a")
    assert len(cluster.machines["a"].copies) == 1
    assert await cluster["a"].transfer() == "b"
    await cluster.commit("b")
    await cluster.settle(seconds=80)
    assert cluster.machines["c"].installs == 1


@simulated(limits=Limits(window_messages=3, batch_entries=10))
async def test_a_follower_that_does_not_answer_is_sent_one_window(cluster):
    await cluster.elect("a")
    appends = cluster.watch(messages.Append, to="c", drop=True)
    await cluster.commit("a", 500)
    await asyncio.sleep(5)
    assert sum(len(append.entries) for append in appends) == 30
    cluster.heal()
    await cluster.settle()


@simulated()
async def test_a_member_says_why_there_is_no_leader(cluster):
    await cluster.elect("a")
    assert cluster["a"].why_no_leader() is None
    assert [(peer.name, peer.connected, peer.match_index) for peer in cluster["a"].peers()] == [
        (name, True, cluster["a"].commit) for name in "bc"
    ]
    cluster.crash("b", "c")
    await asyncio.sleep(0.01)
    with pytest.raises(NotLeader, match="no quorum: a cannot reach b, c"):
        await cluster.propose("a")
    await asyncio.sleep(2)
    assert cluster["a"].why_no_leader() == "no quorum: 2 of 3 members are needed, and a cannot reach b, c"
    cluster.wipe("b")
    await cluster.start("b")
    await asyncio.sleep(10)
    assert "cannot reach c; b lost the stored log" in cluster["a"].why_no_leader()
    cluster.wipe("c")
    await cluster.start("c")
    await asyncio.sleep(10)
    assert all(node.why_no_leader().startswith("too few intact stores: use restore") for node in cluster.nodes.values())
    assert [node.role for node in cluster.nodes.values()] == ["follower", "rejoining", "rejoining"]


@simulated(names="a")
async def test_a_single_member_without_its_store_waits_for_a_restore(cluster):
    cluster.wipe("a")
    await cluster.start("a")
    await asyncio.sleep(30)
    assert cluster["a"].role == "rejoining"
    assert "use restore" in cluster["a"].why_no_leader()


@simulated()
async def test_a_member_that_lost_only_its_log_rejoins_from_its_snapshot(cluster):
    await cluster.elect("a")
    await cluster.commit("a", 10)
    await cluster.settle()
    cluster.compact("c")
    cluster.crash("c")
    cluster.disks["c"].log = MemoryLog(LogState(rejoining=True))
    await cluster.start("c")
    assert cluster["c"].role == "rejoining"
    await cluster.settle()
    assert not cluster.disks["c"].log.state.rejoining


@simulated()
async def test_a_cluster_can_be_bootstrapped_on_a_snapshot(cluster):
    cluster.crash(*"abc")
    cluster.referee.chosen += [(7, b"restored")] * 40
    for name in "abc":
        state = LogState(term=7, base=(40, 7), last_index=40, commit=40)
        cluster.disks[name] = Disk(MemoryLog(state), list(cluster.referee.chosen))
    await cluster.start(*"abc")
    assert await cluster.propose(await cluster.leader()) == (42, 8)
    cluster.wipe("c")
    await cluster.start("c")
    await cluster.settle()


@pytest.mark.parametrize(
    ("state", "snapshot", "reason"),
    [
        (LogState(term=1, base=(5, 1), last_index=5), [], "snapshot was lost"),
        (LogState(term=1, base=(5, 1), last_index=5), [(1, b"")] * 4, "replaced by an older one"),
        (LogState(term=2, base=(5, 1), last_index=5), [(2, b"")] * 5, "disagree about entry 5"),
        (LogState(), [(1, b"")] * 5, "log was replaced"),
    ],
)
def test_a_log_that_does_not_continue_the_snapshot_is_damage(state, snapshot, reason):
    async def scenario(cluster):
        cluster.crash("a")
        cluster.disks["a"] = Disk(MemoryLog(state), snapshot)
        await cluster.start("a")

    with pytest.raises(Violation, match=reason) as caught:
        simulate(scenario)
    assert isinstance(caught.value.__cause__, LogGap)


@simulated()
async def test_messages_that_cannot_be_read_are_ignored(cluster):
    await cluster.elect("a")
    listener = cluster.hub.attached["a"].listener
    for data in (b"", b"\xc1", b"\x92\x63\x01", b"\x92\x01\xa1x", pickle.dumps({"type": "apply_command"})):
        listener.received("b", data)
    listener.received("stranger", messages.encode(messages.Heartbeat(99, 0, 0)))
    await cluster.commit("a")


def test_the_wire_format_stays_as_released():
    append = messages.Append(term=2, prev_index=5, prev_term=1, entries=[(b"x", 6, 2)], commit=4, epoch=0)
    assert messages.encode(append).hex() == "97030205019193c4017806020400"
    assert messages.decode(bytes.fromhex("9308022a")) == messages.Vote(2), "a later release may add fields"


def test_a_run_uses_neither_pickle_nor_the_global_random_source(monkeypatch):
    async def scenario(cluster):
        await cluster.commit(await cluster.leader())
        await cluster.settle()

    for name in ("loads", "dumps", "load", "dump"):
        monkeypatch.delattr(f"pysyncobj.pickle.{name}")
    before = random.getstate()
    simulate(scenario)
    assert random.getstate() == before


def test_another_version_of_the_library_is_refused(monkeypatch):
    monkeypatch.setattr(library, "VERSION", "0.3.18")
    with pytest.raises(RuntimeError, match=r"install pysyncobj==0\.3\.17"):
        simulate(lambda cluster: cluster.settle())


@pytest.mark.parametrize("timing", [{"heartbeat": 0.5}, {"election_max": 0.5}, {"quorum": 0.9}, {"request": 0}])
def test_timeouts_that_cannot_work_are_refused(timing):
    with pytest.raises(ValueError, match="timeouts must"):
        Timing(**timing)


@pytest.mark.parametrize("members", [["b", "c"], ["a", "a", "b"]])
def test_members_must_be_distinct_and_include_the_node(members):
    with pytest.raises(ValueError, match="must be distinct and include 'a'"):
        RaftNode("a", members, None, None, None)
