"""`show` and `why`: all about one job, and what it waits for."""

import time
from collections.abc import Iterator

from msgspec.structs import fields

from hasched.cli import summary, views
from hasched.cli.output import print_fields, print_json, print_table, print_text
from hasched.cli.parsing import Parser, job_id
from hasched.client import routes
from hasched.client.answers import JobDetail, ScriptView, ShareView, StepRecord, SweepSummary, WhyView
from hasched.client.errors import Unavailable
from hasched.client.jobs import ENDED, LIVE, WAITING
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.jobs import JobSpec
from hasched.model.text import printable
from hasched.model.units import format_duration, format_size

_SAID_ELSEWHERE = ("name", "queue", "project", "array", "hold")


def show(argv: list[str]) -> int:
    parser = Parser(
        "show",
        "Show what a job asked for, where it ran, and its event log. An array is summed up.",
        "hasched show 42\nhasched show 42_7 --json",
        json=True,
    )
    parser.add_argument("id", type=job_id, metavar="ID", help="a job, or ID_INDEX for an element of an array")
    parser.add_argument("--script", action="store_true", help="print its script instead")
    parser.add_argument("--env", action="store_true", help="print its environment instead")
    args = parser.parse_args(argv)
    with Transport() as transport:
        if args.script or args.env:
            _print_private(routes.SCRIPT.at(args.id).call(transport), args.script, args.env, args.json)
            return 0
        job = _with_latest_use(transport, routes.JOB.at(args.id).call(transport))
        summed = summary.fetch(transport, job["id"]) if job["array"] else None
        if args.json:
            print_json({**job, "summary": summed} if summed else job)
        else:
            _print_job(job, _ask_why(transport, job), summed)
    return 0


def _with_latest_use(transport: Transport, job: JobDetail) -> JobDetail:
    if "used" in job and job["state"] in LIVE and not job["array"]:
        for latest in routes.STEPS.call(transport, query={"ids": [job["id"]], "usage": True})["jobs"]:
            job["steps"], job["used"] = latest["steps"], latest["used"]
    return job


def _ask_why(transport: Transport, job: JobDetail) -> WhyView | None:
    """A scheduler that is starting must not hide the rest."""
    try:
        return routes.WHY.at(job["id"]).call(transport, patience=0) if job["state"] in WAITING else None
    except Unavailable:
        return None


def why(argv: list[str]) -> int:
    parser = Parser(
        "why", "Say why a job waits, its place in the queue and when it may start.", "hasched why 42", json=True
    )
    parser.add_argument("id", type=job_id, metavar="ID")
    args = parser.parse_args(argv)
    with Transport() as transport:
        answer = routes.WHY.at(args.id).call(transport)
        if args.json:
            print_json(answer)
        elif answer["reason"]:
            print(printable(f"Job {args.id} is {answer['state']}: {answer['reason']['text']}"))
            print_fields([("code", answer["reason"]["code"]), *_outlook(answer)])
        else:
            job = routes.JOB.at(args.id).call(transport)
            detail = views.ending(job) if job["state"] in ENDED else job["allocation"] and f"on {views.hosts(job)}"
            print(printable(f"Job {args.id} is not waiting: it is {job['state']}" + (f" ({detail})" if detail else "")))
    return 0


def _outlook(answer: WhyView) -> Iterator[tuple[str, object]]:
    if answer["position"]:
        yield "place", f"{answer['position']} in queue {answer['queue']}"
    if order := answer.get("order"):
        yield "ordered by", order
    if start := answer["estimated_start"]:
        yield "estimated start", f"{views.moment(start)} (in {format_duration(max(start - time.time(), 0))})"


def _print_private(private: ScriptView, script: bool, env: bool, as_json: bool) -> None:
    if as_json:
        print_json(private)
        return
    if script:
        if private["script"] is None:
            raise Invalid("the job has no script: it was submitted as a command")
        print_text(private["script"])
    for name, value in sorted((private["env"] or {}).items()) if env else ():
        print(printable(f"{name}={value}"))


