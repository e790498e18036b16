"""`hasched soak`: each suite is imported only when it is asked for."""

from importlib import import_module

from hasched.cli.parsing import run_action

EXAMPLE = """\
hasched soak sequential --only leader-kill
hasched soak chaos --seed 1 --duration 5m
hasched soak sim --seed 1"""


def main(argv: list[str]) -> int:
    return run_action("soak", {"sequential": _sequential, "chaos": _chaos, "sim": _sim}, argv, EXAMPLE)


def _sequential(argv: list[str]) -> int:
    """real processes, one named fault at a time"""
    return _run("sequential", argv)


def _chaos(argv: list[str]) -> int:
    """real processes, overlapping random faults under a mixed load"""
    return _run("chaos", argv)


def _sim(argv: list[str]) -> int:
    """a whole cluster in one process, on a virtual clock, network and disk"""
    return _run("sim.cli", argv)


def _run(module: str, argv: list[str]) -> int:
    return int(import_module(f"hasched_soak.{module}").main(argv))
