import asyncio
import gzip
import os
import signal

import pytest
from msgspec.structs import replace

from hasched.controller import supervisor
from hasched.controller.replication.replica import Unavailable
from hasched.core.shapes.catalog import Catalog
from hasched.model.commands import Claim, Control, Decide, Selector, Update
from hasched.model.events import JobChanged, JobEnded, WorkerSilence
from hasched.model.levels import LEVEL
from hasched.scheduler import culprits, feed
from hasched.scheduler.launch import Options, ProcessLauncher
from hasched.state.events import slim
from tests.scheduler.rig import Rig, until, virtual
from tests.support.cluster import is_alive

TWO_JOBS = "[limits.two]\njobs = 2"


@virtual
async def test_a_follower_ingests_and_decides_only_once_it_leads():
    async with Rig(leading=False) as rig:
        ids = rig.submit(6)
        await asyncio.sleep(5)
        assert rig.launcher.child.driver._ingest.core.summary().pending == 6
        assert rig.running() == [] and rig.supervisor.status().last_round_age is None
        rig.replica.lead()
        await until(lambda: rig.running() == list(ids[:4]), 0.1)
        rig.replica.lead(False)
        rig.finish(ids[0])
        await asyncio.sleep(5)
        assert rig.running() == list(ids[1:4])
        assert rig.supervisor.status().resyncs == 0


@virtual
async def test_a_new_leader_knows_of_silent_workers_before_its_first_round():
    async with Rig(hosts=2, leading=False) as rig:
        (job,) = rig.submit()
        await asyncio.sleep(1)
        rig.soft = [WorkerSilence(0, "w1", True)]
        rig.replica.lead()
        await until(rig.running)
        assert rig.state.jobs[job].live_attempt.allocation.shares[0].host == "w2"


@virtual
async def test_a_dead_schedulers_decisions_do_not_add_to_its_successors():
    async with Rig(TWO_JOBS) as rig:
        await asyncio.sleep(1)
        rig.replica.latency = 1.0
        rig.submit(2, user="ann")
        await asyncio.sleep(0.1)
        rig.launcher.child.crash()
        rig.submit(2, user="bob", priority=9)
        await asyncio.sleep(10)
        assert rig.running() == [1, 2] and rig.supervisor.status().restarts == 1
        rig.finish(1)
        await until(lambda: rig.running() == [2, 3])


@pytest.mark.parametrize("fate", ["drop", "unknown"])
@pytest.mark.parametrize("kind", [Claim, Decide])
@virtual
async def test_after_a_doubtful_outcome_it_claims_again(kind, fate):
    rig, fates = Rig(), [fate, fate]
    rig.replica.fate = lambda command: fates.pop() if fates and isinstance(command, kind) else "apply"
    async with rig:
        for running in range(1, 4):
            rig.submit()
            await until(lambda: len(rig.running()) == running)  # noqa: B023
        await asyncio.sleep(5)
        assert not fates and all(len(job.attempts) == 1 for job in rig.state.jobs.values())
        assert rig.launcher.child.driver._ingest.core.summary().tentative == 0


@virtual
async def test_the_room_of_a_declined_decision_goes_to_the_next_job():
    async with Rig() as rig:
        rig.replica.level = LEVEL
        await asyncio.sleep(1)
        rig.replica.latency = 0.5
        ids = rig.submit(5)
        await asyncio.sleep(0.1)
        rig.replica.apply(Control("cancel", Selector(ids=(ids[1],))))
        await until(lambda: rig.running() == [1, 3, 4, 5])
        assert rig.supervisor.status().refusals == 1


@virtual
async def test_a_job_that_is_updated_under_every_decision_holds_up_no_other_and_starts_as_it_ends_up():
    async with Rig() as rig:
        rig.replica.level = LEVEL
        await asyncio.sleep(1)
        rig.replica.latency = 0.05
        restless, other = *rig.submit(), *rig.submit(user="bob")
        for number in range(100):
            rig.replica.apply(Update(restless, {"mem_mb": 1 + number}))
            await asyncio.sleep(0.01)
        assert rig.running() == [other]
        await until(lambda: len(rig.running()) == 2, 1)
        assert rig.state.jobs[restless].live_attempt.allocation.shares[0].mem_mb == 100
        assert not rig.supervisor.status().resyncs


