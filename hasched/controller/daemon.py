"""`hasched controller`: joins the parts to sockets and files, runs them, and stops them in order."""

import asyncio
import errno
import gc
import logging
import os
import signal
import ssl
import sys
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aiohttp import web

from hasched.controller.api.app import build_apps, runner_for
from hasched.controller.api.connections import BACKLOG, Port, room_for_connections
from hasched.controller.backups import Backups
from hasched.controller.hostpools.scaler import Scaler
from hasched.controller.listening import listen_address
from hasched.controller.mail.mailer import Mailer
from hasched.controller.notify import Notifier
from hasched.controller.parts import Parts
from hasched.controller.replication.members import Members
from hasched.controller.replication.reach import http_probe
from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.replication.witness import Witness
from hasched.controller.settings import REMOVED_FILE, ControllerSettings
from hasched.controller.supervisor import Supervisor
from hasched.controller.workers.hub import Hub
from hasched.model.errors import Invalid
from hasched.node import loops, pki
from hasched.node.ca import shared_secret
from hasched.node.datadir import holds_folder, lock_folder
from hasched.node.logs import set_up_logging
from hasched.node.renewal import keep_renewed, sign_own
from hasched.node.settings import Address, join_address, load_settings
from hasched.node.watermark_file import keep_watermark, load_watermark
from hasched.persistence.backups import BackupFolder
from hasched.persistence.disk import FolderDisk
from hasched.scheduler.launch import Options, ProcessLauncher
from hasched.version import __version__
from hasched_raft import Halt, Limits, Removed, TlsNetwork
from hasched_storage.errors import StorageError

log = logging.getLogger(__name__)

HAND_OVER_SECONDS = 3.0
HAND_OVER_CHECK_SECONDS = 0.1
FOLDER_CHECK_SECONDS = 2.0


def main(argv: list[str]) -> int:
    folder, settings = load_settings(ControllerSettings, "controller", argv, "Runs a controller in the foreground.")
    lock = lock_folder(folder)
    set_up_logging(settings.name, settings.log_format, settings.log_level)
    if (folder / REMOVED_FILE).exists():
        return _removed(folder)
    # Threads load and save snapshots; the loop must get the interpreter back from them promptly.
    sys.setswitchinterval(0.001)
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    try:
        loops.run(_Daemon(folder, settings, lock).run())
    except (StorageError, Halt) as error:
        raise Invalid(str(error)) from None
    except Removed:
        # On a full disk it is told again at its next start.
        with suppress(OSError):
            (folder / REMOVED_FILE).touch()
        return _removed(folder)
    return 0


def _removed(folder: Path) -> int:
    """The exit code is one at which the systemd unit does not start it again."""
    log.warning("this controller has been removed from the cluster; delete %s, which holds the CA's key", folder)
    return os.EX_CONFIG


