import pytest

from hasched.model.config import Scheduler
from hasched.model.errors import Invalid
from hasched.model.jobs import JobSpec, Share
from hasched.model.memlimits import limit_on_host, settled, settled_changes

RESERVING = ("rusage[mem=100]",)


def job(**fields):
    return JobSpec(command=("-",), flavor="lsf", **fields)


@pytest.mark.parametrize(
    ("text", "site", "stored"),
    [
        ("8000", {}, {"mem_limit": "8000M/host", "mem_per_host_mb": 8000}),
        ("8", {"size_unit": "GB"}, {"mem_limit": "8G/host", "mem_per_host_mb": 8192}),
        ("8000", {"size_unit": "KB"}, {"mem_limit": "8M/host", "mem_per_host_mb": 8}),
        ("8MB", {"size_unit": "GB", "mem_per": "task"}, {"mem_limit": "8M/task", "mem_mb": 8}),
        ("8MB/host", {"mem_per": "task"}, {"mem_limit": "8M/host", "mem_per_host_mb": 8}),
    ],
)
def test_a_limit_alone_is_in_the_sites_terms_and_is_reserved(text, site, stored):
    assert settled(job(mem_limit=text), Scheduler(**site), 10_000) == (job(**stored), "")


def test_a_limit_reserves_nothing_beside_a_reservation_or_above_every_host():
    assert settled(job(mem_limit="1GB", requests=RESERVING), Scheduler(), 10_000)[0].mem_per_host_mb is None
    spec, doubt = settled(job(mem_limit="200000"), Scheduler(), 10_000)
    assert spec.mem_per_host_mb is None and "a number alone is in MB" in doubt


@pytest.mark.parametrize("text", ["0", "much", "4G/job", "4G/", "99999999999P", "-1"])
def test_what_is_no_limit_is_refused(text):
    with pytest.raises(Invalid):
        settled(job(mem_limit=text), Scheduler(), 0)


@pytest.mark.parametrize(
    ("spec", "tasks", "most"),
    [
        (job(requests=RESERVING), 1, 0),
        (JobSpec(command=("-",), requests=RESERVING), 1, None),
        (job(mem_mb=100), 1, None),
        (job(mem_limit="1G/host"), 4, 1024),
        (job(mem_limit="1G/task"), 4, 4096),
        (job(mem_limit="25M/host"), 1, 25),
        (job(mem_limit="25M/host"), 4, 100),
        (job(mem_limit="25M/host"), 8, 100),
    ],
)
def test_the_limit_on_a_host_where_100_are_reserved(spec, tasks, most):
    assert limit_on_host(spec, Share("w1", tasks, tasks, 100)) == most


def test_an_update_keeps_the_limit_and_what_it_reserved_in_step():
    def after(**changes):
        return settled_changes(job(mem_limit="1G/host", mem_per_host_mb=1024), changes, Scheduler(), 10_000)

    assert after(name="x") == {"name": "x"}
    assert after(mem_limit="50") == {"mem_limit": "50M/host", "mem_mb": None, "mem_per_host_mb": 50}
    assert after(mem_limit="") == {"mem_limit": "", "mem_mb": None, "mem_per_host_mb": None}
    assert after(requests=RESERVING)["mem_per_host_mb"] is None
    assert after(requests=["ssd"])["mem_per_host_mb"] == 1024
    assert after(mem_mb=5) == {"mem_mb": 5, "mem_limit": ""}
