"""Every feature of the core, reached from the command line on a live cluster."""

import json
import signal
import tomllib

import pytest
import tomli_w

from tests.core.example import ROOT, install_example
from tests.support.cluster import Cluster, wait_until

pytestmark = pytest.mark.slow

LINKS = ((0, 2, 1, 2), (2, 0, 1, 5), (1, 1, 0, 1), (2, 5, 1, 0))
GPUS = [{"model": "A100", "mem_mb": 8000, "numa": index // 2, "links": row} for index, row in enumerate(LINKS)]
WORKERS = {
    "w1": {"gpus": GPUS, "numa": 2, "tags": ["ssd"], "attributes": {"model": "a"}, "sensors": [["echo", "heat=70"]]},
    "w2": {"attributes": {"model": "b"}, "resources": {"scratch": 10}, "sensors": [["echo", "heat=30"]]},
    "w3": {"attributes": {"model": "b"}, "sensors": [["echo", "heat=50"]]},
}
SLEEP = ("--", "sleep", "600")


class Lab(Cluster):
    """Three workers of 4 CPUs and 8G, that differ as `WORKERS` says."""

    def configure(self, text):
        """Hosts are taken in the order of their names. The default placement would spare w1, for its GPUs."""
        config = tomllib.loads(text)
        config.setdefault("scheduler", {}).setdefault("host_policy", "binpack")
        (path := self.dir / "applied.toml").write_text(tomli_w.dumps(config))
        return self.run("config", "apply", path)

    def start(self, *words, command=SLEEP):
        """The job, once it runs."""
        return self.wait_for(self.submit(*words, *command), "running")

    def pend(self, code, *words):
        job_id = self.submit(*words, *SLEEP)
        self.reason(job_id, code)
        return job_id

    def reason(self, job_id, code):
        def given():
            why = self.api("GET", f"/v1/jobs/{job_id}/why")
            assert why["state"] in ("pending", "held"), why
            return why["reason"]["code"] == code and why

        return wait_until(given, f"job {job_id} to pend with {code}")

    def end(self, *jobs):
        self.run("cancel", *(job["id"] for job in jobs))
        for job in jobs:
            self.wait_for(job["id"])

    def refusal(self, *words):
        done = self.run(*words, check=False)
        assert done.returncode
        return done.stderr


def layout(job):
    return [(share["host"], share["tasks"]) for share in job["allocation"]]


def hosts(job):
    return [share["host"] for share in job["allocation"]]


def gpus(job):
    return [use["index"] for share in job["allocation"] for use in share["gpus"]]


@pytest.fixture(scope="module")
def running_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"), "--workers", 3, "--cpus", 4)
    lab.env |= install_example(tmp_path_factory.mktemp("plugin"))
    with lab:
        for name, settings in WORKERS.items():
            path = lab.dir / name / "worker.toml"
            path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | settings | {"mem": "8G"}))
            lab.kill(name, signum=signal.SIGTERM)
        lab.up()
        wait_until(lambda: json.dumps(lab.api("GET", "/v1/workers")).count('"heat"') == 3, "the sensors' values")
        lab.configure("")
        yield lab


@pytest.fixture
def lab(running_lab):
    yield running_lab
    running_lab.cancel_all()
    running_lab.apply_config('[scheduler]\nhost_policy = "binpack"')


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["-n", "4,6"], [("w1", 4), ("w2", 2)]),
        (["-n", "6", "-R", "span[ptile=2]"], [("w1", 2), ("w2", 2), ("w3", 2)]),
        (["-n", "2,9", "-R", "span[hosts=1]", "-R", "model==b"], [("w2", 4)]),
        (["-N", "2", "--tasks-per-host", "3", "--exclude-hosts", "w1"], [("w2", 3), ("w3", 3)]),
        (["-n", "5", "--include-hosts", "w3", "--only-hosts", "w[2-3]"], [("w3", 4), ("w2", 1)]),
        (["-n", "6", "-R", "same[model]"], [("w2", 4), ("w3", 2)]),
        (["-R", "select[heat>40 && !ssd && mem>100MB]"], [("w3", 1)]),
        (["-R", "order[-heat]"], [("w2", 1)]),
        (["-R", "1*{hname==w3} + 5*{span[ptile=4] select[hname!=w3]}"], [("w3", 1), ("w1", 4), ("w2", 1)]),
        (["-R", "{ncpus>8} || {model==b} || {ssd}@10"], [("w2", 1)]),
        (["--gpus-per-host", "2", "--gpu-model", "a100"], [("w1", 1)]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value[0], str) else "",
)
def test_task_counts_and_clauses(lab, words, expected):
    assert layout(lab.start(*words)) == expected


