"""A worker under a real systemd: restarts of its unit, and shutdowns of its host."""

import pytest

from tests.vm.guest import JOBS_CGROUP

pytestmark = [pytest.mark.vm, pytest.mark.timeout(2400)]


def test_the_worker_restarts_while_jobs_go_on(guest):
    job = guest.submit("cat /proc/self/cgroup > where; until test -e go; do sleep 0.5; done; exit 7", mem_mb=100)
    guest.wait_until("test -s where", "alice")
    assert JOBS_CGROUP.removeprefix("/sys/fs/cgroup") + "/" in guest.out("cat where", "alice")

    guest.run("systemctl restart hasched-worker")
    guest.wait_for_worker()
    assert guest.out("systemctl show --value -p NRestarts hasched-worker") == "0"
    assert guest.run("systemctl restart hasched-jobs", check=False).returncode
    assert guest.wait_for(guest.submit("test $(id -un) = bob", "bob", mem_mb=100))["state"] == "done"

    guest.run("touch go", "alice")
    ended = guest.wait_for(job)
    assert (ended["exit_code"], len(ended["attempts"])) == (7, 1)
    guest.run("rm go where", "alice")