@virtual
async def test_a_decision_that_is_always_declined_resyncs():
    async with Rig() as rig:
        rig.replica.level = LEVEL
        (job,) = rig.submit(hold=True)
        await asyncio.sleep(1)
        rig.supervisor.feed([JobChanged(0, replace(slim(rig.state.jobs[job], {}), state="pending"))])
        await asyncio.sleep(60)
        assert (rig.supervisor.status().resyncs, rig.supervisor.status().refusals) == (1, supervisor.RESYNC_AFTER + 2)


@virtual
async def test_jobs_that_crash_the_scheduler_are_set_aside_and_the_rest_go_on(monkeypatch):
    compile_, cured = Catalog.compile, False
    monkeypatch.setattr(Catalog, "compile", lambda *args: compile_(*args) if cured or not args[1].mem_mb else 1 / 0)
    async with Rig(cpus=50) as rig:
        poison, fine = rig.submit(2, mem_mb=1), rig.submit()
        await until(lambda: rig.running() == [*fine], 1)
        for why in await rig.supervisor.why(poison):
            assert why.reason.code == "set_aside" and "division by zero" in why.reason.text
        for mem_mb in range(2, 20):
            rig.submit(mem_mb=mem_mb)
        fine += rig.submit(user="bob")
        await until(lambda: rig.running() == [*fine], 1)
        assert (rig.supervisor.status().restarts, rig.replica.transfers) == (culprits.MAX_KINDS + 1, 0)
        cured = True
        await until(lambda: len(rig.running()) == 22, culprits.KEPT_SECONDS + 5)


HANGING_POLICY = """
from hasched.core.interfaces import PolicyKey

class Hang(PolicyKey):
    def hosts(self, choice):
        while True:
            pass
"""


