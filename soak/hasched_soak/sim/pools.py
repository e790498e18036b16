"""The provider of a pool's hosts. Its commands outlive the controller that runs them, take their time, and may fail.

A host is a `SimWorker` that joins through the product's own route. No certificate is signed: `keys` stands for them.
"""

import asyncio
import random
from collections.abc import Mapping
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from hasched.controller.api.join import Certified
from hasched.controller.hostpools.commands import Trouble
from hasched.model.cluster import Token
from hasched.model.hostpools import KEY_PREFIX, TOKEN_USER
from hasched.node import pki
from hasched.state import State
from hasched_soak.clients import RETRY_SECONDS, ApiRequest, NoAnswer
from hasched_soak.evidence import Evidence, HostEvent
from hasched_soak.sim.http import SimulatedGateway
from hasched_soak.sim.loop import Process
from hasched_soak.sim.network import SimNetwork
from hasched_soak.sim.referee import Referee
from hasched_soak.sim.variety import Variety
from hasched_soak.sim.worker import SimWorker
from hasched_soak.workload import POOL

MISHAPS = 0.05
"""How often a command hangs, how often it fails, and how often a host never boots."""
LONGEST_COMMAND = 3.0


async def certify(*_: object, **__: object) -> Certified:
    return Certified(certificate="", controllers=(), endpoints=())


def records_left(state: State) -> list[str]:
    tokens = (f"the token {id_}" for id_, token in state.tokens.items() if token.user == TOKEN_USER)
    return sorted([*tokens, *(name for name in (*state.workers, *state.enrollments) if name.startswith(POOL))])


class _Command:
    def __init__(self, task: "asyncio.Task[Trouble | None]") -> None:
        self._task = task

    async def ended(self) -> Trouble | None:
        return await asyncio.shield(self._task)

    def spare(self) -> None:
        """It has done all that it does by the time that its host has joined."""

    kill = spare


class Provider:
    def __init__(
        self, variety: Variety, network: SimNetwork, referee: Referee, evidence: Evidence, rng: random.Random
    ) -> None:
        self.hosts: dict[str, tuple[SimWorker, Process]] = {}
        """Each with the process that joins it."""
        self.keys: dict[str, str] = {}
        self.reliable = False
        self._variety, self._network, self._referee, self._evidence, self._rng = (
            variety,
            network,
            referee,
            evidence,
            rng,
        )
        self._process = Process(network, "provider")
        self._booted: set[SimWorker] = set()

    def new_token(self) -> tuple[Token, str]:
        secret = f"hs_{self._rng.getrandbits(128):x}"
        hashed = pki.token_hash(secret)
        return Token(pki.token_id(hashed), hashed, TOKEN_USER, "join"), secret

    def run(self, command: tuple[str, ...], variables: Mapping[str, str], seconds: float) -> _Command:
        return _Command(self._process.spawn(self._run(command[1], variables, seconds)))

    def _mishap(self) -> bool:
        return not self.reliable and self._rng.random() < MISHAPS

    async def _run(self, verb: str, variables: Mapping[str, str], seconds: float) -> Trouble | None:
        name, delay = variables["HASCHED_HOST"], self._rng.uniform(0, LONGEST_COMMAND)
        if delay >= seconds or self._mishap():
            await asyncio.sleep(seconds)
            return Trouble("ran out of time")
        await asyncio.sleep(delay)
        self._referee.say("provider", f"{verb} {name}")
        self._evidence.host_events.append(HostEvent("start" if verb == "start" else "stop", name))
        self._switch_off(name)
        if verb == "start":
            self._switch_on(name, variables["HASCHED_JOIN_TOKEN"])
        return Trouble("exited with 1") if self._mishap() else None

    def _switch_on(self, name: str, token: str) -> None:
        rng = random.Random(self._rng.random())
        worker = SimWorker(self._variety, name, (), self._network, self._referee, rng, self._variety.sync_seconds)
        worker.host.note = lambda mark: None
        self.hosts[name] = worker, (process := Process(self._network, name, "join"))
        if not self._mishap():
            process.spawn(self._join(worker, token))

    async def _join(self, worker: SimWorker, token: str) -> None:
        key = ec.derive_private_key(worker.rng.getrandbits(128) + 1, ec.SECP256R1()).public_key()
        pem = key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
        request = ApiRequest("POST", "/v1/join", {"name": worker.name, "public_key": pem}, None, "", token)
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(NoAnswer):
                answer = await SimulatedGateway().send(worker.rng.choice(self._variety.site.controllers), request)
                if answer.status not in (408, 429, 503):
                    break
        if answer.status == 200:
            self.keys[worker.name] = KEY_PREFIX + pki.public_key_id(key)
            self._booted.add(worker)
            worker.start()

    def _switch_off(self, name: str) -> None:
        if name not in self.hosts:
            return
        worker, joining = self.hosts.pop(name)
        self._network.kill(joining)
        if worker in self._booted:
            self._booted.remove(worker)
            if self._referee.has_job(name):
                self._referee.find("P4", "busy_host_stopped", f"{name} was stopped while the log had a job on it")
            self._network.kill(worker.daemon)
            worker.kill_keeper()
            worker.host.lose_power()
