"""Two users' jobs on one host with real cgroups: neither can harm the other."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import wait_until
from tests.vm.guest import CONFIG, JOBS_CGROUP, PATIENCE, WORKER_DIR

pytestmark = [pytest.mark.vm, pytest.mark.timeout(2400)]

OWN_CGROUP = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
KEYS = """import ctypes, sys
call, found = ctypes.CDLL(None).syscall, ctypes.create_string_buffer(64)
if sys.argv[1] == "put":
    assert call(248, b"user", b"mine", b"secret", 6, -3) > 0
else:
    call(250, 11, call(250, 10, -3, b"user", b"mine", 0), found, 64)
    print(found.value)
"""
DISKIO = """
[resources.diskio]
kind = "diskio"
options = { total = 100, blocks = { 4k = { read = 2, write = 5 } } }
"""


def hold(mebibytes):
    """A command that takes this much memory, and keeps it. It ends when that process is killed."""
    keep = "test $(head -c 1 | wc -c) = 1 && echo held; exec sleep 900"
    return f"dd if=/dev/zero bs={int(mebibytes)}M count=1 iflag=fullblock status=none > >({keep})"


def lines(guest, job, count=1):
    def printed():
        found = guest.cluster.transport.raw("GET", f"/v1/jobs/{job}/logs").body.decode().split("\n")[:-1]
        return len(found) >= count and found

    guest.wait_for(job, "running", "done", "failed")
    return wait_until(printed, f"{count} lines from job {job}", PATIENCE, 0.5)


def step(guest, job, script):
    """Runs a script in one of alice's jobs."""
    env = {"HASCHED_TOKEN": guest.api("POST", "/v1/tokens", {"user": "alice"})["secret"]}
    return guest.cluster.run("exec", "--job", job, "--", "bash", "-c", script, env=env, check=False, timeout=PATIENCE)


def test_everything_is_enforced_and_the_worker_is_the_last_to_be_killed(guest):
    worker = guest.worker()
    assert (worker["isolation"], worker["unenforced"]) == ("cgroup v2", [])
    assert worker["mem_mb"] <= int(guest.out("awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo")) - 128
    daemons = f"$(cat {WORKER_DIR}/keeper.pid) $(systemctl show --value -p MainPID hasched-worker)"
    assert guest.out(f"for pid in {daemons}; do cat /proc/$pid/oom_score_adj; done").split() == ["-900", "-900"]
    script = "cat /proc/self/oom_score_adj; echo -1 > /proc/self/oom_score_adj || echo refused"
    assert lines(guest, guest.submit(script, mem_mb=50), 2) == ["0", "refused"]


def test_going_over_memory_ends_the_process_and_spares_the_trap_and_the_other_steps(guest):
    guest.run("rm -f go end; mkfifo go end", "alice")
    job = guest.submit(f"trap 'echo trapped' EXIT; read < go; {hold(300)}", mem_mb=60)
    guest.wait_for(job, "running")
    with ThreadPoolExecutor() as pool:
        small = pool.submit(step, guest, job, "touch small; read < end")
        guest.wait_until("rm small", "alice")
        large = step(guest, job, f"exec {hold(300)}")
        guest.run("echo > end", "alice")
    assert (large.returncode, small.result().returncode) == (137, 0) and "ran out of memory" in large.stderr
    guest.run("echo > go", "alice")
    ended = guest.wait_for(job)
    assert ended["reason"] == "it used more than its memory limit of 60M"
    assert (ended["state"], ended["exit_code"], lines(guest, job)) == ("failed", 137, ["trapped"])
    guest.run("rm go end", "alice")


