"""Placing an orphan whose environment cannot be read at first, as while it execs."""

import os

import pytest

from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.process.tracking import HOOK_MARKER, ProcessTree, Tracker
from hasched.worker.waiting import Condition

ORPHAN = 2**22 + 1


@pytest.mark.parametrize(("marker", "owners"), [("second", ["second"]), (HOOK_MARKER, []), ("", ["first"])])
def test_an_orphan_that_was_met_during_its_exec_is_placed_by_the_next_look(monkeypatch, marker, owners):
    shown = [""]
    monkeypatch.setattr(procfs, "children", lambda *_: [ORPHAN])
    monkeypatch.setattr(procfs, "stat", lambda pid: procfs.Stat(pid, "R", os.getpid(), pid, 0.0, 10.0, 0))
    monkeypatch.setattr(procfs, "real_uid", lambda pid: os.getuid())
    monkeypatch.setattr(procfs, "marker", lambda pid: shown[0])
    tracker = Tracker(lambda key, pid: None)
    trees = [ProcessTree((job, 1), name, os.getuid(), 1.0, Condition()) for job, name in enumerate(["first", "second"])]
    for tree in trees:
        tracker.add(tree)
    tracker.adopt()
    assert not tracker.knows(ORPHAN)
    shown[0] = marker
    for tree in reversed(trees):
        tracker.adopt()
        tracker.release(tree)
    assert [tree.marker for tree in trees if tree.roots] == owners
