"""Runs the state machine and the core together under watch, and prints what they touched.

Audit hooks see files and sockets, a profile hook sees the clocks, and the global random sources are compared before
and after. An audit hook cannot be removed, so this is a process of its own.
"""

import random
import socket
import sys
import time

import numpy

from hasched.core import Core
from hasched.model.decisions import Binding
from hasched.state import events_of, snapshot_events
from tests.state.walk import Walk

touched = set()


def scenario():
    walk, core = Walk(1, check=False), Core(1)
    m, bound = walk.m, 0
    core.push(list(snapshot_events(m.state)))
    m.listeners.append(lambda changes: core.push(events_of(m.state, changes)))
    m.submit(requests=("select[mem>=0] span[hosts=1]",), gpus=1)
    for _ in range(60):
        if decisions := [each for each in core.run_round(m.time).decisions if isinstance(each, Binding)]:
            m.call(m.batch(*decisions))
            bound += len(decisions)
        walk.step()
    assert bound


def control():
    time.time(), random.random(), socket.socket().close()
    with open(__file__):
        pass


def on_audit(event, _):
    if event.partition(".")[0] in ("open", "socket", "os", "subprocess"):
        touched.add(event)


def on_call(frame, event, function):
    if event == "c_call" and (function.__module__ == "time" or function.__name__ in ("now", "urandom", "getrandom")):
        touched.add(function.__name__)


def watch(work):
    def sources():
        return random.getstate(), numpy.random.get_state()[1].tobytes(), numpy.random.get_state()[2]

    before = sources()
    touched.clear()
    sys.setprofile(on_call)
    work()
    sys.setprofile(None)
    return sorted(touched | ({"random"} if sources() != before else set()))


if __name__ == "__main__":
    scenario()  # Lets imports and the discovery of plugins, which do read files, happen first.
    sys.addaudithook(on_audit)
    print("state and core:", watch(scenario))
    print("control:", watch(control))