def _print_job(job: JobDetail, answer: WhyView | None, summed: SweepSummary | None) -> None:
    usual = {each.name: each.default for each in fields(JobSpec)}
    asked = {key: value for key, value in job["spec"].items() if key not in _SAID_ELSEWHERE and usual.get(key) != value}
    print_fields([*_facts(job, answer), *views.spec_fields(asked)])
    if job["allocation"]:
        print(f"\nAllocation of attempt {job['attempt']}:")
        print_table(("host", "tasks", "cpus", "mem", "gpus", "cores", "resources"), map(_share_row, job["allocation"]))
    if (steps := job.get("steps")) and (records := steps["records"]):
        print("\nSteps:" if len(records) == steps["count"] else f"\nSteps ({len(records)} of {steps['count']:,}):")
        titles = ("step", "name", "state", "exit", "hosts", "tasks", "cpus", "gpus", "run time", "cpu time", "peak mem")
        print_table(titles, (_step_row(job, each) for each in records))
    if summed:
        summary.print_summary(summed)
    print("\nEvents:")
    print_table(("", ""), ((views.moment(note["time"]), note["text"]) for note in job["story"]), header=False)


def _facts(job: JobDetail, answer: WhyView | None) -> Iterator[tuple[str, object]]:
    yield "job", f"{job['id']} (element {job['index']} of array {job['parent']})" if job["parent"] else job["id"]
    yield from ((key, job[key]) for key in ("name", "user", "queue", "project"))
    yield "line", job.get("entry")
    yield "state", views.state(job)
    if answer and answer["reason"]:
        yield "waiting", answer["reason"]["text"]
        yield from _outlook(answer)
    else:
        yield "result" if job["state"] in ENDED else "note", views.ending(job)
    if array := job["array"]:
        yield "array", f"{array['indexes']}: {views.counts(array['counts'])}"
    yield "waits for", views.dependencies(job["waits_for"])
    yield from ((key, views.moment(job[key])) for key in ("submitted", "started", "ended"))
    yield "run time", views.duration(job["elapsed"]) if job["started"] else ""
    yield from _use(job)
    read, written = job.get("read_rate", 0), job.get("write_rate", 0)
    yield "disk I/O", f"{read:g} MB/s read, {written:g} MB/s written" if read or written else ""


def _use(job: JobDetail) -> Iterator[tuple[str, object]]:
    """Each amount beside what the job has."""
    used = job.get("used")
    cpu, peak = (used["cpu_seconds"], used["peak_mem_mb"]) if used else (job["cpu_seconds"], job["peak_mem_mb"])
    had = job["elapsed"] * job["cpus"]
    yield "CPU time", views.duration(cpu or None) + (f" ({cpu / had:.0%} of {job['cpus']} CPUs)" if cpu and had else "")
    limit = max((share["mem_mb"] for share in job["allocation"]), default=0)
    where = " on one host" * (len(job["allocation"]) > 1)
    yield "memory", format_size(used["mem_mb"]) + " now" if used and used["mem_mb"] else ""
    part = f" ({peak / limit:.0%} of {format_size(limit)})" if limit else ""
    yield "peak memory", f"{format_size(peak)}{part}{where}" if peak else ""
    if used and used["gpu_percent"] is not None:
        yield "GPU use", f"{used['gpu_percent']:.0f}% of {job['gpus']} GPUs"
    yield "GPU memory", f"{format_size(used['gpu_mem_mb'])} at most on one GPU" if used and used["gpu_mem_mb"] else ""


def _step_row(job: JobDetail, step: StepRecord) -> list[object]:
    used, code = step["used"], 128 + step["signal"] if step["signal"] else step["exit_code"]
    return [
        *(f"{job['label']}.{step['number']}", step["name"], step["state"], "" if step["ended"] is None else code),
        *(step["hosts"], step["tasks"], step["cpus"], step["gpus"] or ""),
        views.duration(max((step["ended"] or time.time()) - step["started"], 0)),
        views.duration(used["cpu_seconds"]) if used else "",
        format_size(-(-used["peak_kb"] >> 10)) if used and used["peak_kb"] else "",
    ]


def _share_row(share: ShareView) -> list[object]:
    gpus = [f"{gpu['index']}" + (f"({gpu['percent']}%)" if gpu["percent"] < 100 else "") for gpu in share["gpus"]]
    amounts = [f"{name}={value:g}" for name, value in share["amounts"].items()]
    assured = f"{format_size(size)} assured" if (size := share.get("assured_mb")) else ""
    memory = format_size(share["mem_mb"]) if share["mem_mb"] else assured
    return [share["host"], share["tasks"], share["cpus"], memory, gpus, share["cores"], amounts]
