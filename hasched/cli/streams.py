"""`hasched logs` and `hasched exec`, and the half of `hasched run` that follows the submission."""

from __future__ import annotations

import argparse
import os
import signal
import threading
from collections.abc import Callable

from hasched.cli.parsing import Parser, count, job_id
from hasched.client.jobs import ENDED
from hasched.client.requests import StepOptions
from hasched.client.streams import MAX_CHUNK, STREAMS, OutputChunk, RemoteStep, attempts, check_host, placement, readers
from hasched.client.submission import surroundings
from hasched.client.transport import Transport
from hasched.console.attach import (
    ENDING_SIGNALS,
    LAST_WORD_SECONDS,
    LOST_STEP,
    SHELL,
    follow,
    job_transport,
    live_placement,
    printers_of,
    remark_on_outage,
)
from hasched.console.terminal import Console, in_background, kept_terminal, remark, supervise, terminal_size
from hasched.model.errors import Invalid

_PASSED_SIGNALS = (*ENDING_SIGNALS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def logs(argv: list[str]) -> int:
    parser = Parser(
        "logs",
        "Prints a job's output: its stdout on standard output, and its stderr on standard error.",
        "hasched logs 42 -f\nhasched logs 42_7 --stderr --tail 20",
        json=True,
    )
    parser.add_argument("job", type=job_id, metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends, through requeues")
    only = parser.add_mutually_exclusive_group()
    for stream in STREAMS:
        help_text = f"only its {stream}, on standard output"
        only.add_argument(f"--{stream}", dest="only", action="store_const", const=stream, help=help_text)
    parser.add_argument("--attempt", type=count, metavar="N", help="this attempt instead of the last")
    parser.add_argument("--host", default="", help="only this host of the job")
    parser.add_argument("-n", "--tail", type=count, default=0, metavar="N", help="start N lines before the end")
    options = parser.parse_args(argv)
    with Transport() as transport:
        remark_on_outage(transport)
        return supervise(lambda: _print_logs(transport, options), {signal.SIGINT: _give_up})


def _give_up(_: signal.Signals) -> None:
    raise KeyboardInterrupt


def _print_logs(transport: Transport, options: argparse.Namespace) -> int:
    now = placement(transport, options.job, attempt=options.attempt)
    if not now["attempt"] and (now["state"] in ENDED or not options.follow):
        remark(f"job {now['job']} is {now['state']} and has no output" + (f": {now['reason']}" * bool(now["reason"])))
        return 0
    first = now["attempt"]
    for place in attempts(transport, now, first) if options.follow and not options.attempt else [now]:
        if place["attempt"] <= max(first, 1):
            check_host(place, options.host)
        else:
            remark(f"attempt {place['attempt']} of job {place['job']} has started")
        found = readers(transport, place, [options.only] if options.only else STREAMS, options.host)
        tail = options.tail if place["attempt"] == first else 0
        printers = printers_of(found, merged=options.json or bool(options.only), as_json=options.json, tail=tail)
        for printer in printers if tail else ():
            printer.reader.offset = -MAX_CHUNK
            printer.take(printer.reader.read())
        if options.follow:
            follow(printers)
            continue
        for printer in printers:
            for chunk in printer.reader.chunks():
                printer.take(chunk)
            printer.take(OutputChunk(b"", printer.reader.offset, 0))
    return 0


def exec_(argv: list[str]) -> int:
    parser = Parser(
        "exec",
        "Runs a command inside one of your running jobs, with its environment and limits, and exits with its code.",
        "hasched exec --job 42 -- nvidia-smi\nhasched exec --job 42 --pty\nhasched exec --host w2 -- hostname",
    )
    parser.add_argument("--job", type=job_id, metavar="ID", help="by default the job that this runs in")
    parser.add_argument("--host", default="", help="one of the job's hosts; by default this one, else its first")
    parser.add_argument("--pty", action="store_true", help="give it a terminal; the default command is your shell")
    parser.add_argument("-n", "--no-input", action="store_true", help="do not pass standard input on")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command and not options.pty:
        raise Invalid("nothing to run: give a command after --, or --pty for a shell")
    own = os.environ.get("HASCHED_JOB_ID", "")
    if not options.job and not own:
        raise Invalid("this is not inside a job; name one with --job ID")
    inside = str(options.job or own) == own
    with job_transport() if inside else Transport() as transport:
        remark_on_outage(transport)
        step = _locate(transport, options.job or own, options.host, inside)
        console = Console(pty=options.pty, with_input=not options.no_input)
        return _run_step(step, command or SHELL, _step_fields(options.pty, inside), console)


def _locate(transport: Transport, job: int | str, host: str, inside: bool) -> RemoteStep:
    place = live_placement(transport, job, inside)
    host = host or (os.environ.get("HASCHED_HOST", "") if inside else "")
    check_host(place, host)
    return RemoteStep(transport, place["job"], place["attempt"], host or place["hosts"][0]["host"])


def _step_fields(pty: bool, inside: bool) -> StepOptions:
    fields: StepOptions = {"input": True, "pty": pty}
    if inside:
        # What the job's script has exported or changed into goes along, as MPI launchers expect.
        around = surroundings()
        fields |= {"cwd": around["cwd"], "env": around["env"]}
    if pty:
        fields["rows"], fields["columns"] = terminal_size() or (24, 80)
        fields["extra_env"] = {"TERM": os.environ.get("TERM", "dumb")}
    return fields


def _run_step(step: RemoteStep, command: list[str], fields: StepOptions, console: Console) -> int:
    """Signals are passed on. A second one that ends processes kills the step, and is not waited for."""
    started, endings = threading.Event(), []

    def send(name: str) -> None:
        started.wait()
        step.send_signal(name)

    def pass_on(number: signal.Signals) -> None:
        endings.append(number in ENDING_SIGNALS)
        if sum(endings) > 1:
            raise KeyboardInterrupt
        in_background(lambda: send(number.name.removeprefix("SIG")))

    def work() -> None:
        step.start(command, **fields)
        started.set()
        console.converse(step)

    handlers: dict[signal.Signals, Callable[[signal.Signals], None]] = dict.fromkeys(_PASSED_SIGNALS, pass_on)
    try:
        with kept_terminal():
            supervise(work, handlers | {signal.SIGWINCH: console.resized})
    except (KeyboardInterrupt, OSError):
        in_background(lambda: send("KILL")).join(LAST_WORD_SECONDS)
        raise
    if step.reason:
        remark(step.reason)
    return LOST_STEP if step.exit_code is None else step.exit_code