def test_whole_hosts_all_memory_and_bound_cores(lab):
    (share,) = lab.start("--exclusive", "--mem-per-host", "all", "--only-hosts", "w3")["allocation"]
    assert (share["cpus"], share["mem_mb"]) == (4, 8192)
    lab.start("-R", "ssd affinity[core(1)]")
    assert lab.start("-R", "ssd affinity[core(2)]")["allocation"][0]["cores"] == [2, 3]


def test_what_is_refused_and_what_only_draws_a_warning(lab):
    assert "column 12" in lab.refusal("submit", "-R", "select[mem>]", *SLEEP)
    assert "did you mean 'ssd'" in lab.refusal("submit", "-R", "sdd", *SLEEP)
    assert "cu[]" in lab.refusal("submit", "-R", "cu[type=rack]", *SLEEP)
    assert "binpack" in lab.refusal("submit", "--host-policy", "binpak", *SLEEP)
    submitted = lab.run("submit", "-n", "6", "-R", "span[hosts=1]", *SLEEP)
    assert "span[hosts=1]" in submitted.stderr
    job_id = int(submitted.stdout)
    lab.reason(job_id, "never_fits")
    assert "span[hosts=1]" in lab.run("why", job_id).stdout
    lab.run("update", job_id, "-R", "span[ptile=3]")
    assert layout(lab.wait_for(job_id, "running")) == [("w1", 3), ("w2", 3)]


def test_submit_and_update_warn_of_what_will_not_work_as_asked(lab):
    lab.configure('[scheduler]\npicker = "fcfs"\n[limits.few]\ncpus = 3')
    submitted = lab.run("submit", "--hold", "--priority", "5", "-R", "1*{} + 3*{}", *SLEEP)
    assert "no effect" in submitted.stderr and "limit few" in submitted.stderr
    job_id = int(submitted.stdout)
    assert "no effect" in lab.run("update", job_id, "--priority", "6").stderr
    assert "-c 99" in lab.run("update", job_id, "-c", "99").stderr
    assert lab.run("update", job_id, "--name", "other").stderr == ""
    assert lab.json("update", job_id, "-R", "ssd", "-t", "1h")["tasks"] == 4


def test_counted_shared_and_gauge_resources(lab):
    lab.configure('[resources.matlab]\nscope = "shared"\ntotal = 2')
    first = lab.start("-n", "2", "-R", "rusage[matlab=1/task:scratch=6:mem=7GB]")
    assert hosts(first) == ["w2"]
    waiting = [
        lab.pend("resources", "-R", "rusage[matlab=1]"),
        lab.pend("resources", "-R", "rusage[scratch=6]"),
        lab.pend("resources", "--mem", "2G", "--only-hosts", "w2"),
    ]
    assert "0 of 2 free" in lab.run("why", waiting[0]).stdout
    assert "matlab" in lab.run("resources").stdout
    lab.end(first)
    for job_id in waiting:
        lab.wait_for(job_id, "running")
    lab.start("-R", "ssd rusage[heat=60]")
    lab.pend("resources", "-R", "ssd rusage[heat=60]")


def test_a_job_that_names_no_memory_has_its_cpus_part(lab):
    assert "4G assured" in lab.run("show", lab.start("--only-hosts", "w3", "-c", "2")["id"]).stdout
    lab.end(lab.start("--only-hosts", "w3", "--mem", "4G"))
    lab.start("--only-hosts", "w3", "--mem", "3G")
    waiting = lab.pend("resources", "--only-hosts", "w3", "--mem", "0")
    assert "needs its CPUs' part of the host's, 2G" in lab.run("why", waiting).stdout


