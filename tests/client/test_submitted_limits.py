"""How the submitter's limits travel in a job's environment."""

import pytest

from hasched.client.submission import complete, surroundings
from hasched.model import rlimits


@pytest.mark.parametrize("names", [(), ("STACK",)])
@pytest.mark.parametrize("inherit", [True, False])
def test_choosing_the_limits_changes_nothing_else_of_the_environment(names, inherit):
    fields, around = {"command": ["true"], "inherit_env": inherit}, surroundings()
    usual, chosen = complete(fields, around)["env"], complete(fields | {"propagate": names}, around)["env"]
    assert chosen == usual | {rlimits.VARIABLE: rlimits.of_this_process(names)}
    assert (rlimits.LOGIN in chosen) != inherit


def test_a_job_that_got_the_login_environment_passes_on_the_one_that_it_has(monkeypatch):
    monkeypatch.setenv(rlimits.LOGIN, "1")
    assert rlimits.LOGIN not in complete({"command": ["true"]}, surroundings())["env"]
