"""A pool's commands that hang, fail, print a lot or leave something behind."""

import asyncio

import pytest

from hasched.controller.hostpools.commands import KEPT_BYTES, SiteCommand
from tests.support.cluster import is_alive, wait_until


def shell(script, seconds=30.0, **variables):
    return SiteCommand(("sh", "-c", script), {name: str(value) for name, value in variables.items()}, seconds)


def pid_in(file):
    return int(wait_until(lambda: file.exists() and file.read_text().strip()))


async def test_a_failure_keeps_the_end_of_the_output_as_plain_text():
    trouble = await shell(r"seq 300000; printf 'no \033[2J quota\n' >&2; exit 3").ended()
    assert trouble.how == "exited with 3" and trouble.output.endswith("quota")
    assert len(trouble.output) < 2 * KEPT_BYTES and trouble.output.isprintable()


async def test_a_missing_command_is_not_named():
    assert (await SiteCommand(("/no/such/secret",), {}, 30.0).ended()).how == "was not found"


async def test_it_gets_its_variables_and_none_of_the_controllers_secrets(monkeypatch):
    monkeypatch.setenv("HASCHED_TOKEN", "secret")
    assert await shell('[ "$HASCHED_HOST" = h ] && [ -z "$HASCHED_TOKEN" ]', HASCHED_HOST="h").ended() is None


async def test_a_hang_is_killed_with_its_children(tmp_path):
    command = shell('sleep 600 & echo $! > "$FILE"; wait', 1.0, FILE=tmp_path / "pid")
    assert (await command.ended()).how == "ran out of time"
    wait_until(lambda: not is_alive(pid_in(tmp_path / "pid")))


async def test_a_command_whose_time_has_passed_is_not_run(tmp_path):
    assert await shell('touch "$FILE"', -1.0, FILE=tmp_path / "ran").ended()
    assert not (tmp_path / "ran").exists()


async def test_what_it_leaves_in_the_background_lives_on_and_can_print(tmp_path):
    script = '(until [ -e "$DIR/go" ]; do sleep 0.02; done; echo late && touch "$DIR/printed") &'
    assert await shell(script, DIR=tmp_path).ended() is None
    (tmp_path / "go").touch()
    wait_until((tmp_path / "printed").exists)


async def test_a_command_that_is_the_worker_itself_can_be_spared_and_killed_later(tmp_path):
    command = shell('echo $$ > "$FILE"; exec sleep 600', 1.5, FILE=tmp_path / "pid")
    pid = pid_in(tmp_path / "pid")
    command.spare()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(command.ended(), 1.7)
    assert is_alive(pid)
    command.kill()
    await command.ended()
    wait_until(lambda: not is_alive(pid))
