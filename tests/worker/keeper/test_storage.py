"""The journal's file and the scratch folders, within their bounds."""

import asyncio
import os
import subprocess
import sys
import time

from hasched.worker.keeper.journal import file as journal
from hasched.worker.keeper.journal.records import Accepted, Obeyed
from hasched.worker.keeper.launch.trees import remove_tree
from hasched.worker.keeper.launch.workspace import Workspace
from hasched.worker.keeper.process.accounts import Account
from tests.worker.keeper.harness import assignment


async def write_journal(folder, lines):
    ledger, synced = journal.load_ledger(folder), asyncio.Queue()
    file = journal.JournalFile(folder, ledger, synced.put_nowait, synced.put_nowait)
    for ticket, line in enumerate(lines, 1):
        ledger.add(line)
        file.append([line], ticket)
        assert await synced.get() == ticket
    return ledger


async def test_the_journal_is_compacted_without_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "COMPACT_AFTER", 500)
    ledger = await write_journal(tmp_path, [Accepted(1, 1, 0, "boot"), *(Obeyed(0, term) for term in range(60))])
    assert (tmp_path / "journal").stat().st_size < 900
    assert journal.load_ledger(tmp_path) == ledger


async def test_a_damaged_journal_takes_a_new_id_and_keeps_what_can_be_read(tmp_path):
    before = await write_journal(tmp_path, [Accepted(1, 1, 0, "first"), Accepted(2, 1, 0, "second")])
    path = tmp_path / "journal"
    path.write_bytes(path.read_bytes().replace(b"first", bytes(5)))
    after = journal.load_ledger(tmp_path)
    assert after.id != before.id and list(after.accepted) == [(2, 1)]


def test_a_scratch_folder_goes_only_once_it_is_empty(tmp_path, monkeypatch):
    workspace, full, emptied, live = Workspace(tmp_path / "work"), assignment(), assignment(), assignment()
    folders = [workspace.make_scratch(job, Account("ada", 0, 0)) for job in (full, emptied, live)]
    (folders[0] / "result").touch()
    workspace.clear(full)
    later = time.time() + 10 * 365 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    workspace.survey_scratch([live])
    assert [folder.exists() for folder in folders] == [True, False, True]
    workspace.dismantle()
    (folders[0] / "result").unlink()
    workspace.dismantle()
    assert not workspace.root.exists()


def test_a_tree_of_any_depth_goes_and_its_links_are_not_followed(tmp_path, monkeypatch):
    folder, kept = tmp_path / "tree", tmp_path / "kept"
    folder.mkdir()
    (kept / "inner").mkdir(parents=True)
    monkeypatch.chdir(folder)
    for _ in range(sys.getrecursionlimit() + 100):
        os.mkdir("d")
        os.chdir("d")
    os.symlink(kept, "link")
    os.chdir(tmp_path)
    try:
        remove_tree(folder)
        assert (folder.exists(), (kept / "inner").exists()) == (False, True)
    finally:
        subprocess.run(["rm", "-rf", folder], check=True)
