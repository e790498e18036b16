import asyncio
import errno
import gzip
import json
import random

import pytest

from hasched.cli.main import main
from hasched.model.commands import Control, Drain, Selector
from hasched.model.events import JobEnded, JobUsage, ResourceValues, WorkerSilence
from hasched.model.jobs import Dependency
from hasched.scheduler import protocol, recording
from hasched.scheduler.inline import MemoryStore
from hasched.scheduler.recording import FolderStore, segments
from hasched.sim import debugger
from hasched.sim.repl import Repl
from hasched.sim.replay import Replay
from hasched.sim.sources import open_source
from hasched.sim.words import Words
from tests.scheduler.rig import Rig, until, virtual

CONFIG = """
[scheduler]
picker = "fairshare"
[queues.normal]
default = true
[queues.urgent]
priority = 9
preempts = ["normal"]
[limits.each]
per = ["user"]
cpus = 7
"""


async def churn(rig, seed, moves, faults=True):
    """Random work, with restarts, resyncs, failovers and lost batches."""
    rng = random.Random(seed)
    rig.replica.fate = lambda command: rng.choice(["drop", "unknown"]) if faults and rng.random() < 0.05 else "apply"
    for _ in range(moves):
        move, now, host = rng.random(), rig.replica.wall(), f"w{rng.randint(1, 2)}"
        if move < 0.35:
            shape = {"tasks": rng.randint(1, 5), "time_limit": rng.choice([None, 5, 50]), "mem_mb": rng.choice([0, 99])}
            queue, array = rng.choice(["normal", "normal", "urgent"]), rng.choice(["", "", "", "1-4%2"])
            rig.submit(user=rng.choice(["ann", "bob"]), queue=queue, array=array, **shape)
        elif move < 0.8 and rig.running():
            rig.finish(rng.choice(rig.running()))
        elif move < 0.86:
            ids = (rng.randint(1, rig.state.next_id),)
            rig.replica.apply(Control(rng.choice(["cancel", "hold", "release"]), Selector(ids=ids)))
        elif move < 0.89:
            rig.replica.apply(Drain((host,), rng.choice(["", "", "repair"])))
        elif move < 0.94:
            usage = [JobUsage(now, job, host, {"mem": rng.random() * 999}) for job in rig.running()[:1]]
            values = ResourceValues(now, host, {"ut": rng.random()})
            rig.supervisor.feed([WorkerSilence(now, host, rng.random() < 0.2), values, *usage])
        elif faults and move < 0.96:
            rig.replica.lead(False)
            await asyncio.sleep(rng.random())
            rig.replica.lead(True)
        elif faults and move < 0.97 and rig.launcher.child:
            rng.choice([rig.launcher.child.crash, rig.supervisor.reloaded])()
        elif rig.supervisor.status().synced and rig.supervisor.status().pid:
            await rig.supervisor.why(range(1, rig.state.next_id))
        await asyncio.sleep(rng.choice([0.001, 0.003, 1]))
    await asyncio.sleep(11)


def verify(path, capsys, *options):
    code = main(["sim", str(path), "--verify", "--json", *options])
    return code, json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("recorded") / "calm.rec"

    @virtual
    async def record():
        async with Rig(CONFIG, hosts=2, store=MemoryStore(80_000)) as rig:
            await churn(rig, 0, 150, faults=False)
            await rig.export(path)

    record()
    assert path.read_bytes().count(recording.SEGMENT_MARK) > 2
    return path


@pytest.mark.parametrize("seed", range(4))
@virtual
async def test_a_run_with_faults_verifies_across_checkpoints(seed, tmp_path, capsys):
    async with Rig(CONFIG, hosts=2, store=MemoryStore(40_000)) as rig:
        await churn(rig, seed, 250)
        path = await rig.export(tmp_path / "run.rec")
    code, result = verify(path, capsys)
    assert (code, result["verified"], result["warnings"]) == (0, True, [])
    assert result["decisions"] > 30 and b'"type":"checkpoint"' in gzip.decompress(path.read_bytes())


def test_verify_stops_at_the_first_difference_and_shows_both(recorded, tmp_path, capsys):
    lines = gzip.decompress(recorded.read_bytes()).splitlines(keepends=True)
    at = next(number for number, line in enumerate(lines) if b'"dispatch"' in line)
    lines[at] = lines[at].replace(b'"host":"w', b'"host":"elsewhere', 1)
    (tmp_path / "edited").write_bytes(b"".join(lines))
    assert main(["sim", str(tmp_path / "edited"), "--verify"]) == 1
    _, _, was, now = capsys.readouterr().out.splitlines()
    assert was.startswith("  recorded: dispatch job") and "elsewhere" in was
    assert now.startswith("  replayed: dispatch job") and "elsewhere" not in now
    assert verify(recorded, capsys, "--set", "limits.each.cpus=2")[0] == 1


def test_the_repl_goes_back_and_forth_in_a_recording(recorded, monkeypatch):
    monkeypatch.setattr(debugger, "CHECKPOINT_EVERY", 7)
    run, said = Replay(open_source(recorded, pytest.fail).content, tracing=True), []
    words = Words(run.start, {})
    repl = Repl(run, words, said.append)

    def after(*lines):
        said.clear()
        for line in (*lines, "info summary", "info job", "info limit all", "info worker"):
            repl.execute(line)
        return list(said)

    middle = after("until 20s")
    assert after("continue")[0].endswith(": the end")
    assert after(f"until {words.time(run.start + 19.999)}", "until 20s")[1:] == middle
    assert after("restart", "step 5", "back 2", "until 20s")[-len(middle) :] == middle
    assert after("continue")[0].endswith(": the end")


