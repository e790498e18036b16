"""hasched's own job options: those of `submit`, `run` and `update`, and of `#HASCHED` lines in a script."""

import re

from hasched.model.errors import Invalid
from hasched.model.hostnames import host_words
from hasched.model.units import parse_duration, parse_moment, parse_signal, parse_size
from hasched.options import containers
from hasched.options.table import (
    WARNING,
    Dialect,
    Effect,
    Option,
    Settings,
    amount,
    array_indexes,
    count,
    field,
    fixed,
    job_ref,
    one_of,
    priority,
    task_range,
    variable,
    whole,
    word_list,
)

signal_target = one_of("all", "main", "steps")


def _length(key: str, noun: str, text: str) -> Settings:
    if text.lower() in ("none", "unlimited"):
        return {key: None}
    seconds = parse_duration(text, bare=60)
    if not seconds:
        raise Invalid(f"{noun} must be above zero; for none, write 'none'")
    if text.replace(".", "").isdigit():
        return {key: seconds, WARNING: f"{text} is taken as minutes; write {text}m or {text}s"}
    return {key: seconds}


def _time_limit(text: str) -> Settings:
    return _length("time_limit", "a time limit", text)


def _estimate(text: str) -> Settings:
    return _length("estimate", "an estimate", text)


def _warning(text: str) -> Settings:
    rest, _, target = text.partition("/")
    name, _, before = rest.partition("@")
    return {
        "signal": parse_signal(name),
        "before": parse_duration(before or "60"),
        "to": signal_target(target or "all"),
    }


def _after(on: str, each: bool = False) -> Effect:
    def effect(text: str) -> Settings:
        # An empty value is what `--after "$id"` gives when the earlier submission failed.
        return {"after": [{"job": job_ref(word), "on": on, "each": each} for word in word_list(text) or [text]]}

    return effect


def _umask(text: str) -> int:
    if not re.fullmatch(r"0?[0-7]{1,3}", text):
        raise Invalid(f"{text!r} is not an octal mask like 022")
    return int(text, 8)


def _host_memory(text: str) -> int:
    return 0 if text.lower() == "all" else parse_size(text)


def _factor(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,6})?", text) or not 1 < float(text) <= 100:
        raise Invalid(f"{text!r} is not a number above 1 and up to 100, like 2 or 1.5")
    return float(text)


def _key(text: str) -> str:
    if not text:
        raise Invalid("the key is empty")
    return text


