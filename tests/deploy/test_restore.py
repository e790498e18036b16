"""`hasched restore`, on files and folders, with no cluster running."""

import json
import time
import tomllib
from contextlib import closing

import pytest

from hasched.cli.backup import backup, restore
from hasched.deploy.bootstrap import Deployment, first_state, parse_members
from hasched.model import commands as c
from hasched.model.errors import Invalid
from hasched.node.ca import Authority
from hasched.node.pki import token_hash
from hasched.persistence.disk import FolderDisk
from hasched.state import digest, validate_state
from hasched_raft.protocols import LogState
from tests.state.harness import entry, spec, submission

MEMBERS = [f"n{number}=127.0.0.1:{9000 + 10 * number}" for number in range(5)]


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
