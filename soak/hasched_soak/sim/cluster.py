"""Bootstraps a simulated cluster, and gives the harness its own view of it."""

import asyncio
import random

from hasched.model.cluster import Token
from hasched.model.commands import ApplyConfig, Call, Command, CreateToken
from hasched.model.configfile import parse_config
from hasched.model.levels import LEVEL
from hasched.node.pki import token_hash, token_id
from hasched.state import State, apply_calls
from hasched_soak.clients import ApiRequest, Json, NoAnswer
from hasched_soak.evidence import Evidence
from hasched_soak.sim.controller import SimController
from hasched_soak.sim.http import SECRET, SimulatedGateway
from hasched_soak.sim.network import SimNetwork
from hasched_soak.sim.node import FIRST_WALL, Node
from hasched_soak.sim.pools import Provider
from hasched_soak.sim.referee import Referee
from hasched_soak.sim.variety import Variety
from hasched_soak.sim.worker import SimWorker
from hasched_soak.workload import config_text

CLIENT = "client"
RETRY_SECONDS = 0.25


def _first_state(text: str) -> State:
    hashed, state = token_hash(SECRET), State()
    token = Token(id=token_id(hashed), hash=hashed, user="admin", role="admin")
    commands: list[Command] = [CreateToken(token), ApplyConfig(parse_config(text), text)]
    apply_calls(state, FIRST_WALL, 0.0, [Call(command, "admin", admin=True) for command in commands], LEVEL)
    return state


class SimCluster:
    def __init__(self, variety: Variety, evidence: Evidence, rng: random.Random) -> None:
        self.variety = variety
        self.site = site = variety.site
        self.evidence = evidence
        self.network = SimNetwork(random.Random(rng.random()), variety.latency)
        self.referee = Referee(self.network, evidence)
        self.gateway = SimulatedGateway()
        self._rng = rng

        spares = [f"c{len(site.controllers) + number}" for number in (1, 2)]

        def node(name: str) -> tuple[object, ...]:
            hosts = (*site.controllers, *spares, *site.workers, CLIENT)
            return name, hosts, self.network, self.referee, random.Random(rng.random()), variety.sync_seconds

        first = _first_state(config_text(site))
        self.provider = Provider(variety, self.network, self.referee, evidence, random.Random(rng.random()))
        self.controllers = [SimController(variety, first, self.provider, *node(name)) for name in site.controllers]
        self.workers = [SimWorker(variety, *node(name)) for name in site.workers]
        self.spares = [SimController(variety, first, self.provider, *node(name)) for name in spares]
        """Hosts that run a controller only while a fault has added one there."""
        self.nodes: list[Node] = [*self.controllers, *self.spares, *self.workers]

    @property
    def members(self) -> list[SimController]:
        return [each for each in (*self.controllers, *self.spares) if each.settings]

    def somebody_to_ask(self) -> SimController:
        return self.last_leader() or self._rng.choice(self.members)

    def last_leader(self) -> SimController | None:
        name = self.evidence.leaders[-1].leader if self.evidence.leaders else None
        return next((each for each in self.members if each.name == name), None)

    async def get(self, path: str, **query: str) -> Json:
        """Tries until it is answered with success; the caller bounds the wait."""
        while True:
            controller = self.somebody_to_ask()
            try:
                status, answer = await self.gateway.send(controller.name, ApiRequest("GET", path, None, query))
                if status == 200:
                    return answer
                self.referee.say(CLIENT, f"{path} got {status}: {answer}")
            except NoAnswer as error:
                self.referee.say(CLIENT, f"{path} got no answer: {error}")
            await asyncio.sleep(RETRY_SECONDS)