def test_disk_io(lab):
    options = "{ read = 1589, write = 851.2, total = 963.2, blocks = { 4k = { read = 1.75, write = 5.09 } } }"
    lab.configure(f'[resources.diskio]\nkind = "diskio"\nhosts = ["w1"]\noptions = {options}')
    request = "rusage[diskio.read=40:diskio.write=60:diskio.block=4k]"
    for _ in range(2):
        assert lab.start("-R", request)["allocation"][0]["amounts"]["diskio.total"] == 375.4
    assert "diskio.total" in lab.run("why", lab.pend("resources", "-R", request)).stdout


def test_the_example_plugins(lab):
    lab.configure((ROOT / "examples/plugin/cluster.toml").read_text())
    request = ("-R", "ssd rusage[power.watts=600]")
    first = lab.start(*request)
    lab.pend("resources", *request, "-t", "2h")
    short = lab.pend("resources", *request, "-t", "1h")
    lab.end(first)
    lab.wait_for(short, "running")
    (path := lab.dir / "bad.toml").write_text('[scheduler]\npicker = "shortst"')
    assert "shortest" in lab.refusal("config", "apply", path)


def test_limits(lab):
    lab.configure("""
        [limits.user_cpus]
        per = ["user"]
        cpus = 5
        [limits.half]
        projects = ["p"]
        per = ["host"]
        cpus = "50%"
    """)
    first = lab.start("-n", "3,9", "-P", "p")
    assert layout(first) == [("w1", 2), ("w2", 2), ("w3", 1)]
    second = lab.pend("limit")
    assert "user_cpus" in lab.run("why", second).stdout
    assert "user_cpus" in lab.run("limits").stdout
    lab.end(first)
    lab.wait_for(second, "running")


def test_queues(lab):
    queues = """
        [groups.hosts]
        back = ["w2", "w3"]
        [queues.normal]
        default = true
        [queues.back]
        hosts = ["back"]
        request = "rusage[scratch=1]"
        default_mem = "1G"
        max_tasks = 2
        [queues.gpu]
        cpus_per_gpu = 2
        open = {}
    """
    lab.configure(queues.format("false"))
    (share,) = lab.start("-q", "back")["allocation"]
    assert (share["host"], share["mem_mb"], share["amounts"]) == ("w2", 1024, {"scratch": 1})
    assert "at most 2" in lab.refusal("submit", "-q", "back", "-R", "1*{} + 2*{}", *SLEEP)
    waiting = lab.pend("queue_closed", "-q", "gpu", "--gpus", "2")
    lab.configure(queues.format("true"))
    assert lab.wait_for(waiting, "running")["allocation"][0]["cpus"] == 4


def test_by_default_a_job_without_gpus_spares_the_host_that_has_them(lab):
    lab.apply_config("")
    assert hosts(lab.start("-c", "4")) == ["w2"]


def test_jobs_that_are_not_ready(lab):
    held = lab.pend("held", "--hold")
    lab.pend("dependency", "--after", held)
    lab.pend("begin_time", "--begin", "now+1h")
    array = lab.submit("--array", "1-3%1", *SLEEP)
    lab.reason(array + 3, "array_throttle")
    assert lab.wait_for(lab.submit("--begin", "now+1s", "--", "true"))["state"] == "done"


@pytest.mark.parametrize(("picker", "favoured"), [("priority", ("--priority", 5)), ("fairshare", ("-P", "idle"))])
def test_pickers(lab, picker, favoured):
    lab.configure(f'[scheduler]\npicker = "{picker}"\n[projects.idle]')
    first = lab.start("-n", "12")
    lab.pend("resources", "-n", "12")
    later = lab.pend("resources", "-n", "12", *favoured)
    assert lab.json("why", later)["position"] == 1
    lab.end(first)
    lab.wait_for(later, "running")


def test_backfill(lab):
    lab.configure('[scheduler]\nbackfill = "none"')
    lab.start("-n", "11", "-t", "1h")
    wide = lab.pend("resources", "-n", "12")
    slow, medium, quick = (lab.pend("behind_reservation", "-t", limit) for limit in ("2h", "30m", "10m"))
    lab.configure('[scheduler]\nbackfill = "sjbf"')
    running = lab.wait_for(quick, "running")
    lab.configure('[scheduler]\nbackfill = "easy"')
    lab.end(running)
    lab.end(lab.wait_for(medium, "running"))
    assert lab.reason(slow, "behind_reservation")["reason"]["details"]["job"] == wide
    assert lab.json("why", wide)["estimated_start"]


