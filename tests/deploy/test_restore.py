"""`hasched restore` and `hasched recover`, on files and folders, with no cluster running."""

import json
import shutil
import socket
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import msgspec
import pytest

from hasched.cli.backup import backup, restore
from hasched.cli.main import main
from hasched.controller.settings import Addresses
from hasched.deploy import successors
from hasched.deploy.bootstrap import Deployment, first_state, parse_members
from hasched.deploy.recover import recover
from hasched.model import commands as c
from hasched.model.errors import Invalid
from hasched.model.watermarks import Watermark
from hasched.node import watermark_file
from hasched.node.ca import Authority
from hasched.node.pki import server_context, token_hash
from hasched.persistence.disk import FolderDisk
from hasched.state import digest, ids, validate_state
from hasched.state.awaiting import AWAITING
from hasched_raft.protocols import LogState
from hasched_storage import database
from tests.state.harness import entry, spec, submission

MEMBERS = [f"n{number}=127.0.0.1:{9000 + 10 * number}" for number in range(5)]


@pytest.fixture(autouse=True)
def no_earlier_restores(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def survivor(tmp_path):
    """A controller's folder with two jobs that are only in its log, the second not known to be committed."""
    state, token = first_state("root")
    Deployment(Authority.create(), "old", parse_members(MEMBERS[:1])).write(tmp_path / "old", state, token)
    data = entry(time.time(), 1.0, c.Call(submission(spec()), "ann"))
    with closing(FolderDisk(tmp_path / "old" / "n0", "old")) as disk:
        disk.open()[0].write(
            LogState(2, base=(1, 1), last_index=4, commit=3), [(b"", 2, 2), (data, 3, 2), (data, 4, 2)]
        )
    return disk.folder


def state_of(folder):
    with closing(FolderDisk(folder, tomllib.loads((folder / "controller.toml").read_text())["cluster_id"])) as disk:
        store, state, position = disk.open()
        assert (store.load()[0].rejoining, position) == (False, (1, 1))
        assert disk.cluster_id != "old"
    validate_state(state)
    return state


def test_ids_pass_the_watermark_of_the_controller_that_took_the_backup(survivor, tmp_path):
    (survivor / "backups").mkdir()
    shutil.copy(survivor / "snapshot.db", file := survivor / "backups" / "old.db")
    (survivor / watermark_file.FILE).write_bytes(msgspec.json.encode(Watermark(1, 0, 2, 9, 9, 1, 10**8)))
    restore([str(file), "--dir", str(new := tmp_path / "new"), MEMBERS[0]])
    assert state_of(new / "n0").next_id > 10**8


def test_each_restore_starts_above_all_that_those_before_it_can_have_issued(survivor, tmp_path):
    def restored(source, name):
        restore([str(source), "--dir", str(tmp_path / name), MEMBERS[0]])
        return state_of(tmp_path / name / "n0").next_id

    file = shutil.copy(survivor / "snapshot.db", tmp_path / "backup.db")
    starts = [restored(file, "first"), restored(file, "again"), restored(tmp_path / "again" / "n0", "onward")]
    starts += [restored(file, "third")]
    assert all(ids.BURST < later - earlier < 2 * ids.BURST for earlier, later in pairwise(starts))


def test_a_trial_restore_costs_a_later_backup_no_ids():
    successors.note(successors.Successor("old", "trial", 1000.0, 10**8))
    assert successors.above_all("old", 900.0, 2000.0) > 10**8 + ids.BURST
    assert successors.above_all("old", 4600.0, 5000.0) == successors.above_all("other", 900.0, 2000.0) == 0


def test_a_surviving_controller_bootstraps_a_cluster_of_another_size(survivor, tmp_path, capsys):
    before = {file: file.read_bytes() for file in survivor.iterdir()}
    restore([str(survivor), "--dir", str(new := tmp_path / "new"), "--json", *MEMBERS])
    report = json.loads(capsys.readouterr().out)
    states = [state_of(new / f"n{number}") for number in range(5)]
    assert len(set(map(digest, states))) == 1
    assert ([job.state for job in states[0].jobs.values()], report["held"], report["index"]) == (["held"] * 2, 2, 4)
    token = tomllib.loads((new / "client.toml").read_text())["token"]
    assert states[0].token_by_hash[token_hash(token)].role == "admin"
    assert (new / "ca.pem").read_bytes() == (survivor / "ca.pem").read_bytes()
    assert {file: file.read_bytes() for file in survivor.iterdir()} == before
    with pytest.raises(Invalid, match="holds a cluster already"):
        restore([str(survivor), "--dir", str(new), *MEMBERS])


def test_a_file_alone_gets_a_new_authority(survivor, tmp_path):
    restore([str(survivor / "snapshot.db"), "--dir", str(new := tmp_path / "new"), MEMBERS[0]])
    assert state_of(new / "n0").jobs == {}
    assert (new / "ca.pem").read_bytes() != (survivor / "ca.pem").read_bytes()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda good: b"", "not a snapshot"),
        (lambda good: b"endpoints = []\n" * 99, "is damaged"),
        (lambda good: good[: len(good) // 2], "is damaged"),
        (lambda good: good.replace(b"root", b"toor"), "checksum"),
        (lambda good: good[:60] + (99).to_bytes(4) + good[64:], "has format 99"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing(survivor, tmp_path, spoil, words):
    (file := tmp_path / "backup.db").write_bytes(spoil((survivor / "snapshot.db").read_bytes()))
    with pytest.raises(Invalid, match=words) as caught:
        restore([str(file), "--dir", str(tmp_path / "new")])
    assert str(file) in str(caught.value)
    assert not (tmp_path / "new").exists()


def test_a_backup_replaces_nothing_but_a_backup(survivor, tmp_path):
    for target in (survivor / "key.pem", survivor / "raft.db", survivor, tmp_path / "no" / "folder.db"):
        with pytest.raises(Invalid, match=r"not a backup|name a plain file|not a folder"):
            backup([str(target)])


def test_a_controllers_own_backup_keeps_the_authority_beside_it(survivor, tmp_path):
    (survivor / "backups").mkdir()
    source = shutil.copy(survivor / "snapshot.db", survivor / "backups" / "n0-20300101T000000Z.db")
    restore([str(source), "--dir", str(new := tmp_path / "new"), "--next-id", "500", MEMBERS[0]])
    assert ((new / "ca.pem").read_bytes(), state_of(new / "n0").next_id) == ((survivor / "ca.pem").read_bytes(), 500)


def recovered_state(folder):
    settings = tomllib.loads((folder / "controller.toml").read_text())
    with closing(FolderDisk(folder, settings["cluster_id"])) as disk:
        store, state, position = disk.open()
        assert not store.load()[0].rejoining and position.term > 100_000 and disk.cluster_id != "old"
    validate_state(state)
    return state


def test_a_survivor_is_recovered_in_place_with_its_whole_log_and_its_old_files_kept(survivor):
    before = (survivor / "raft.db").read_bytes()
    done = recover(survivor, force=False)
    state = recovered_state(survivor)
    assert ([job.reason for job in state.jobs.values()], done.held, state.epoch) == ([AWAITING] * 2, 2, 1)
    assert [file.read_bytes() for file in survivor.glob("before-recovery/*/raft.db")] == [before]
    assert recover(survivor, force=False).next_id > done.next_id


def test_the_command_says_line_by_line_what_it_did_and_leaves_a_new_admin_token(survivor, capsys):
    assert main(["recover", "--dir", str(survivor)]) == 0
    assert f"\n{survivor}/admin.token holds a new admin token" in capsys.readouterr().out
    file = survivor / "admin.token"
    assert recovered_state(survivor).token_by_hash[token_hash(file.read_text().strip())].role == "admin"
    assert file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("steps", [0, 1])
def test_a_recovery_that_is_cut_short_is_finished_by_the_next(survivor, monkeypatch, steps):
    real, left = database.set_aside, iter(range(steps, -1, -1))

    def set_aside(*arguments):
        real(*arguments)
        if not next(left):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(database, "set_aside", set_aside)
        recover(survivor, force=False)
    recover(survivor, force=False)
    assert len(recovered_state(survivor).jobs) == 2


def test_a_folder_that_cannot_be_recovered_is_left_as_it_is(survivor, tmp_path):
    with pytest.raises(Invalid, match=r"has no controller\.toml"):
        recover(tmp_path, force=False)
    (survivor / "raft.db").write_bytes(b"nonsense" * 999)
    before = {file: file.read_bytes() for file in survivor.iterdir()}
    with pytest.raises(Invalid, match=f"cannot recover: {survivor}/raft.db is damaged"):
        recover(survivor, force=False)
    assert {file: file.read_bytes() for file in survivor.iterdir() if file.name != "pid"} == before


def test_a_leader_whose_api_cannot_be_asked_still_stops_a_recovery(tmp_path):
    class Leader(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\nContent-Length: 17\r\n\r\n{"role":"leader"}')

    with HTTPServer(("127.0.0.1", 0), Leader) as link, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        at = Addresses(f"https://{nowhere}", nowhere, f"127.0.0.1:{link.server_port}")
        Deployment(Authority.create(), "old", {"c1": at, "c2": at}).write(tmp_path, *first_state("root"))
        link.socket, link.timeout = server_context(tmp_path / "c2").wrap_socket(link.socket, server_side=True), 5
        with ThreadPoolExecutor() as pool, pytest.raises(Invalid, match="leads a majority"):
            pool.submit(link.handle_request)
            recover(tmp_path / "c1", force=False)