def test_a_steps_tasks_have_their_cores_and_it_ends_alone_over_its_memory_and_leaves_no_process(guest):
    cores = "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status"
    script = f"""
        srun="hasched compat run srun"
        $srun -n2 --cpu-bind=cores {cores} | sort | xargs
        $srun -n2 bash -c '(setsid env -i sleep 777 &); id -un' | xargs
        pgrep -cf '^sleep 777'
        $srun -n1 --exact --mem=50M sh -c 'touch small; until test -e end; do sleep 0.5; done' & small=$!
        until rm small 2>/dev/null; do sleep 0.5; done
        $srun -n1 --exact --mem=50M bash -c {shlex.quote(hold(100))} 2>&1 >/dev/null | grep -c 'memory limit of 50M'
        touch end; wait $small; echo $?; rm end
    """
    job = guest.submit(script, tasks=2, mem_per_host_mb=400, env={"PATH": "/opt/hasched/bin:/usr/bin"})
    assert lines(guest, job, 5) == ["0 1", "alice alice", "0", "1", "0"]
    guest.wait_for(job)
    guest.run(f"test -z \"$(pgrep -u alice)$(find {JOBS_CGROUP} -name '*.{job}.1')\"")


@pytest.mark.parametrize("names_memory", [True, False])
def test_the_borrower_gives_way_though_its_processes_are_the_smallest(guest, names_memory):
    offer = guest.worker()["mem_mb"]
    borrower = guest.submit(f"for i in 1 2 3 4 5; do {hold(0.14 * offer)} & done; sleep 900", "bob")
    assert lines(guest, borrower, 5) == ["held"] * 5
    owner = guest.submit(hold(0.4 * offer), **({"mem_mb": int(0.45 * offer)} if names_memory else {}))
    ended = guest.wait_for(borrower)
    assert ended["state"] == "failed" and "it named no memory, and the memory that it had borrowed" in ended["reason"]
    assert lines(guest, owner) == ["held"]
    assert guest.job(owner)["state"] == "running" and len(guest.out("pgrep -x dd -u alice").split()) == 1


def test_files_in_memory_cannot_be_borrowed_and_cost_no_other_job(guest):
    offer = guest.worker()["mem_mb"]
    size = offer // 2 + 40
    try:
        ended = guest.wait_for(guest.submit(f"fallocate -l {size}M /dev/shm/left; sleep 900", "bob"))
        assert ended["state"] == "failed" and "in files in memory" in ended["reason"]
        owner = guest.submit(hold(offer - size + 30), mem_mb=offer)
        assert (lines(guest, owner), guest.job(owner)["state"]) == (["held"], "running")
        guest.run("test ! -s /dev/shm/left")
    finally:
        guest.run("rm -f /dev/shm/left")


def test_memory_that_a_folder_of_an_ended_job_holds_is_not_offered(guest):
    offer = guest.worker()["mem_mb"]
    try:
        left = guest.submit("mkdir /dev/shm/kept && fallocate -l 450M /dev/shm/kept/data", "bob", mem_mb=500)
        assert guest.wait_for(left)["state"] == "done"
        job = guest.submit("true", mem_mb=offer)
        wait_until(lambda: guest.worker()["mem_mb"] < offer - 200, "the offer to fall", PATIENCE, 0.5)
        assert "/dev/shm" in guest.cluster.run("workers").stdout
        assert guest.wait_for(guest.submit("true", "bob", cpus=2))["state"] == "done"
        assert guest.wait_for(job, "pending") and guest.run("test -s /dev/shm/kept/data")
    finally:
        guest.run("rm -rf /dev/shm/kept")
    assert guest.wait_for(job)["state"] == "done"


def test_a_suspended_borrower_keeps_its_memory_and_only_jobs_that_fit_beside_it_start(guest):
    offer = guest.worker()["mem_mb"]
    suspended = guest.submit(hold(0.3 * offer), cpus=2)
    assert lines(guest, suspended) == ["held"]
    guest.cluster.run("suspend", suspended)
    whole = guest.submit("true", "bob", cpus=2)
    half = guest.submit(hold(0.47 * offer), "bob")
    assert lines(guest, half) == ["held"]
    guest.cluster.run("cancel", half)
    greedy = guest.submit(f"for i in 1 2 3 4 5 6 7; do {hold(0.13 * offer)} & done; sleep 900", "bob")
    assert "borrowed beyond its share" in guest.wait_for(greedy)["reason"]
    assert guest.job(suspended)["state"] == "suspended" and len(guest.out("pgrep -x dd -u alice").split()) == 1
    # It may have been sent before the worker's report came.
    assert guest.job(whole)["state"] == "pending" and len(guest.job(whole)["attempts"]) <= 2
    assert "mem" in guest.cluster.run("why", whole).stdout
    guest.cluster.run("cancel", suspended)
    assert guest.wait_for(whole)["state"] == "done"


