"""Containers under real cgroups: they stay within their job."""

import pytest

from hasched_soak.real.image import MARK
from tests.support import containers
from tests.vm.guest import JOBS_CGROUP
from tests.vm.test_isolation import lines

pytestmark = [pytest.mark.vm, pytest.mark.timeout(2400)]


@pytest.fixture(params=["podman", "apptainer"])
def image(request, guest, tmp_path):
    if request.param == "podman":
        guest.run("cat > /opt/image.tar", input=containers.make_archive(tmp_path / "image.tar").read_bytes())
        yield "/opt/image.tar"
        return
    if not containers.APPTAINER_HOME.exists():
        pytest.skip(f"needs Apptainer in {containers.APPTAINER_HOME}")
    guest.run("cat > /opt/image.sif", input=containers.make_sif(tmp_path / "image.sif").read_bytes())
    guest.configure_worker(f'containers = ["{containers.APPTAINER_HOME}/bin/apptainer"]')
    yield "/opt/image.sif"
    guest.configure_worker()


def test_a_container_is_in_its_jobs_cgroup_under_its_limits_and_ends_with_it(guest, image):
    script = f"""
        cat {MARK}; nproc; touch made; (setsid sleep 900 &)
        until test -e go; do sleep 0.5; done
        exec dd if=/dev/zero of=/dev/null bs=400M count=1
    """
    job = guest.submit("", command=["sh", "-c", script], container=image, mem_mb=250)
    assert lines(guest, job, 2) == ["tiny", "1"]
    cgroups = guest.out("for pid in $(pgrep -U alice); do cat /proc/$pid/cgroup || true; done").splitlines()
    own = guest.out(f"find {JOBS_CGROUP} -name '*.{job}.1'").removeprefix("/sys/fs/cgroup")
    assert own and len(cgroups) >= 3 and [each for each in cgroups if not each.startswith(f"0::{own}")] == []
    guest.run("touch go", "alice")
    assert guest.wait_for(job)["outcome_code"] == "out_of_memory"
    assert guest.out("stat -c %U made; rm made go", "alice") == "alice"
    guest.run('test -z "$(pgrep -U alice)$(ls -d /tmp/hasched-[0-9]* 2>/dev/null)"')
