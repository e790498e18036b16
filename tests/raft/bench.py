"""Measures the log alone: three processes on loopback, with TLS and synced SQLite. Run `python -m tests.raft.bench`."""

import asyncio
import logging
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import uvloop

from hasched_raft import RaftError
from hasched_storage.log import SqliteLog
from tests.raft.real import Authority, free_address, start_member

SECONDS = 3
FAILOVERS = 9


async def rate(node, request, callers):
    until = time.monotonic() + SECONDS

    async def call():
        count = 0
        while time.monotonic() < until:
            await request()
            count += 1
        node.compact(node.applied)
        return count

    return sum(await asyncio.gather(*(call() for _ in range(callers)))) / SECONDS


async def member(name, folder, addresses, contexts, pipe):
    """Reports the time of its first write in each term that it leads, and measures rates when told to."""
    tasks = []

    async def first_write():
        with suppress(RaftError):
            await node.propose(b"first")
            pipe.send(time.monotonic())

    def changed():
        if node.role == "leader":
            tasks.append(asyncio.create_task(first_write()))

    node, _, _ = await start_member(name, folder, addresses, contexts, on_change=changed)
    while True:
        kind, callers = await asyncio.to_thread(pipe.recv)
        request = node.read_barrier if kind == "reads" else lambda: node.propose(bytes(200))
        pipe.send(await rate(node, request, callers))


def main(root):
    authority, addresses = Authority(root), {name: free_address() for name in "abc"}
    processes, pipes = {}, {}

    def start(name):
        pipes[name], theirs = multiprocessing.Pipe()
        arguments = (name, root / name, addresses, authority.contexts(name), theirs)
        processes[name] = multiprocessing.get_context("fork").Process(target=lambda: uvloop.run(member(*arguments)))
        processes[name].start()

    def next_leader(without=None):
        names = {pipe: name for name, pipe in pipes.items() if name != without}
        pipe = wait(list(names), timeout=30)[0]
        return names[pipe], pipe.recv()

    def cpu():
        return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes.values())

    try:
        for name in addresses:
            (root / name).mkdir()
            SqliteLog.found(root / name / "log.db", "test")
        for name in addresses:
            start(name)
        leader, _ = next_leader()
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            times = []
            for _ in range(FAILOVERS):
                time.sleep(1.1)
                old, began = leader, time.monotonic()
                os.kill(processes[old].pid, fault)
                leader, written = next_leader(without=old)
                times.append(written - began)
                processes[old].kill()
                processes[old].join()
                start(old)
            print(f"{fault.name} to the next write: median {statistics.median(times):.3f} s, worst {max(times):.3f} s")
        time.sleep(2)
        before = cpu()
        time.sleep(10)
        print(f"idle, all three: {(cpu() - before) * 10:.1f}% of a core")
        for job in [("writes", 1), ("writes", 64), ("writes", 1000), ("reads", 1), ("reads", 64)]:
            before = cpu()
            pipes[leader].send(job)
            per_second = pipes[leader].recv()
            cost = (cpu() - before) / (per_second * SECONDS) * 1e6
            print(f"{job[0]} from {job[1]} callers: {per_second:,.0f} a second, {cost:,.0f} us of CPU each")
    finally:
        for process in processes.values():
            process.kill()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