def test_a_burst_of_small_processes_costs_no_borrower_that_is_within_its_share(guest):
    offer = guest.worker()["mem_mb"]
    within = guest.submit(hold(0.46 * offer))
    assert lines(guest, within) == ["held"]
    burst = guest.submit(f"for i in $(seq 20); do {hold(0.03 * offer)} & done; sleep 900", "bob")
    assert "borrowed beyond its share" in guest.wait_for(burst)["reason"]
    assert guest.job(within)["state"] == "running" and len(guest.out("pgrep -x dd -u alice").split()) == 1


def test_jobs_that_fill_the_disk_together_cost_only_the_greediest(guest):
    free = int(guest.out("df --output=avail -m /tmp | tail -n 1"))
    fill = "for i in $(seq {}); do fallocate -l 20M $TMPDIR/$i || exit 9; sleep 0.02; done; echo full; sleep 900"
    greediest = guest.submit(fill.format(int(0.6 * free / 20)), "bob", mem_mb=100)
    assert lines(guest, greediest) == ["full"]
    assert lines(guest, guest.submit(fill.format(int(0.45 * free / 20)), mem_mb=100)) == ["full"]
    assert "it filled the disk" in guest.wait_for(greediest)["reason"]
    assert guest.worker()["state"] == "up"


def test_what_a_job_uses_beyond_its_reservation_is_limited_and_is_taken_back(guest):
    offer, reserving = guest.worker()["mem_mb"], {"flavor": "lsf", "requests": ["rusage[mem=30]"]}
    over = guest.wait_for(guest.submit(hold(90), mem_limit="60M", **reserving))
    assert "its memory limit of 60M" in over["reason"]
    beyond = guest.submit(hold(offer * 0.5), **reserving)
    assert lines(guest, beyond) == ["held"]
    within = guest.submit(hold(offer * 0.6), "bob", flavor="lsf", requests=[f"rusage[mem={offer - 30}]"])
    assert lines(guest, within) == ["held"]
    assert "beyond the 30M that it reserved" in guest.wait_for(beyond)["reason"]
    assert guest.job(within)["state"] == "running"


def test_a_job_that_the_hosts_own_shortage_kills_is_lost_and_has_not_failed(guest):
    job = guest.submit(f"echo 1000 > /proc/self/oom_score_adj; {hold(30)}", mem_mb=100)
    assert lines(guest, job) == ["held"]
    # The guest's kernel kills one process as if it were full. Really filling it takes minutes under emulation.
    guest.run("echo f > /proc/sysrq-trigger")
    ended = guest.wait_for(job)
    assert ended["state"] == "lost" and "the host ran out of memory" in ended["reason"]


def test_jobs_are_bound_to_cores_of_their_own(guest):
    assert lines(guest, guest.submit("nproc", cpus=2)) == ["2"]
    script = "taskset -pc 0,1 $$ >/dev/null; nproc; awk '/Cpus_allowed_list/ {print $2}' /proc/self/status; sleep 900"
    jobs = [guest.submit(script, user) for user in ("alice", "bob")]
    assert sorted(lines(guest, job, 2) for job in jobs) == [["1", "0"], ["1", "1"]]


def test_a_job_cannot_read_the_keys_of_another_and_its_steps_can(guest):
    guest.write("/tmp/keys.py", KEYS)
    holder = guest.submit("python3 -IS /tmp/keys.py put && echo stored; sleep 900")
    assert lines(guest, holder) == ["stored"]
    assert lines(guest, guest.submit("python3 -IS /tmp/keys.py get", "bob")) == ["b''"]
    done = step(guest, holder, "python3 -IS /tmp/keys.py get")
    assert (done.stderr, done.stdout) == ("", "b'secret'\n")


