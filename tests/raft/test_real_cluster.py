"""Everything together, on sockets and SQLite."""

import asyncio
import shutil

import pytest
import uvloop

from hasched_raft import MAX_ENTRY_BYTES, Limits, Timing
from hasched_storage.log import SqliteLog
from tests.raft.real import Authority, eventually, free_address, start_member

# No silence on a busy machine may cost the leader its place; a closed connection still does at once.
PATIENT = Timing(election_min=20, election_max=21, quorum=30, request=60, disk=60)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_cluster_outlives_its_leader_and_takes_it_back_with_an_empty_disk_at_a_new_address(run, tmp_path):
    authority = Authority(tmp_path)
    addresses = {name: free_address() for name in "abc"}
    members = {}

    async def start(name):
        options = {"timing": PATIENT, "limits": Limits(tail_entries=2)}
        members[name] = await start_member(name, tmp_path / name, addresses, authority.contexts(name), **options)

    async def stop(name):
        node, store, _ = members.pop(name)
        await node.stop()
        store.close()

    def agreed_leader():
        leaders = {node.leader for node, _, _ in members.values()}
        return members[leaders.pop()][0] if len(leaders) == 1 and leaders <= set(members) else None

    async def scenario():
        first = await eventually(agreed_leader)
        entries = [b"%d," % number for number in range(500)] + [bytes(MAX_ENTRY_BYTES)]
        indexes = await asyncio.gather(*map(first.propose, entries))
        assert indexes == sorted(set(indexes))
        await stop(first.name)

        second = await eventually(agreed_leader)
        await second.read_barrier()
        assert members[second.name][2].content == b"".join(entries)
        second.compact(await second.propose(b"end"))
        assert second.log_entries == 2

        shutil.rmtree(tmp_path / first.name)
        (tmp_path / first.name).mkdir()
        addresses[first.name] = free_address()
        await start(first.name)
        node, _, machine = members[first.name]
        assert node.role == "rejoining"
        await eventually(lambda: node.role == "follower" and node.applied == second.applied)
        assert machine.content == b"".join(entries) + b"end"
        await eventually(
            lambda: all(not peer.rejoining and peer.match_index == node.applied for peer in second.peers())
        )
        assert all(peer.info == peer.name.encode() for peer in second.peers())
        assert await second.transfer(first.name) == first.name
        await node.propose(b"!")

    async def main():
        try:
            for name in "abc":
                (tmp_path / name).mkdir()
                SqliteLog.found(tmp_path / name / "log.db", "test")
                await start(name)
            await scenario()
        finally:
            for name in list(members):
                await stop(name)

    run(main())
    assert not [*tmp_path.glob("*/export-*"), *tmp_path.glob("*/incoming")]
