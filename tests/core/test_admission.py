import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hasched.core.admission import Admission, check_config
from hasched.model.cluster import Facts, Worker
from hasched.model.errors import Invalid
from hasched.model.jobs import JobSpec, Needs
from tests.core.chaos import REQUESTS, WHOLE_REQUESTS
from tests.core.rig import Rig, config_of, gpus
from tests.support.marks import warnings_fail

CONFIG = """
[queues.normal]
default = true
[queues.small]
max_tasks = 4
[resources.ib]
kind = "static"
[resources.diskio]
kind = "diskio"
options = { total = 100 }
"""


def check(**fields):
    workers = {"w1": Worker("w1", Facts(4, 4096, tags=("ssd",), attributes={"model": "x"}, refuses_root=True))}
    user = fields.pop("user", "ann")
    return Admission(config_of(CONFIG), workers, ["heat"]).check(JobSpec(command=("true",), **fields), user)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"requests": ("select[",)}, "column 8"),
        ({"requests": ("sdd",)}, "did you mean 'ssd'"),
        ({"requests": ("rusage[matlab=1]",)}, "unknown resource or tag 'matlab'"),
        ({"requests": ("order[speed]",)}, "unknown resource"),
        ({"requests": ("rusage[ssd=1]",)}, "cannot be reserved"),
        ({"requests": ("model>2",)}, "is a string"),
        ({"requests": ("rusage[diskio.reed=1]",)}, "diskio.read"),
        ({"requests": ("{ssd} || {ib}", "1*{} + 1*{}")}, "only one"),
        ({"requests": ("1*{} + 2*{}",), "tasks": 5}, "add up to 3"),
        ({"requests": ("1*{} + 8*{}",), "queue": "small"}, "at most 4 tasks"),
        ({"host_policy": "binpak"}, "did you mean 'binpack'"),
        ({"gpu_policy": "numa,fast"}, "unknown policy key 'fast'"),
        ({"tasks": 4, "max_tasks": 2}, "above the most"),
        ({"tasks": 2, "hosts": 3}, "cannot cover 3 hosts"),
    ],
)
def test_what_is_refused(fields, words):
    with pytest.raises(Invalid, match=words):
        check(**fields)


@pytest.mark.parametrize("text", ["ssd", "ut<0.1", "heat<80", "rusage[tmp=10G]", "rusage[diskio.read=1]"])
def test_what_might_fit_draws_no_warning(text):
    assert check(requests=(text,)) is None


def test_what_no_known_host_fits_draws_a_warning_that_names_the_clause():
    assert "select[ib]" in check(requests=("ib",))
    assert "users" in check(user="root")


def test_task_counts_follow_from_the_request():
    admission = Admission(config_of(""), {})
    assert admission.tasks(Needs(hosts=2, tasks_per_host=3)) == (6, 6)
    assert admission.tasks(Needs(tasks=4, max_tasks=9, requests=("1*{} + {}",))) == (4, 9)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[scheduler]\npicker = "fifo"', "scheduler.picker: unknown picker 'fifo'"),
        ('[scheduler]\ngpu_policy = "numa,sprad"', "scheduler.gpu_policy: .*'spread'"),
        ('[queues.a]\nrequest = "span[hosts"', "queues.a.request: .*column"),
        ('[resources.a]\nkind = "guage"', "resources.a: .*'gauge'"),
        ('[resources.a]\nkind = "diskio"', "no budget"),
        ('[resources.a]\nkind = "diskio"\noptions = { total = 1, blocks = { 4 = { read = 1, write = 1 } } }', "unit"),
    ],
)
def test_a_bad_config_is_refused_by_key(text, words):
    with pytest.raises(Invalid, match=words):
        check_config(config_of(text))


COUNTS = st.sampled_from([1, 2, 3, 1_000_000])
AMOUNTS = st.sampled_from([0, 1, 2, 2**40])
HOSTS = st.lists(st.sampled_from(["w1", "w2", "w*", "~w1", "~", "", "[", "nowhere"]), max_size=3).map(tuple)
NEEDS = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("tasks", "max_tasks", "cpus", "hosts", "tasks_per_host"), COUNTS),
        **dict.fromkeys(("mem_mb", "gpus", "mem_per_host_mb", "gpus_per_host", "gpu_mem_mb"), AMOUNTS),
        **dict.fromkeys(("only_hosts", "include_hosts", "exclude_hosts", "gpu_models"), HOSTS),
        "gpu_percent": st.sampled_from([1, 100]),
        "exclusive": st.booleans(),
        "host_policy": st.sampled_from([",", "mutex", "numa,topology-aware", "fragmentation", "random"]),
        "requests": st.lists(st.sampled_from([*REQUESTS, *WHOLE_REQUESTS]), max_size=2).map(tuple),
    },
)


@settings(max_examples=120)
@given(st.lists(NEEDS, max_size=3), st.sets(st.sampled_from(Needs.__struct_fields__), max_size=4), st.integers(0, 3))
@warnings_fail
def test_any_needs_get_a_verdict_and_admission_agrees_with_the_scheduler(jobs, kept, hosts):
    text = '[resources.lic]\nscope = "shared"\ntotal = 3\n[resources.scratch]\ntotal = 9\n[limits.a]\ncpus = 99'
    for needs in (*jobs, *({name: each[name] for name in kept & each.keys()} for each in jobs)):
        rig = Rig(text, hosts=hosts, gpus=gpus(2), tags=("fast",), attributes={"model": "a"})
        job = rig.submit(**needs)
        rig.round()
        reason = rig.why(job)
        try:
            warning = Admission(rig.core.config, rig.workers).check(JobSpec(command=("true",), **needs), "ann")
        except Invalid:
            assert reason.code == "never_fits"
        else:
            assert bool(warning) == bool(reason and reason.code == "never_fits")


def test_a_long_list_of_hosts_is_taken_but_not_of_patterns():
    assert check(exclude_hosts=tuple(f"n{number}" for number in range(10_000))) is None
    with pytest.raises(Invalid, match="at most 32 host patterns"):
        check(exclude_hosts=tuple(f"n{number}*" for number in range(33)))


@pytest.mark.parametrize(
    ("config", "fields", "words"),
    [
        ("", {"priority": 5}, None),
        ('scheduler.picker = "fcfs"', {"priority": 5}, "no effect"),
        ('scheduler.picker = "priority"', {"priority": 5}, None),
        ('limits.few = {per = ["user"], cpus = 3}', {"tasks": 4}, "limit few for user ann allows 3 CPUs"),
        ('limits.few = {per = ["user"], cpus = 3}', {"tasks": 3, "max_tasks": 8}, None),
        ('limits.few = {users = ["bob"], cpus = 3}', {"tasks": 4}, None),
        ('limits.half = {per = ["host"], cpus = "50%"}', {"cpus": 3}, "limit half allows 2 CPUs on a host"),
        ('limits.half = {per = ["host"], cpus = "50%"}', {"tasks": 4}, None),
        ("limits.few = {cpus = 3}", {"cpus": 5}, None),
    ],
)
def test_what_a_job_is_told_that_the_config_will_do_to_it(config, fields, words):
    admission = Admission(config_of(config), [Worker(name, Facts(4, 4096)) for name in ("w1", "w2")])
    told = admission.cautions(JobSpec(command=("true",), **fields), "ann")
    assert [words in each for each in told] == [True] * bool(words)
