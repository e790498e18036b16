"""The hosts of pools, from the intent to start one until nothing is left of it.

    (none) --StartHost--> starting --Register--> up --RetireHost--> stopping --ForgetHost--> (none)
                              `------------------RetireHost------------^

A host's record is part of its enrollment, which thereby holds its name all that time. Each step is in the log before
the leader runs the command that goes with it. Commands name a host by its token as well, which tells it from every
other that has had its name. `RetireHost` removes the worker in the step that finds it empty, so no dispatch can come
between the two.
"""

from msgspec.structs import replace

from hasched.model import commands, hostpools
from hasched.model.cluster import Enrollment, PoolHost
from hasched.model.commands import Done
from hasched.model.config import Config
from hasched.state import tokens
from hasched.state.handlers import handler
from hasched.state.recovery import give_up_on, note_newcomer
from hasched.state.store import State
from hasched.state.txn import Refused, Txn


def is_free(state: State, name: str) -> bool:
    return name not in state.workers and name not in state.enrollments


@handler()
def start(txn: Txn, command: commands.StartHost) -> Done:
    state, name = txn.state, command.name
    pool = hostpools.pool_of(state.config, name)
    if pool is None or command.config_version != state.config_version:
        raise Refused("stale", f"the config has changed since {name} was found to be needed")
    if not is_free(state, name):
        raise Refused("conflict", f"the name {name} is taken")
    token = replace(command.token, user=hostpools.TOKEN_USER, role="join", note=name)
    tokens.add(txn, replace(token, expires=txn.now + pool.join_timeout))
    host = PoolHost(
        token.id, hostpools.promised(pool), state.header.clock, pool.join_timeout, pool.stop, pool.stop_timeout
    )
    txn.put("enrollments", name, Enrollment(name, hostpools.KEY_PREFIX, pooled=host))
    note_newcomer(txn, name)
    return Done(name=name)


@handler()
def admit(txn: Txn, command: commands.AdmitHost) -> Done:
    """The first key takes the name. That one may ask again, since an answer can be lost."""
    host, enrollment = _find(txn.state, command.name, command.token), txn.state.enrollments[command.name]
    key = hostpools.KEY_PREFIX + command.key
    if host.state != "starting" or enrollment.revoked or enrollment.key not in (hostpools.KEY_PREFIX, key):
        raise Refused("forbidden", f"this token was for one host, {command.name}, and is spent")
    txn.put("enrollments", command.name, replace(enrollment, key=key))
    return Done(name=command.name)


def registering(txn: Txn, name: str) -> None:
    host = txn.state.pool_hosts.get(name)
    if host and host.state == "stopping":
        raise Refused("forbidden", f"{name} is being stopped")
    if host and host.state == "starting":
        _drop_token(txn, host)
        _save(txn, name, replace(host, state="up"))


@handler()
def retire(txn: Txn, command: commands.RetireHost) -> Done:
    state, name = txn.state, command.name
    host = _find(state, name, command.token)
    if host.state != command.was or state.used[name].attempts:
        raise Refused("stale", f"{name} has joined or got a job meanwhile")
    if worker := state.workers.get(name):
        give_up_on(txn, worker)
        txn.put("workers", name, None)
    _drop_token(txn, host)
    txn.put("enrollments", name, Enrollment(name, hostpools.KEY_PREFIX, pooled=replace(host, state="stopping")))
    return Done(name=name)


@handler()
def forget(txn: Txn, command: commands.ForgetHost) -> Done:
    if _find(txn.state, command.name, command.token).state != "stopping":
        raise Refused("conflict", f"{command.name} is not being stopped")
    txn.put("enrollments", command.name, None)
    return Done(name=command.name)


def follow_config(txn: Txn, config: Config) -> None:
    """Each host keeps the last `stop` that its pool had, since the pool may leave the config before the host goes."""
    for name, host in sorted(txn.state.pool_hosts.items()):
        pool = config.pools.get(hostpools.pool_name(name))
        if pool and (pool.stop, pool.stop_timeout) != (host.stop, host.stop_timeout):
            _save(txn, name, replace(host, stop=pool.stop, stop_timeout=pool.stop_timeout))


def _find(state: State, name: str, token: str) -> PoolHost:
    host = state.pool_hosts.get(name)
    if host is None or host.token != token:
        raise Refused("not_found", f"{name} has been stopped")
    return host


def _save(txn: Txn, name: str, host: PoolHost) -> None:
    txn.put("enrollments", name, replace(txn.state.enrollments[name], pooled=host))


def _drop_token(txn: Txn, host: PoolHost) -> None:
    if host.token in txn.state.tokens:
        txn.put("tokens", host.token, None)
