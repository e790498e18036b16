"""Bootstrapping a cluster: the one moment at which stores are written that may vote without first catching up.

`init`, the first `up` and `restore` all end here. Every member starts from the same snapshot, placed past the start of
the log, so that a member which later comes back empty is sent a snapshot and misses nothing of the first state.
"""

import secrets
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import tomli_w

from hasched.controller.settings import Addresses, ControllerSettings, url_address
from hasched.core.admission import check_config
from hasched.model.commands import ApplyConfig, Call, Command, CreateToken, Refusal
from hasched.model.configfile import parse_config
from hasched.model.errors import Invalid
from hasched.model.levels import LEVEL
from hasched.node.ca import Authority, check_node_name
from hasched.node.datadir import write_file
from hasched.node.pki import CA_FILE, Identity, new_token
from hasched.node.settings import join_address, split_address
from hasched.persistence.disk import BOOTSTRAP_INDEX, BOOTSTRAP_TERM, LOG_FILE, SNAPSHOT_FILE
from hasched.persistence.snapshots import Snapshots
from hasched.state import State, apply_calls
from hasched_storage.log import SqliteLog

DEFAULT_PORT = 7700


def new_cluster_id() -> str:
    return secrets.token_hex(8)


def first_state(
    admin: str, config_text: str = "", config_name: str = "", more: Iterable[Command] = ()
) -> tuple[State, str]:
    """A new cluster's state, and the secret of its first admin token."""
    config = parse_config(config_text, config_name)
    check_config(config)
    now = time.time()
    token, secret = new_token(admin, "admin", created=now, note="made when the cluster was bootstrapped")
    state = State()
    commands = [CreateToken(token), ApplyConfig(config, config_text, "the first config"), *more]
    results, _ = apply_calls(state, now, 0.0, [Call(command, admin, admin=True) for command in commands], LEVEL)
    for result in results:
        if isinstance(result, Refusal):
            raise Invalid(result.message)
    return state, secret


def bootstrap_member(
    folder: Path, cluster_id: str, origin: State | Path, index: int = BOOTSTRAP_INDEX, term: int = BOOTSTRAP_TERM
) -> None:
    """`origin` is a first state, or the snapshot that a restore has prepared."""
    Snapshots.bootstrap(folder / SNAPSHOT_FILE, cluster_id, origin, index, term)
    SqliteLog.found(folder / LOG_FILE, cluster_id, index=index, term=term)


def write_client_file(path: Path, endpoints: Sequence[str], token: str, ca: str = "") -> None:
    lines = [
        f"{key} = {msgspec.json.encode(value).decode()}\n"
        for key, value in (("endpoints", endpoints), ("token", token), ("ca", ca))
        if value
    ]
    write_file(path, "".join(lines).replace('","', '", "'))


def parse_members(words: Sequence[str]) -> dict[str, Addresses]:
    """`NAME=HOST[:PORT]`, or just `HOST[:PORT]`. A controller takes PORT for its API and the next two for nodes."""
    members: dict[str, Addresses] = {}
    for word in words:
        name, _, where = word.rpartition("=")
        has_port = where.count(":") == 1 or "]:" in where
        host, port = split_address(where) if has_port else (where.strip("[]"), DEFAULT_PORT)
        name = name or host.partition(".")[0]
        check_node_name(name)
        if not host or not 0 < port <= 65533 or any(char.isspace() or char == "/" for char in host):
            raise Invalid(f"{word!r} does not place a controller; write NAME=HOST or NAME=HOST:PORT")
        if name in members:
            raise Invalid(f"two controllers are named {name}; name each, as in c1={host}")
        members[name] = Addresses(
            *(prefix + join_address(host, port + n) for n, prefix in enumerate(("https://", "", "")))
        )
    places = [url_address(m.url) for m in members.values()] + [
        split_address(a) for m in members.values() for a in (m.raft, m.link)
    ]
    if len(set(places)) < len(places):
        raise Invalid("controllers on one host need ports at least 3 apart, as each takes three")
    return members


@dataclass(frozen=True)
class Deployment:
    """Writes the folders of a cluster on plain hosts."""

    authority: Authority
    cluster_id: str
    members: dict[str, Addresses]
    aliases: tuple[str, ...] = ()
    """Further names under which clients reach the controllers."""
    added: dict[str, int] = field(default_factory=dict)
    """As in a controller's settings."""

    def write(self, folder: Path, origin: State | Path, token: str, workers: Sequence[str] = ()) -> None:
        """One folder for each node, and an admin's client.toml. A failure leaves none of them."""
        names = [*self.members, *workers]
        if len(set(names)) < len(names):
            raise Invalid("every controller and worker needs a name of its own")
        made = [folder / name for name in (*names, "client.toml", CA_FILE)]
        if taken := [path for path in made if path.exists()]:
            raise Invalid(f"{taken[0]} exists already; a cluster is bootstrapped once, so choose an empty folder")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name in self.members:
                self.equip_controller(folder / name, name)
                bootstrap_member(folder / name, self.cluster_id, origin)
            for name in workers:
                self.equip_worker(folder / name, name)
            shutil.copy(folder / names[0] / CA_FILE, folder / CA_FILE)
            write_client_file(folder / "client.toml", [m.url for m in self.members.values()], token, CA_FILE)
        except BaseException:
            for path in made:
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
            raise

    def equip_controller(self, folder: Path, name: str) -> None:
        """All but the stores: started like this, a controller rejoins empty."""
        settings = ControllerSettings(name=name, cluster_id=self.cluster_id, members=self.members, added=self.added)
        folder.mkdir(mode=0o700, parents=True)
        self.authority.equip(
            folder, Identity("controller", name), [url_address(self.members[name].url)[0], *self.aliases]
        )
        write_file(folder / "controller.toml", tomli_w.dumps(msgspec.to_builtins(settings)))

    def equip_worker(self, folder: Path, name: str) -> None:
        check_node_name(name)
        folder.mkdir(mode=0o700, parents=True)
        self.authority.equip(folder, Identity("worker", name))
        settings = {"name": name, "controllers": [member.link for member in self.members.values()]}
        write_file(folder / "worker.toml", tomli_w.dumps(settings))
