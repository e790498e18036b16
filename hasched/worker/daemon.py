"""The agent's process: settings, the lock on the folder, and the parts wired together.

Ending it, by any signal, leaves the keeper and its jobs running for the next agent to take up. Only when the whole
host is shutting down does the agent end them first.
"""

import asyncio
import contextlib
import logging
import os
import resource
import signal
from collections.abc import Coroutine
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hasched.model.errors import Invalid
from hasched.node import pki
from hasched.node.datadir import holds_folder, lock_folder
from hasched.node.logs import set_up_logging
from hasched.node.renewal import keep_renewed
from hasched.node.systemd import is_shutting_down, removes_ipc
from hasched.node.watermark_file import keep_watermark, load_watermark
from hasched.version import __version__
from hasched.worker import runtimes
from hasched.worker.access_file import load_access_list, save_access_list
from hasched.worker.agent import Agent
from hasched.worker.dial import Dialler, recall_addresses, remember_addresses
from hasched.worker.finder import Finder
from hasched.worker.gpus.use import read_gpu_use
from hasched.worker.gpus.watch import GpuWatch, OutdatedOffer
from hasched.worker.keeper.process.isolation import protect_self
from hasched.worker.keeper_link import KeeperGone, SocketLink, end_keeper
from hasched.worker.logins import keep_logins
from hasched.worker.monitor import Monitor
from hasched.worker.relay import Relay, listening
from hasched.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

FOLDER_CHECK_SECONDS = 1.0
DESCRIPTORS = 65_536
REMOVES_IPC = (
    "jobs' shared memory, when their user logs out (logind has RemoveIPC=yes; run `hasched service install worker`)"
)

Work = Coroutine[None, None, object]


async def run_worker(folder: Path, settings: WorkerSettings) -> None:
    name = _certified_name(folder, settings)
    lock = lock_folder(folder)
    set_up_logging(name, settings.log_format, settings.log_level)
    _raise_descriptor_limit()
    if settings.run_as == "submitter":
        protect_self()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    while True:
        try:
            return await _serve(name, folder, settings, lock, stop)
        except OutdatedOffer as reason:
            log.info("starting afresh: %s", reason)


async def _serve(name: str, folder: Path, settings: WorkerSettings, lock: int, stop: asyncio.Event) -> None:
    async with contextlib.AsyncExitStack() as stack:
        dialler = Dialler(folder)
        await stack.enter_async_context(dialler.http)
        path = settings.socket_path(folder)
        listener = stack.enter_context(listening(path)) if path else None
        agent, works = (None, []) if settings.login_only else _assemble(name, folder, settings)
        finder = Finder(
            settings.controllers,
            dialler.dial,
            agent.serve if agent else None,
            remembered=recall_addresses(folder),
            remember=None if settings.pin_addresses else partial(remember_addresses, folder),
            watermark=(lambda: agent.recollection.watermark) if agent else None,
        )
        if listener:
            works.append(Relay(name, finder, dialler, agent, runs_as_self=settings.run_as == "self").serve(listener))
        works.append(keep_renewed(folder, partial(_new_certificate, dialler, finder)))
        log.info("hasched %s %s", __version__, "runs jobs" if agent else "serves local users")
        try:
            watch = _watch_folder(folder, lock, dialler, finder)
            await _first_of([*works, finder.run(), watch, _until_stopped(stop, agent, folder)])
        except KeeperGone as error:
            raise Invalid(str(error)) from None
    log.info("stopped")


async def _until_stopped(stop: asyncio.Event, agent: Agent | None, folder: Path) -> None:
    await stop.wait()
    if agent is None:
        return
    if await asyncio.to_thread(is_shutting_down):
        await agent.shut_down(partial(end_keeper, folder))
    else:
        log.info("running jobs go on")


async def _new_certificate(dialler: Dialler, finder: Finder) -> bytes:
    if problem := dialler.expired():
        raise Invalid(problem)
    while finder.leader is None:
        await finder.next_change.wait()
    return await dialler.renew(finder.leader)


def _certified_name(folder: Path, settings: WorkerSettings) -> str:
    who, _ = pki.read_certificate(folder / pki.CERT_FILE)
    if who is None or who.role != "worker" or settings.name not in ("", who.name):
        whose = f"the worker {settings.name}" if settings.name else "a worker"
        raise Invalid(f"{folder / pki.CERT_FILE} is not the certificate of {whose}; `hasched join` gets one")
    return who.name


def _assemble(name: str, folder: Path, settings: WorkerSettings) -> tuple[Agent, list[Work]]:
    gpus = settings.gpu_inventory()
    offer = settings.offer(gpus)
    if os.geteuid() == 0 and removes_ipc():
        offer = replace(offer, unenforced=(REMOVES_IPC,))
    found = runtimes.detect(settings.containers)
    offer = replace(offer, containers=tuple(each.name for each in found))
    agent = Agent(SocketLink(folder, replace(settings.for_keeper(name, folder, offer, gpus), runtimes=found)), offer)
    works: list[Work] = [Monitor(agent, settings, folder).run(), agent.run()]
    agent.recollection.see(load_watermark(folder))
    agent.recollection.access_list = load_access_list(folder)
    agent.recollection.save_access_list = partial(save_access_list, folder)
    works.append(keep_watermark(folder, agent.recollection.next_watermark))
    socket = str(settings.socket_path(folder) or "")
    works.append(keep_logins(folder, socket, agent.logins_changed, lambda: agent.logins))
    if gpus.trouble or any(gpu.uuid for gpu in gpus.gpus):
        works.append(GpuWatch(agent, gpus, settings.seconds("script_timeout")).run())
        works.append(read_gpu_use(agent, gpus.gpus))
    return agent, works


def _raise_descriptor_limit() -> None:
    """Each step of a wide job takes connections through the local socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, DESCRIPTORS)), hard))


async def _watch_folder(folder: Path, lock: int, dialler: Dialler, finder: Finder) -> None:
    while holds_folder(folder, lock):
        if dialler.take_up_renewal():
            finder.redial("this worker has a new certificate")
        await asyncio.sleep(FOLDER_CHECK_SECONDS)
    raise Invalid(f"{folder} was deleted or replaced under this worker")


async def _first_of(works: list[Work]) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