def test_the_default_policy_backfills_by_estimates_and_ends_no_job_by_them(lab):
    lab.configure("# The defaults.")
    lab.start("-n", "11", "-t", "1h")
    wide = lab.pend("resources", "-n", "12", "-t", "1m")
    slow = lab.pend("behind_reservation", "-t", "2h", "--estimate", "90m")
    told = lab.run("why", slow).stdout
    assert "its estimate" in told and "estimated start" in told
    lab.run("cancel", slow)
    assert lab.wait_for(lab.submit("-t", "2h", "--estimate", "0.1s", "--", "sleep", "1"))["state"] == "done"
    assert lab.json("why", wide)["position"] == 1


def test_fragmented_room_and_host_policies(lab):
    assert [hosts(lab.start("-c", "2", "--host-policy", "spread")) for _ in range(3)] == [["w1"], ["w2"], ["w3"]]
    lab.pend("fragmented", "-c", "3")


@pytest.mark.parametrize("mode", ["requeue", "suspend"])
def test_preemption(lab, mode, tmp_path):
    lab.configure(f"""
        [queues.normal]
        default = true
        [queues.urgent]
        priority = 1
        preempts = ["normal"]
        preempt_mode = "{mode}"
        preempt_signal = "USR1"
        preempt_grace = 2
    """)
    script = f"trap ': > {tmp_path}/warned' USR1; : > {tmp_path}/ready; while :; do sleep 600 & wait; done"
    victim = lab.start("-n", "12", command=("--", "sh", "-c", script))["id"]
    wait_until((tmp_path / "ready").exists)
    urgent = lab.start("-q", "urgent")
    assert lab.job(victim)["state"] == ("pending" if mode == "requeue" else "suspended")
    assert lab.json("why", victim)["reason"]
    lab.end(urgent)
    wait_until((tmp_path / "warned").exists)
    assert lab.wait_for(victim, "running")["attempt"] == (2 if mode == "requeue" else 1)


def test_whole_gpus(lab):
    assert (
        lab.run("run", "--gpus", "2", "--gpu-policy", "topology-aware", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout
        == "1,3\n"
    )
    assert gpus(lab.start("--gpus", "1")) == [0]
    assert gpus(lab.start("--gpus", "2", "--gpu-policy", "numa")) == [2, 3]
    lab.pend("resources", "--gpus", "2")


def test_shares_of_gpus_and_exclusion_groups(lab):
    def share(policy, *words):
        return lab.start("--gpu-percent", "30", "--gpu-mem", "1000", "--gpu-policy", policy, *words)

    group = ("--exclusion-group", "g", "--exclusion-scope", "gpu")
    assert gpus(share("spread", *group)) == [0]
    other = share("fragmentation,binpack", "--host-policy", "fragmentation")
    assert (gpus(other), gpus(share("binpack", *group)), gpus(share("mutex"))) == ([0], [1], [2])
    lab.end(other)
    lab.pend("resources", "--only-hosts", "w1", "--exclusion-group", "g")


def test_reservations(lab):
    user = lab.json("whoami")["user"]
    lab.run("reservation", "create", "fix", "--start", "now+1h", "--duration", "1h", "--hosts", "w1,w2")
    lab.run("reservation", "create", "mine", "--duration", "1h", "--hosts", "w3", "--users", user)
    waiting = lab.pend("reserved_hosts", "-R", "ssd")
    assert "fix" in lab.run("why", waiting).stdout
    assert hosts(lab.start("-t", "30m")) == ["w1"]
    assert hosts(lab.start("--reservation", "mine")) == ["w3"]
    for name in ("fix", "mine"):
        lab.run("reservation", "delete", name)
    lab.wait_for(waiting, "running")


def test_a_drained_host_is_named_as_the_reason(lab):
    lab.run("workers", "drain", "w1", "--reason", "fan")
    waiting = lab.pend("resources", "-R", "ssd")
    assert "drained" in lab.run("why", waiting).stdout
    lab.run("workers", "resume", "w1")
    lab.wait_for(waiting, "running")