def test_its_owner_cannot_wake_a_suspended_job(guest):
    job = guest.submit(f"echo $$ {OWN_CGROUP}; while :; do echo >> ticks; sleep 0.1; done", time_limit=600)
    pid, cgroup = lines(guest, job)[0].split()
    guest.cluster.run("suspend", job)
    guest.wait_until(f"grep -x 'frozen 1' {cgroup}/cgroup.events")
    before = guest.out("wc -l < ticks", "alice")
    assert guest.run(f"echo 0 > {cgroup}/cgroup.freeze", "alice", check=False).returncode
    assert guest.out(f"kill -CONT -{pid}; sleep 1.5; wc -l < ticks", "alice") == before
    guest.cluster.run("resume", job)
    guest.wait_until(f"test $(wc -l < ticks) -gt {before}", "alice")
    guest.cluster.run("suspend", job)
    guest.wait_until(f"grep -x 'frozen 1' {cgroup}/cgroup.events")
    guest.cancel_all()
    assert guest.job(job)["signal"] == 15
    guest.run(f"rm ~alice/ticks; ! test -e {cgroup}")


def test_the_submitters_limits_reach_the_job_up_to_the_workers(guest):
    job = guest.submit("ulimit -Sn; ulimit -Ss", "bob", env={"HASCHED_RLIMITS": "NOFILE=777,STACK=16777216"})
    assert lines(guest, job, 2) == ["777", "16384"]
    soft, hard = lines(guest, guest.submit("ulimit -Sn; ulimit -Hn", env={"HASCHED_RLIMITS": "NOFILE=-1"}), 2)
    assert soft == hard


def test_reserved_disk_bandwidth_is_enforced_and_real_throughput_reported(guest):
    guest.cluster.apply_config(CONFIG + DISKIO)
    try:
        write = "dd if=/dev/zero of=data bs=256k count=64 oflag=direct status=none; rm data"
        job = guest.submit(f"cat {OWN_CGROUP}/io.max; {write}", requests=["rusage[diskio.write=2:diskio.block=4k]"])
        assert any("rbps=max wbps=2000000" in line for line in lines(guest, job))
        wait_until(lambda: guest.job(job)["write_rate"] > 0, "throughput to be reported", PATIENCE, 0.5)
        ended = guest.wait_for(job)
        assert ended["state"] == "done" and ended["elapsed"] > 8 and 0 < ended["write_rate"] <= 2.2
        assert ended["attempts"][0]["exits"][0]["written_mb"] == 17
        assert "MB/s written" in guest.cluster.run("show", job).stdout
    finally:
        guest.cluster.apply_config(CONFIG)


def test_a_job_opens_only_its_own_gpus_and_has_a_bound_on_its_processes(guest):
    most = int(lines(guest, guest.submit(f"cat {OWN_CGROUP}/pids.max"))[0])
    assert 1024 <= most <= int(guest.out("cat /proc/sys/kernel/threads-max")) // 2
    # They have the numbers of /dev/full and /dev/random, so that opening them needs no driver.
    guest.run("mknod -m 666 /dev/nvidia0 c 1 7; mknod -m 666 /dev/nvidia1 c 1 8")
    guest.configure_worker("gpus = 2\nmax_processes = 12\n")
    try:
        probe = (
            "for each in nvidia0 nvidia1 full zero; do head -c 1 /dev/$each >/dev/null && echo -n $each,; done; echo"
        )
        assert lines(guest, guest.submit(probe)) == ["zero,"]
        jobs = [guest.submit(f"{probe}; sleep 900", user, gpus=1) for user in ("alice", "bob")]
        opened = {lines(guest, job)[0]: guest.job(job)["allocation"][0]["gpus"][0]["index"] for job in jobs}
        assert opened == {"nvidia0,full,zero,": 0, "nvidia1,zero,": 1}
        guest.cancel_all()

        greedy = guest.wait_for(guest.submit("exec sh -c 'while :; do sleep 900 & done'"))
        assert greedy["state"] == "failed" and "its bound of 12 processes" in greedy["reason"]
    finally:
        guest.run("rm /dev/nvidia0 /dev/nvidia1")
        guest.configure_worker()
