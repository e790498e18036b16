"""Watches the host for the agent: gauges and sensors, room on the disks, and descriptors.

A shortage pauses the worker until it passes. Whatever can hang on a failing disk runs in a thread, so heartbeats go on.
"""

import asyncio
import contextlib
import errno
import logging
import os
import resource
from collections.abc import Sequence
from pathlib import Path

from hasched.model.cluster import Value
from hasched.model.errors import Invalid
from hasched.worker.agent import Agent
from hasched.worker.sensors import Gauges, run_sensor
from hasched.worker.settings import WorkerSettings, words
from hasched.worker.waiting import Threads

log = logging.getLogger(__name__)

CHECK_SECONDS = 2.0
SPARE_DESCRIPTORS = 32
SPARE_TMP_MB = 1
"""Its disk may be a small one in memory, and the worker itself needs only a folder there."""
SPARE_INODES = 100
MEMORY_STEP = 0.02
UTILISATION_STEP = 0.05
"""Smaller moves are not passed on, since each one costs the scheduler a round."""


class Monitor:
    def __init__(self, agent: Agent, settings: WorkerSettings, folder: Path) -> None:
        self._agent, self._settings = agent, settings
        self._folders = [folder, *([folder / settings.scratch_dir] if settings.scratch_dir else [])]
        # Started now, while there are processes to be had. One that hangs does not keep the agent from ending.
        self._threads = Threads(1, ready=1)
        self._gauges = Gauges()
        self._built_in = self._gauges.read() | self._free_tmp()
        self._sensed: list[dict[str, Value]] = [{} for _ in settings.sensors]
        self._publish()
        agent.pause("host", self._shortage())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for place, command in enumerate(self._settings.sensors):
                tasks.create_task(self._sense(place, words(command)))
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                self._agent.pause("host", await self._threads.run(self._shortage))
                with contextlib.suppress(OSError):
                    reading = self._gauges.read() | await self._threads.run(self._free_tmp)
                    if moved(self._built_in, reading):
                        self._built_in = reading
                        self._publish()

    def _publish(self) -> None:
        """A sensor may replace a built-in gauge."""
        self._agent.gauges = {name: value for each in (self._built_in, *self._sensed) for name, value in each.items()}

    def _free_tmp(self) -> dict[str, Value]:
        """`tmp` is the MiB that are free where jobs get their TMPDIR."""
        try:
            disk = os.statvfs(self._settings.tmp_dir)
        except OSError:
            return {"tmp": 0.0}
        return {"tmp": float(disk.f_bavail * disk.f_frsize >> 20)}

    def _shortage(self) -> str:
        least = self._settings.mebibytes("min_free_disk")
        processes = {"agent": os.getpid()} | ({"keeper": keeper.pid} if (keeper := self._agent.keeper) else {})
        found = [short_of_disk(folder, least) for folder in self._folders]
        found.append(short_of_disk(Path(self._settings.tmp_dir), min(least, SPARE_TMP_MB)))
        found += [short_of_descriptors(role, pid) for role, pid in processes.items()]
        return "; ".join(dict.fromkeys(filter(None, found)))

    async def _sense(self, place: int, command: Sequence[str]) -> None:
        problem = ""
        while True:
            try:
                values, problem = await run_sensor(command, self._settings.seconds("script_timeout")), ""
            except Invalid as error:
                # A stale value could go on attracting jobs.
                values = {}
                if problem != (problem := str(error)):
                    log.warning("%s; its values are withdrawn", problem)
            if values != self._sensed[place]:
                self._sensed[place] = values
                self._publish()
            await asyncio.sleep(self._settings.seconds("sensor_interval"))


def moved(old: dict[str, Value], new: dict[str, Value]) -> bool:
    steps: dict[str, float] = {"ut": UTILISATION_STEP}
    steps |= {name: max(MEMORY_STEP * float(old[name]), 16) for name in ("mem", "tmp") if name in old}
    return any(abs(float(new[name]) - float(old[name])) >= step for name, step in steps.items())


def short_of_disk(folder: Path, least_mb: int) -> str:
    try:
        disk = os.statvfs(next(each for each in (folder, *folder.parents) if each.exists()))
    except OSError as error:
        return f"{folder} cannot be read: {error.strerror}"
    if disk.f_flag & os.ST_RDONLY:
        return f"the disk of {folder} is read-only"
    if disk.f_blocks and disk.f_bavail * disk.f_frsize < least_mb << 20:
        return f"the disk of {folder} has less than {least_mb} MiB free"
    if disk.f_files and disk.f_favail < SPARE_INODES:
        return f"the disk of {folder} is out of inodes"
    return ""


def short_of_descriptors(role: str, pid: int) -> str:
    try:
        limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
        short = limit - len(os.listdir(f"/proc/{pid}/fd")) < SPARE_DESCRIPTORS
    except OSError as error:
        short = error.errno in (errno.EMFILE, errno.ENFILE)
    return f"the {role} is short of file descriptors; raise its limit" if short else ""