@pytest.mark.parametrize("cut", [1, 7, 30])
def test_a_torn_tail_is_read_up_to_the_tear(recorded, tmp_path, capsys, cut):
    (tmp_path / "torn").write_bytes(recorded.read_bytes()[:-cut])
    whole, (code, torn) = verify(recorded, capsys)[1], verify(tmp_path / "torn", capsys)
    assert code == 0 and "read up to the tear" in torn["warnings"][0]
    assert whole["rounds"] - 10 < torn["rounds"] <= whole["rounds"]


def test_damage_costs_only_the_rest_of_its_segment(recorded, tmp_path, capsys):
    data = bytearray(recorded.read_bytes())
    data[3000:3100] = bytes(100)
    (tmp_path / "holed").write_bytes(data)
    whole, (code, holed) = verify(recorded, capsys)[1], verify(tmp_path / "holed", capsys)
    assert code == 0 and "goes on at the next segment" in holed["warnings"][0]
    assert whole["rounds"] / 2 < holed["rounds"] < whole["rounds"]


def test_a_newer_format_is_refused(tmp_path, capsys):
    (tmp_path / "new").write_bytes(gzip.compress(b'{"type":"recording","format":99,"version":"9.0"}\n'))
    assert main(["sim", str(tmp_path / "new")]) == 2
    assert "format 99, from hasched 9.0" in capsys.readouterr().err


@virtual
async def test_the_folder_stays_within_its_bound_and_what_is_left_verifies(tmp_path, capsys):
    store = FolderStore(tmp_path / "recordings", 30_000)
    async with Rig(CONFIG, hosts=2, store=store) as rig:
        for seed in range(8):
            await churn(rig, seed, 40, faults=False)
            assert sum(path.stat().st_size for path in segments(tmp_path / "recordings")) <= store.bound
    store.close()
    assert segments(tmp_path / "recordings")[0].name != "0000000001.rec"
    code, result = verify(tmp_path, capsys)
    assert code == 0 and result["decisions"] and not result["warnings"]


@virtual
async def test_a_full_disk_stops_the_recording_and_not_the_scheduler(tmp_path, capsys):
    class Disk(MemoryStore):
        full = False

        def append(self, data):
            if self.full:
                raise OSError(errno.ENOSPC, "No space left on device")
            super().append(data)

    async with Rig(store=Disk()) as rig:
        for count, full, status in ((1, False, "on"), (2, True, "stopped: No space left on device"), (3, False, "on")):
            rig.store.full = full
            await asyncio.sleep(200)
            rig.submit()
            await until(lambda: len(rig.running()) == count and rig.supervisor.status().recording == status)  # noqa: B023
        path = await rig.export(tmp_path / "gap.rec")
    code, result = verify(path, capsys)
    assert (code, result["decisions"], result["started"]) == (0, 2, 3)


@pytest.mark.parametrize(("bound", "free", "cause"), [(300, 0, "too large"), (1 << 20, 1 << 62, "nearly full")])
@virtual
async def test_a_recorder_without_room_says_why_and_does_not_pile_up_files(tmp_path, monkeypatch, bound, free, cause):
    monkeypatch.setattr(recording, "KEEP_FREE", free)
    async with Rig(store=FolderStore(tmp_path, bound)) as rig:
        await asyncio.sleep(3600)
        rig.submit()
        await until(rig.running)
        assert cause in rig.supervisor.status().recording
    rig.store.close()
    assert len(segments(tmp_path)) <= 2


@virtual
async def test_what_if_reruns_the_recorded_workload(tmp_path, capsys):
    async with Rig("[limits.one]\njobs = 1") as rig:
        await asyncio.sleep(1)
        (first,) = rig.submit()
        rig.submit(array="1-2")
        rig.submit(after=(Dependency(first),))
        for _ in range(4):
            await until(rig.running)
            await asyncio.sleep(100)
            rig.finish(*rig.running())
        path = await rig.export(tmp_path / "run.rec")

    def mean_wait(*options):
        assert main(["sim", str(path), "--json", *options]) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["jobs"], result["ended"]) == (4, 4)
        return result["mean_wait"]

    assert mean_wait() == pytest.approx(150, abs=0.1)
    assert mean_wait("--set", "limits.one.jobs=1") == pytest.approx(150, abs=0.1)
    assert mean_wait("--set", "limits.one=") == pytest.approx(25, abs=0.1)


def test_an_unreadable_event_is_left_out_of_its_batch():
    line = protocol.encode(protocol.Events([JobEnded(0, 1, "done"), JobEnded(0, 2, "odd"), JobEnded(0, 3, "done")]))
    assert [event.id for event in protocol.decode(protocol.INBOUND, line).events] == [1, 3]


def test_lines_are_whole_however_the_stream_is_cut():
    stream = b"one\ntwo and more\n3\n"
    for size in range(1, len(stream) + 1):
        lines = protocol.Lines()
        cut = [line for at in range(0, len(stream), size) for line in lines.feed(stream[at : at + size])]
        assert cut == stream.splitlines()
