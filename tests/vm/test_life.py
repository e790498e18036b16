"""hasched's units under a real systemd: restarts, an upgrade from one delegated unit, and shutdowns of the host."""

import pytest

from tests.support.cluster import wait_until
from tests.vm.guest import JOBS_CGROUP, PATIENCE, WORKER_DIR

pytestmark = [pytest.mark.vm, pytest.mark.timeout(2400)]

WAIT = "cat /proc/self/cgroup > where; until test -e go; do sleep 0.5; done; rm go where; exit 7"
ONE_UNIT = f"""\
[Service]
RuntimeDirectory=hasched
RuntimeDirectoryPreserve=yes
ExecStart=/opt/hasched/bin/hasched worker --dir {WORKER_DIR}
KillMode=process
Delegate=yes

[Install]
WantedBy=multi-user.target
"""


def start_waiting_job(guest):
    """Its id and its cgroup."""
    job = guest.submit(WAIT, mem_mb=100)
    guest.wait_until("test -s where", "alice")
    return job, "/sys/fs/cgroup" + guest.out("cut -d: -f3 where", "alice")


def end_waiting_job(guest, job):
    guest.run("touch go", "alice")
    ended = guest.wait_for(job)
    assert (ended["exit_code"], len(ended["attempts"])) == (7, 1)


def test_the_worker_restarts_while_jobs_go_on(guest):
    job, cgroup = start_waiting_job(guest)
    assert cgroup.startswith(f"{JOBS_CGROUP}/")
    guest.run("systemctl restart hasched-worker")
    guest.wait_for_worker()
    assert guest.out("systemctl show --value -p NRestarts hasched-worker") == "0"
    assert guest.run("systemctl restart hasched-jobs", check=False).returncode
    assert guest.wait_for(guest.submit("test $(id -un) = bob", "bob", mem_mb=100))["state"] == "done"
    end_waiting_job(guest, job)


def test_one_delegated_unit_gets_cgroups_in_spite_of_sensors_and_is_upgraded_under_a_job(guest):
    guest.write("/etc/systemd/system/hasched-worker.service", ONE_UNIT)
    guest.write(f"{WORKER_DIR}/sensor", "#!/bin/sh\nsleep 600\n", "755")
    guest.write("/etc/systemd/system/hasched-jobs.service", "[Service]\nExecStart=/bin/true\n")
    guest.run("systemctl daemon-reload\nsystemctl stop hasched-jobs")
    guest.configure_worker(f'sensors = ["{WORKER_DIR}/sensor"]\nscript_timeout = "10m"\n')
    job, cgroup = start_waiting_job(guest)
    assert "/hasched-worker.service/" in cgroup and guest.worker()["isolation"] == "cgroup v2"

    guest.run(f"cp worker.toml.default {WORKER_DIR}/worker.toml\nhasched service install worker")
    guest.run("systemctl daemon-reload\nsystemctl restart hasched-worker")
    guest.wait_for_worker("draining")
    assert "moves to another cgroup" in guest.worker()["drain"]
    end_waiting_job(guest, job)
    job, cgroup = start_waiting_job(guest)
    assert cgroup.startswith(f"{JOBS_CGROUP}/")
    end_waiting_job(guest, job)


@pytest.mark.parametrize("agent", ["running", "stopped"])
def test_jobs_that_a_reboot_ends_follow_their_on_lost(guest, agent):
    script = 'test $HASCHED_ATTEMPT = 2 && exit 7; trap "exit 0" TERM; touch up-$HASCHED_JOB_ID; sleep 3000 & wait'
    again, lost = (guest.submit(script, mem_mb=100, on_lost=policy) for policy in ("requeue", "fail"))
    guest.wait_until(f"ls up-{again} up-{lost}", "alice")
    guest.run("rm up-*", "alice")
    if agent == "stopped":
        guest.run("systemctl stop hasched-worker")
    guest.reboot()
    guest.wait_for_worker()
    ended = guest.wait_for(lost)
    assert (ended["state"], ended["exit_code"], ended["reason"]) == ("lost", None, "the worker was shut down")
    ended = guest.wait_for(again)
    assert (ended["exit_code"], len(ended["attempts"])) == (7, 2)


def test_jobs_of_a_user_who_cannot_be_looked_up_wait_and_others_run(guest):
    guest.run("useradd --create-home carol\ncp /etc/passwd passwd\nsed -i /^carol:/d /etc/passwd")
    try:
        job = guest.submit("true", "carol", array="1-20", mem_mb=100)
        wait_until(lambda: guest.worker()["notes"], "the worker to refuse carol", PATIENCE)
        assert "there is no user carol" in guest.cluster.run("workers").stdout
        assert guest.wait_for(guest.submit("true", "bob", mem_mb=100))["state"] == "done"
    finally:
        guest.run("cat passwd > /etc/passwd")
    assert guest.wait_for(job)["state"] == "done"
    guest.run("userdel --remove carol")


def test_a_logout_leaves_a_jobs_shared_memory_once_the_service_is_installed(guest):
    def outlasts_a_logout():
        """To logind, the end of lingering is a user's last logout."""
        job = guest.submit("echo > /dev/shm/of-job; sleep 900", mem_mb=100)
        guest.wait_until("test -e /dev/shm/of-job")
        guest.run("loginctl enable-linger alice")
        guest.wait_until("systemctl is-active user@$(id -u alice)")
        guest.run("loginctl disable-linger alice")
        guest.wait_until("! loginctl show-user alice")
        is_left = guest.run("rm /dev/shm/of-job", check=False).returncode == 0
        guest.cluster.run("cancel", job)
        return is_left

    guest.run("rm /etc/systemd/logind.conf.d/hasched.conf\nsystemctl restart systemd-logind hasched-worker")
    try:
        wait_until(lambda: "RemoveIPC=yes" in str(guest.worker()["unenforced"]), "the worker to say so", PATIENCE, 0.5)
        assert not outlasts_a_logout()
    finally:
        guest.run("hasched service install worker\nsystemctl daemon-reload\nsystemctl restart hasched-worker")
        guest.wait_for_worker()
    assert outlasts_a_logout() and guest.worker()["unenforced"] == []


def test_a_controller_runs_in_its_unit(guest):
    guest.run(
        """
        id hasched || useradd --system hasched
        rm -rf own /var/lib/hasched/controller
        hasched init --dir own c1=localhost
        mv own/c1 /var/lib/hasched/controller
        chown -R hasched: /var/lib/hasched/controller
        hasched service install controller
        systemd-analyze verify /etc/systemd/system/hasched-*.service 2>&1 | (! grep hasched)
        systemctl daemon-reload
        systemctl start hasched-controller
        """
    )
    try:
        run = guest.out("systemctl show --value -p InvocationID hasched-controller")
        guest.wait_until(f"journalctl -q _SYSTEMD_INVOCATION_ID={run} | grep 'c1 leads'")
    finally:
        guest.run("systemctl stop hasched-controller")
    assert guest.out("systemctl show --value -p Result hasched-controller") == "success"