@pytest.mark.slow
async def test_a_job_that_hangs_a_real_child_is_set_aside(tmp_path, monkeypatch):
    (tmp_path / "hang.py").write_text(HANGING_POLICY)
    (info := tmp_path / "hang-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: hang\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hasched.policies]\nhang = hang:Hang\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # On a busy machine the child's silence would stop it before it had used its CPU time.
    monkeypatch.setattr(supervisor, "PATIENCE", 1000)
    async with Rig(hosts=2, launcher=ProcessLauncher(Options("c1", str(tmp_path)))) as rig:
        poison, fine = rig.submit(host_policy="hang"), rig.submit()
        await until(lambda: rig.running() == [*fine], 60)
        assert "one look had taken over" in (await rig.supervisor.why(poison))[0].reason.text


@virtual
async def test_a_decision_that_is_always_refused_slows_down_and_then_resyncs():
    async with Rig() as rig:
        rig.submit(cpus=4)
        await until(rig.running)
        rig.supervisor.feed([JobEnded(0, 1, "done")])
        (waiting,) = rig.submit()
        began = asyncio.get_running_loop().time()
        await until(lambda: rig.supervisor.status().resyncs)
        assert asyncio.get_running_loop().time() - began > 1
        await asyncio.sleep(60)
        assert rig.supervisor.status().refusals == supervisor.RESYNC_AFTER + 1
        assert (await rig.supervisor.why([waiting]))[0].reason.code == "resources"


@virtual
async def test_a_large_round_goes_in_batches_and_a_large_snapshot_in_slices():
    rig = Rig(cpus=1200)
    async with rig:
        rig.submit(1000)
        rig.submit(300)
        await until(lambda: len(rig.running()) == 1200)
        assert [batch.sequence for batch in rig.batches()] == list(range(len(rig.batches())))
        assert max(len(batch.decisions) for batch in rig.batches()) <= 500
        assert max(line.count(b'"type":"job"') for line in gzip.decompress(rig.store.data).splitlines()) == feed.SLICE


@virtual
async def test_a_full_buffer_resyncs(monkeypatch):
    monkeypatch.setattr(feed, "MAX_BACKLOG", 50)
    monkeypatch.setattr(feed, "WINDOW", 1000)
    monkeypatch.setattr(feed, "PING_AFTER", 100)
    async with Rig(cpus=200) as rig:
        await asyncio.sleep(1)
        rig.launcher.child.freeze()
        for _ in range(20):
            rig.submit(10)
            await asyncio.sleep(0.01)
            assert rig.supervisor.status().backlog <= 51
        rig.launcher.child.freeze(False)
        await until(lambda: len(rig.running()) == 200)
        assert rig.supervisor.status().resyncs and not rig.supervisor.status().restarts


@virtual
async def test_a_hung_scheduler_fails_its_questions_and_is_replaced():
    async with Rig() as rig:
        await asyncio.sleep(1)
        rig.launcher.child.freeze()
        (job,) = rig.submit()
        with pytest.raises(Unavailable, match="no answer within"):
            await rig.supervisor.why([job])
        await until(rig.running, 15)
        assert "has not answered" in rig.supervisor.status().last_failure


@virtual
async def test_failures_far_apart_are_no_reason_to_hand_over_or_to_wait_longer():
    async with Rig(cpus=9) as rig:
        for running in range(1, 7):
            await asyncio.sleep(60)
            rig.launcher.child.freeze()
            rig.submit()
            await until(lambda: len(rig.running()) == running, 15)  # noqa: B023
        assert rig.replica.transfers == 0


@virtual
async def test_an_idle_scheduler_is_left_alone():
    async with Rig() as rig:
        await asyncio.sleep(600)
        status = rig.supervisor.status()
        assert (status.restarts, status.synced, status.recording) == (0, True, "on")
        assert status.last_round_age > 590


@virtual
async def test_a_leader_whose_scheduler_keeps_failing_hands_over_and_backs_off():
    class Broken:
        async def launch(self):
            raise OSError("no memory")

    async with Rig(launcher=Broken()) as rig:
        await asyncio.sleep(100)
        assert rig.replica.transfers == 1
        assert 10 < rig.supervisor.status().restarts < 20
        with pytest.raises(Unavailable, match="starting"):
            await rig.supervisor.limits()


@virtual
async def test_an_answer_reflects_every_event_before_its_question():
    async with Rig(TWO_JOBS) as rig:
        await asyncio.sleep(1)
        ids = rig.submit(3)
        (why,) = await rig.supervisor.why([ids[2]])
        assert why.reason.code == "limit"
        assert [(use.used, use.cap) for use in await rig.supervisor.limits()] == [(2, 2)]


@virtual
async def test_the_recording_holds_no_secret():
    async with Rig('[notify.chat]\nurl = "https://chat.example.org/hook/hunter2"') as rig:
        rig.submit(name="hunter2", comment="hunter2", stdout="hunter2")
        await until(rig.running)
        rig.configure('[mail]\nserver = "smtp"\nuser = "lab"\npassword = "hunter2"')
        await rig.supervisor.flush_recording()
        recorded = gzip.decompress(rig.store.data)
        assert b'"dispatch"' in recorded and b"hunter2" not in recorded


async def test_a_real_child_is_restarted_and_ends_with_its_supervisor(tmp_path):
    async with Rig(launcher=ProcessLauncher(Options("c1", str(tmp_path), recording_mb=8))) as rig:
        rig.submit()
        await until(rig.running, 60)
        first = int((tmp_path / "scheduler.pid").read_text())
        assert "fcfs" in rig.supervisor.plugins["pickers"]
        os.kill(first, signal.SIGKILL)
        rig.submit()
        await until(lambda: len(rig.running()) == 2, 60)
        second = rig.supervisor.status().pid
        assert second != first and "signal 9" in rig.supervisor.status().last_failure
        os.kill(second, signal.SIGSTOP)
    assert not is_alive(second) and not (tmp_path / "scheduler.pid").exists()
    assert len(list((tmp_path / "recordings").iterdir())) == 2
