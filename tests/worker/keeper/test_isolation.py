"""Users and cgroups, as far as any host allows. What needs the controllers of a real cgroup is in tests/vm."""

import os
import pwd
import tempfile
from pathlib import Path

import psutil
import pytest

from hasched.model.errors import Invalid
from hasched.model.jobs import Stop
from hasched.worker.keeper.process import accounts
from hasched.worker.keeper.process.cgroups import Bounds, Cgroup, Hierarchy
from hasched.worker.keeper.process.delegation import open_hierarchy
from hasched.worker.keeper.protocol import KeeperSettings
from tests.support.cluster import is_alive
from tests.worker.keeper.harness import Bench

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
HIDDEN = "(setsid env -i sh -c 'echo $$; exec sleep 600' &) | head -n 1; sleep 600"


@needs_root
async def test_a_root_worker_does_everything_as_the_submitter(tmp_path, public):
    user, secret = pwd.getpwnam("nobody"), public / "secret"
    secret.write_text("of root\n")
    secret.chmod(0o600)
    async with Bench(tmp_path, run_as="submitter", scratch_dir=str(public)) as keeper:
        assert keeper.hello.refuses_root
        script = "grep -E '^[UG]id' /proc/self/status; id -G; touch here; cat $HASCHED_HOSTFILE"
        job = keeper.start("s", script=script, user="nobody", tasks=2, cwd=str(tmp_path), stdout=str(public / "out"))
        note, *lines = (await keeper.output(job)).decode().splitlines()
        assert "Permission denied" in note and (await keeper.exit(job)).exit_code == 0
        groups = sorted(os.getgrouplist("nobody", user.pw_gid))
        assert [line.split()[1:] for line in lines[:2]] == [[str(user.pw_uid)] * 4, [str(user.pw_gid)] * 4]
        assert (sorted(map(int, lines[2].split())), lines[3:]) == (groups, ["w1", "w1"])
        assert (public / "out").stat().st_uid == user.pw_uid

        for field in ("stdout", "stdin"):
            job = keeper.start("cat", user="nobody", **{field: str(secret)})
            assert "Permission denied" in (await keeper.exit(job)).reason
        job = keeper.start("true", user="nobody", stdout=str(secret))
        await keeper.exit(job)
        said = await keeper.output(job)
        assert b"Permission denied" in said and b"of root" not in said and secret.read_text() == "of root\n"

        job = keeper.shell("stat -c %u $(tty)", user="nobody", interactive="pty")
        assert int(await keeper.output(job)) == user.pw_uid
        assert "refuses root" in (await keeper.exit(keeper.start("true", user="root"))).reason
        unknown = await keeper.exit(keeper.start("true", user="no-such"))
        assert (unknown.outcome, unknown.fault) == ("host_failed", "account") and "no user no-such" in unknown.reason
        await keeper.connect(allow_root=True)
        assert await keeper.output(keeper.start("id", "-u", user="root")) == b"0\n"


@needs_root
async def test_a_submitter_can_open_the_jobs_streams_by_name(tmp_path, public):
    say = "cat /dev/stdin && echo out >/dev/stdout && echo err >/dev/stderr"
    async with Bench(tmp_path, run_as="submitter", scratch_dir=str(public)) as keeper:
        job = keeper.shell(say, user="nobody", cwd="/")
        assert (await keeper.output(job), await keeper.output(job, "stderr")) == (b"out\n", b"err\n")
        job = keeper.shell("sleep 600", user="nobody", cwd="/")
        await keeper.start_step(job, "a", "sh", "-c", ": </dev/stdin && : >/dev/stdout && : >/dev/stderr", input=True)
        assert (await keeper.step_output(job, "a"))[2].exit_code == 0


async def test_an_unprivileged_worker_runs_only_its_own_users_jobs(monkeypatch):
    monkeypatch.setattr(accounts, "_own_account", lambda: accounts.Account("ada", 1000, 1000))
    strict = accounts.Accounts(KeeperSettings(name="w1"))
    assert (strict.only_user, (await strict.of("ada", False)).groups) == ("ada", None)
    with pytest.raises(Invalid, match="only the jobs of ada"):
        await strict.of("bob", False)
    assert (await accounts.Accounts(KeeperSettings(name="w1", run_as="self")).of("bob", False)).name == "ada"


@pytest.fixture
def real_cgroup():
    mounts = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    try:
        path = Path(tempfile.mkdtemp(prefix="hasched-test-", dir=mounts[0]))
    except (IndexError, OSError):
        pytest.skip("needs a writable cgroup2 file system")
    yield path
    Cgroup(path).remove()


async def test_a_cgroup_finds_what_hides_from_everything_else(real_cgroup, tmp_path):
    async with Bench(tmp_path, cgroup=str(real_cgroup)) as keeper:
        assert keeper.hello.isolation.startswith("cgroup v2")
        first, second = keeper.shell(HIDDEN), keeper.shell(HIDDEN)
        [hidden], [other] = await keeper.pids(first), await keeper.pids(second)
        keeper.steer(first, stop=Stop("cancel"))
        await keeper.exit(first)
        assert (is_alive(hidden), is_alive(other)) == (False, True)
        [late] = await keeper.pids(keeper.shell(HIDDEN))
        await keeper.kill_keeper()
        await keeper.connect()
        assert not (is_alive(other) or is_alive(late))
        assert not [path for path in real_cgroup.iterdir() if path.is_dir()]


def test_a_delegated_tree_gets_a_leaf_for_the_daemons_a_pool_and_limits_for_each_attempt(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("cpuset cpu hugetlb memory pids\n")
    (tmp_path / "cgroup.procs").write_text("4242\n")
    group = Hierarchy(tmp_path, "t").create("1.7.1", Bounds(100, 2, (2, 3), 50), Bounds(900))
    assert (tmp_path / "daemons" / "cgroup.procs").read_text() == "4242"
    assert (tmp_path / "cgroup.subtree_control").read_text() == "+cpu +cpuset +memory +pids"
    assert (group.path.parent / "memory.max").read_text() == str(900 << 20)
    assert {path.name: path.read_text() for path in group.path.iterdir()} == {
        "memory.max": str(100 << 20),
        "memory.swap.max": "0",
        "cpuset.cpus": "2,3",
        "cpu.weight": "20",
        "pids.max": "50",
    }
    (group.path / "memory.stat").write_text("anon 4096\nfile 999999\nshmem 4096\n")
    (group.path / "cpu.stat").write_text("usage_usec 2500000\n")
    assert (group.memory(), group.cpu_seconds()) == (8192, 2.5)


def test_a_folder_that_is_no_cgroup_is_refused(tmp_path):
    with pytest.raises(Invalid, match="not a usable version 2 cgroup"):
        open_hierarchy(str(tmp_path), "t")