SECTIONS = {
    "size": [
        Option("-n --tasks MIN[,MAX]", "tasks: start once MIN fit, and take up to MAX (default 1)", task_range),
        Option("-c --cpus N", "CPUs for each task", field("cpus", count)),
        Option("--mem SIZE", "memory for each task, like 512M or 4G", field("mem_mb", parse_size)),
        Option("--gpus N", "GPUs for each task", field("gpus", amount)),
        Option("-N --hosts N", "the number of hosts", field("hosts", count)),
        Option("--tasks-per-host N", "tasks on each host", field("tasks_per_host", count)),
        Option("--mem-per-host SIZE", "memory on each host, or 'all'", field("mem_per_host_mb", _host_memory)),
        Option("--mem-limit SIZE", "lets it borrow beyond its memory, up to this on each host", field("mem_limit")),
        Option("--gpus-per-host N", "GPUs on each host", field("gpus_per_host", amount)),
        Option("--gpu-percent N", "take this share of each GPU's compute", field("gpu_percent", whole(1, 100))),
        Option("--gpu-mem SIZE", "take this much of each GPU's memory", field("gpu_mem_mb", parse_size)),
        Option("--exclusive", "take whole hosts", fixed(exclusive=True)),
    ],
    "placement": [
        Option("-R --request TEXT", "like 'select[ssd] span[hosts=1]'", lambda text: {"requests": [text]}, adds=True),
        Option("--gpu-model NAMES", "GPUs of any of these models", field("gpu_models", word_list), adds=True),
        Option("--only-hosts HOSTS", "choose among these, like n[01-08]", field("only_hosts", host_words), adds=True),
        Option("--include-hosts HOSTS", "hosts that must take part", field("include_hosts", host_words), adds=True),
        Option("--exclude-hosts HOSTS", "hosts to avoid", field("exclude_hosts", host_words), adds=True),
        Option("--host-policy CHAIN", "how to choose hosts, like spread", field("host_policy")),
        Option("--gpu-policy CHAIN", "how to choose GPUs, like numa,binpack", field("gpu_policy")),
        Option("--exclusion-group NAME", "keep apart from the jobs of this group", field("exclusion_group")),
        Option("--exclusion-scope host|gpu", "what it never shares", field("exclusion_scope", one_of("host", "gpu"))),
        Option("--reservation NAME", "run in this reservation", field("reservation")),
    ],
    "order and time": [
        Option("-q --queue QUEUE", "a list means the first that admits the job", field("queue")),
        Option("-P --project PROJECT", "the project to charge", field("project")),
        Option("--qos NAME", "a queue and priority that the config names", field("qos")),
        Option("--priority N", "higher goes first", field("priority", priority)),
        Option("-t --time DURATION", "the time limit, like 90m, 1h30m or 2d", _time_limit),
        Option("--estimate DURATION", "your guess at the run time; it never ends the job", _estimate),
        Option("--warn SIGNAL[@DURATION][/TO]", "a signal before the limit, like USR1@5m", field("warning", _warning)),
        Option("--begin TIME", "not before, like 18:00, now+2h or 2031-05-04", field("begin", parse_moment)),
        Option("--hold", "submit it held", fixed(hold=True)),
        Option("--array INDEXES", "like 1-100 or 0-1000:10; %5 runs five at a time", field("array", array_indexes)),
        Option("--after IDS", "once these jobs have ended done", _after("done"), adds=True),
        Option("--after-failed IDS", "once they have run, and ended in any other way", _after("failed"), adds=True),
        Option("--after-any IDS", "once they have ended", _after("ended"), adds=True),
        Option("--after-started IDS", "once they have started", _after("started"), adds=True),
        Option(
            "--after-each IDS", "each element once its twin in these arrays is done", _after("done", True), adds=True
        ),
        Option("--singleton", "once your earlier jobs of this name have ended", fixed(singleton=True)),
    ],
    "running": [
        Option("-J --name NAME", "the job's name", field("name")),
        Option("--comment TEXT", "a note kept with the job", field("comment")),
        Option(
            "--launch once|each|mpi",
            "run on the first host, once for each task, or through MPI",
            field("launch", one_of("once", "each", "mpi")),
        ),
        Option("--retries N", "further attempts after one that failed", field("retries", whole(0, 100))),
        Option("--grow FACTOR", "a retry gets so many times the memory or time that ran out", field("grow", _factor)),
        Option(
            "--on-lost fail|requeue|fence",
            "what happens when its host is lost (default fail)",
            field("on_lost", one_of("fail", "requeue", "fence")),
        ),
        Option("--chdir FOLDER", "run there; the job fails where it is missing", field("chdir")),
        Option("-i --input FILE", "read standard input from this file", field("stdin")),
        Option("-o --output FILE", "write output there; %j is the id, %a the array index", field("stdout")),
        Option("-e --error FILE", "write standard error there", field("stderr")),
        Option("--append", "add to those files", fixed(append=True)),
        Option("--env NAME[=VALUE]", "set a variable", lambda text: {"variables": [variable(text)]}, adds=True),
        Option("--no-env", "pass on only the variables of --env", fixed(inherit_env=False)),
        Option("--umask MASK", "in place of your own", field("umask", _umask)),
        Option("--flavor slurm|lsf", "also set that scheduler's variables", field("flavor", one_of("slurm", "lsf"))),
        Option("--mail-user ADDRESS", "where mail goes; by default to you", field("mail_user")),
        Option("--mail-type EVENTS", "when to mail, as in BEGIN,END,FAIL,TIME_LIMIT_80", field("mail_type")),
    ],
    "container": containers.OPTIONS,
}
SUBMISSION = [
    Option(
        "--key KEY", "repeating the submission with this key, within a day, makes no second job", field("key", _key)
    ),
    Option("--strict", "refuse a job that no known host could ever fit", fixed(strict=True)),
    Option("--user USER", "submit for this user, with only the variables of --env (admins)", field("user")),
    Option("--dry-run", "print the job as it was understood, and submit nothing", fixed(dry_run=True)),
]
NATIVE = Dialect("#HASCHED", "", [option for section in SECTIONS.values() for option in section])