class _Daemon:
    """Runs the parts as tasks. The end of any one ends the process, so no controller runs with a part missing."""

    def __init__(self, folder: Path, settings: ControllerSettings, lock: int) -> None:
        self._folder, self._settings, self._lock = folder, settings, lock
        self._server_tls, self._client_tls = pki.server_context(folder), pki.client_context(folder)
        # Empty at first: a context keeps one certificate for each kind of key, and would prefer the node's own.
        self._api_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if settings.api_uses_tls else None
        self._own_api_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if settings.api_cert else self._api_tls
        if self._api_tls and settings.api_cert:
            self._api_tls.set_servername_callback(self._choose_certificate)
        self._disk = FolderDisk(folder, settings.cluster_id)
        self._network: TlsNetwork | None = None
        self._api, self._raft, self._link = (listen_address(settings, each) for each in ("api", "raft", "link"))

    async def run(self) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        self._parts = parts = self._assemble()
        self._load_certificates()
        api, link = build_apps(parts)
        # Unwound in reverse: requests in flight are answered while the parts still run.
        async with AsyncExitStack() as stack:
            tasks: list[asyncio.Task[object]] = []
            stack.push_async_callback(_cancel, tasks)
            await self._serve(stack, api, self._api, self._api_tls, shared=True)
            await self._serve(stack, link, self._link, self._server_tls)
            tasks += map(asyncio.create_task, [*self._works(parts), stop.wait()])
            log.info("hasched %s serves %s", __version__, self._settings.advertised.url)
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
            await self._hand_over(parts.replica)
        log.info("stopped")

    def _assemble(self) -> Parts:
        folder, settings = self._folder, self._settings
        disk = self._disk
        replica = Replica(
            settings.member_id,
            settings.member_ids,
            disk,
            self._new_network,
            timing=settings.timing,
            limits=Limits(tail_entries=settings.log_tail),
            snapshot_interval=settings.snapshot_interval,
        )
        witness = Witness(replica, shared_secret(folder), load_watermark(folder), disk.keep_for_good)
        hub = Hub(replica, lambda events: supervisor.feed(events), witness)
        options = Options(settings.name, str(folder), settings.recording_mb, settings.log_format, settings.log_level)
        supervisor: Supervisor = Supervisor(replica, hub.soft_state, ProcessLauncher(options))
        probe = http_probe(self._client_tls)
        members = Members(settings, replica, lambda: supervisor.plugins or None, self._redial, folder, probe, witness)
        self._notifier = Notifier(replica)
        scaler = Scaler(replica, supervisor, hub, members)
        return Parts(
            folder,
            settings,
            replica,
            members,
            supervisor,
            hub,
            witness,
            scaler,
            self._client_tls,
            self._notifier.problems,
        )

    def _works(self, parts: Parts) -> list[Coroutine[None, None, object]]:
        folder, settings = self._folder, self._settings
        kept = BackupFolder(folder / settings.backup_dir, settings.name, settings.backup_keep)
        backups = Backups(parts.replica, self._disk, kept, settings.backup_interval, parts.members.note_backup)
        return [
            *([backups.run()] if settings.backup_keep else []),
            keep_renewed(folder, lambda: asyncio.to_thread(sign_own, folder, settings.name)),
            keep_watermark(folder, parts.witness.next_watermark),
            parts.witness.run(),
            self._replicate(parts.replica),
            parts.supervisor.run(),
            parts.hub.run(),
            parts.members.run(),
            parts.scaler.run(),
            self._notifier.run(),
            Mailer(parts, self._notifier.problems).run(),
            self._watch_folder(),
        ]

    async def _replicate(self, replica: Replica) -> None:
        try:
            await replica.run()
        except OSError as error:
            raise _cannot_listen(self._raft, error) from error

    def _new_network(self) -> TlsNetwork:
        settings, members = self._settings, self._parts.members
        self._network = TlsNetwork(
            settings.member_id,
            settings.cluster_id,
            self._raft,
            members.raft_addresses(),
            self._server_tls,
            self._client_tls,
            pki.controller_name,
            info=members.encode_info,
            on_info=members.on_info,
        )
        return self._network

    def _redial(self, name: str, address: Address) -> None:
        if self._network:
            self._network.set_address(name, address)

    async def _serve(
        self,
        stack: AsyncExitStack,
        app: web.Application,
        address: Address,
        tls: ssl.SSLContext | None,
        *,
        shared: bool = False,
    ) -> None:
        """The connections of a `shared` port are users'. Those of the other are nodes', and none is ever closed."""
        runner = runner_for(app)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host, port = address
        try:
            if shared:
                assert runner.server
                await stack.enter_async_context(
                    Port(runner.server, tls, room_for_connections()).listening(host or None, port)
                )
            else:
                await web.TCPSite(
                    runner, host or None, port, ssl_context=tls, backlog=BACKLOG, reuse_address=True
                ).start()
        except OSError as error:
            raise _cannot_listen(address, error) from error

    async def _hand_over(self, replica: Replica) -> None:
        if replica.role != "leader":
            return
        handing_over = asyncio.create_task(replica.transfer())
        # When the whole cluster is being stopped there is soon nobody to wait for.
        for _ in range(round(HAND_OVER_SECONDS / HAND_OVER_CHECK_SECONDS)):
            if handing_over.done() or not any(peer.connected for peer in replica.peers()):
                break
            await asyncio.wait([handing_over], timeout=HAND_OVER_CHECK_SECONDS)
        handing_over.cancel()
        with suppress(Unavailable, asyncio.CancelledError):
            log.info("handed over to %s", await handing_over)

    def _choose_certificate(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        if name == pki.OWN_CERTIFICATE and self._own_api_tls:
            connection.context = self._own_api_tls

    def _load_certificates(self) -> None:
        folder, settings = self._folder, self._settings
        who, self._parts.members.certificate_expires = pki.read_certificate(folder / pki.CERT_FILE)
        if who != ("controller", settings.name):
            raise Invalid(f"{folder / pki.CERT_FILE} is not the certificate of the controller {settings.name}")
        # A context that is given a certificate without its key serves nobody any more, so a spare one tries first.
        spare = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        for context in filter(None, (spare, self._server_tls, self._client_tls, self._own_api_tls)):
            pki.load_certificate(context, folder)
        if self._api_tls and settings.api_cert:
            try:
                for context in (spare, self._api_tls):
                    context.load_cert_chain(
                        folder / settings.api_cert, folder / (settings.api_key or settings.api_cert)
                    )
            except OSError as error:
                raise Invalid(f"cannot load api_cert {settings.api_cert} with its key: {error}") from None

    async def _watch_folder(self) -> None:
        """Takes up renewed certificates, and ends a controller whose files are gone: what it saved would be lost."""
        names = (pki.CERT_FILE, pki.KEY_FILE, self._settings.api_cert, self._settings.api_key)
        files = [self._folder / name for name in names if name]
        seen = _change_times(files)
        while holds_folder(self._folder, self._lock):
            await asyncio.sleep(FOLDER_CHECK_SECONDS)
            if (now := _change_times(files)) != seen and all(now):
                seen = now
                try:
                    self._load_certificates()
                    log.info("took up a renewed certificate")
                except Invalid as error:
                    log.error("%s", error)
        raise Invalid(f"{self._folder} was deleted or replaced under this controller")


def _change_times(files: list[Path]) -> list[int]:
    return [file.stat().st_mtime_ns if file.exists() else 0 for file in files]


def _cannot_listen(address: Address, error: OSError) -> Invalid:
    cause = "another process is using the port" if error.errno == errno.EADDRINUSE else error.strerror or error
    where = join_address(*address) if address[0] else f"port {address[1]}"
    return Invalid(f"cannot listen on {where}: {cause}; free it, or change this controller's settings")


async def _cancel(tasks: "list[asyncio.Task[object]]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
