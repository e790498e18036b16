"""The options of bsub and of `#BSUB` lines.

To LSF a time like `10:00` is hours and minutes, `-gpu num=` is for each host, and `-o` appends.
`-R` is our own request language, and passes through. The setting `wait` is a switch for the command that reads it.
"""

import re
import time

from hasched.model.errors import Invalid
from hasched.model.units import parse_moment, parse_signal, parse_size
from hasched.options.table import (
    WARNING,
    Dialect,
    Effect,
    Option,
    Settings,
    amount,
    array_indexes,
    exports,
    field,
    fixed,
    host_list,
    ignored,
    priority,
    refused,
    task_range,
    word_list,
)

GPU_MEMORY = "select[gpu_mem>="
"""How the request that `gmem=` makes begins."""
_WHOLE_GPU = {"mode=exclusive_process", "j_exclusive=yes"}
_SHARED_GPU = {"mode=shared", "j_exclusive=no"}
_DAY = 86400
_LEAP_CYCLE_DAYS = 8 * 366


def parse_time(text: str) -> float:
    """Seconds from `[HOURS:]MINUTES`."""
    found = re.fullmatch(r"(?:([0-9]{1,6}):)?([0-9]{1,9})", text.strip())
    if not found or not (minutes := int(found[1] or 0) * 60 + int(found[2])):
        raise Invalid(f"{text!r} is not a time above zero; write MINUTES or HOURS:MINUTES")
    return minutes * 60.0


def parse_begin(text: str, now: float | None = None) -> float:
    """The next moment that fits `[[[YEAR:]MONTH:]DAY:]HOUR:MINUTE`."""
    if not re.fullmatch(r"[0-9]{1,4}(:[0-9]{1,2}){1,4}", text):
        raise Invalid(f"{text!r} is not [[[YEAR:]MONTH:]DAY:]HOUR:MINUTE")
    now = time.time() if now is None else now
    *date, hour, minute = map(int, text.split(":"))
    if len(date) == 3:
        return parse_moment(f"{date[0]:04}-{date[1]:02}-{date[2]:02}T{hour:02}:{minute:02}", now)
    noon = parse_moment("today 12:00", now)
    for ahead in range(_LEAP_CYCLE_DAYS):
        day = time.localtime(noon + ahead * _DAY)
        if list(day[3 - len(date) : 3]) == date:
            moment = parse_moment(f"{time.strftime('%Y-%m-%d', day)}T{hour:02}:{minute:02}", now - 60)
            if moment > now - 60:
                return moment
    raise Invalid(f"there is no such day as in {text!r}")


def _name(text: str) -> Settings:
    found = re.fullmatch(r"([^\[]*)(\[.*\])(%[0-9]+)?", text)
    return {"name": found[1], "array": array_indexes(found[2] + (found[3] or ""))} if found else {"name": text}


def _memory(text: str) -> Settings:
    """Only the cluster knows the unit of a bare number."""
    text = text.strip().removesuffix("!")
    parse_size(text.partition("/")[0])
    return {"mem_limit": text}


def _hosts(text: str) -> Settings:
    hosts = host_list(text)
    if any(host == "others" or set(host) & set("+!@") for host in hosts):
        raise Invalid(f"preferences among hosts, as in {text!r}, are not supported; list the hosts to choose from")
    return {"only_hosts": hosts}


def _gpu(text: str) -> Settings:
    terms = dict(term.strip().partition("=")[::2] for term in text.split(":") if term.strip() not in ("", "-"))
    number, _, per = terms.pop("num", "1").partition("/")
    if per not in ("", "host", "task"):
        raise Invalid(f"num={number}/{per} is not supported; write /host or /task")
    settings: Settings = {"gpus": 0, "gpus_per_host": 0, "gpus" if per == "task" else "gpus_per_host": amount(number)}
    if model := terms.pop("gmodel", ""):
        settings["gpu_models"] = [model]
    if unsupported := sorted(terms.keys() - {"gmem", "mode", "j_exclusive", "mps", "aff"}):
        raise Invalid(f"{unsupported[0]} is not supported; use num, gmodel and gmem")
    given = {f"{key}={value.lower()}" for key, value in terms.items() if key != "gmem"}
    obeyed = {*_WHOLE_GPU, "mps=no"}
    if "gmem" in terms:
        size, bare = parse_size(terms["gmem"]), terms["gmem"].strip()[-1] in "0123456789."
        if given & _SHARED_GPU and not given & _WHOLE_GPU and size and not bare:
            settings["gpu_mem_mb"], obeyed = size, obeyed | _SHARED_GPU
        else:
            settings["gres"] = [f"{GPU_MEMORY}{terms['gmem'] if bare else f'{size}MB'}]"]
    if dropped := sorted(given - obeyed):
        settings[WARNING] = f"{':'.join(dropped)} is ignored: the job gets whole GPUs, as they are set up"
    return settings


def _dependency(text: str) -> Settings:
    from hasched.options.conditions import parse_conditions

    return {"after": parse_conditions(text)}


def _file(key: str, append: bool) -> Effect:
    def effect(text: str) -> Settings:
        path = f"{text}%J.{key.removeprefix('std')}" if text.endswith("/") else text
        return {key: path, f"append_{key}": append}

    return effect


_WORKING = [
    Option("-n MIN[,MAX]", "tasks", task_range),
    Option("-R REQUEST", "a resource request; may be repeated", lambda text: {"requests": [text]}, adds=True),
    Option("-M SIZE", "the memory limit, which is also reserved unless `rusage[mem]` says otherwise", _memory),
    Option("-gpu TERMS", "`num=N[/task]`, on each host by default; `gmodel=`; `gmem=`", _gpu),
    Option("-x", "whole hosts", fixed(exclusive=True)),
    Option("-m HOSTS", "hosts or groups to choose from", _hosts),
    Option("-U NAME", "a reservation", field("reservation")),
    Option(
        "-q LIST", "the first of these queues that admits the job", lambda text: {"queue": ",".join(word_list(text))}
    ),
    Option("-P NAME", "the project", field("project")),
    Option("-sp N", "the priority", field("priority", priority)),
    Option("-W TIME", "the time limit; `10:00` is ten hours", field("time_limit", parse_time)),
    Option("-We TIME", "your guess at the run time; it never ends the job", field("estimate", parse_time)),
    Option("-wa SIGNAL", "a signal before the time limit", field("warning_signal", parse_signal)),
    Option("-wt TIME", "how long before", field("warning_before", parse_time)),
    Option("-b TIME", "the begin time", field("begin", parse_begin)),
    Option("-H", "submits it held", fixed(hold=True)),
    Option("-w CONDITION", "the jobs to wait for, like `done(42) && ended(fit)`", _dependency),
    Option("-r", "runs again when its host is lost", fixed(on_lost="requeue")),
    Option("-rn", "ends as lost instead (the default)", fixed(on_lost="fail")),
    Option("-J NAME", "the name, or an array, as in `name[1-9]%2`", _name),
    Option("-Jd TEXT", "the comment", field("comment")),
    Option("-cwd FOLDER", "the working folder", field("chdir")),
    Option("-i FILE", "standard input", field("stdin")),
    Option("-o FILE", "appends the output; without it the worker keeps the output", _file("stdout", True)),
    Option("-oo FILE", "overwrites", _file("stdout", False)),
    Option("-e FILE", "appends standard error", _file("stderr", True)),
    Option("-eo FILE", "overwrites", _file("stderr", False)),
    Option(
        "-env LIST", "`all`, `none`, `NAME` and `NAME=VALUE`", lambda text: exports(map(str.strip, text.split(",")))
    ),
    Option("-K", "waits for the job to end", fixed(wait=True)),
    Option("-u ADDRESS", "where mail goes; alone, it asks for `-N` unless there is an `-o`", field("mail_user")),
    Option("-B", "mail when the job starts", fixed(mail_events=["BEGIN"]), adds=True),
    Option("-N", "mail when it ends", fixed(mail_events=["END"]), adds=True),
    Option("-Ne", "mail if it fails", fixed(mail_events=["FAIL"]), adds=True),
]
_IGNORED = [
    *ignored("there is no such accounting", "-G GROUP", "-g GROUP", "-Lp PROJECT", "-sla CLASS"),
    *ignored("jobs get the submitter's variables and limits", "-L SHELL", "-ul"),
    *ignored(
        "only run time and memory are limited",
        *("-c TIME", "-C SIZE", "-D SIZE", "-F SIZE", "-S SIZE", "-v SIZE", "-p N", "-T N", "-hl"),
    ),
    *ignored("a job whose dependency can never be met is always cancelled", "-ti"),
    *ignored("a script is always copied at submission", "-Zs"),
]
_REFUSED = [
    *refused("only bsub's own command line can make a job interactive", "-I", "-Ip", "-Is"),
    *refused("use -Is", "-IS", "-ISp", "-ISs", "-IX", "-XF", "-tty"),
    *refused("say what the job needs with -R", "-a NAME", "-app NAME", "-ext -extsched TEXT", "-alloc_flags FLAGS"),
    *refused("use -m", "-hostfile FILE"),
    *refused("write the options in a script, and submit each job", "-pack FILE", "-jsdl -jsdl_strict -json -yaml FILE"),
    *refused("files are not staged", "-data FILES", "-datagrp GROUP", "-datachk", "-stage SPEC"),
    *refused(
        "hosts are used as they are",
        *("-csm Y", "-jsm Y", "-step_cgroup Y", "-core_isolation N", "-smt N", "-freq RATE", "-rcacct NAME"),
        *("-cn_cu TEXT", "-cn_mem SIZE", "-ln_mem SIZE", "-ln_slots N", "-jobaff TEXT"),
    ),
    *refused("a job waits until it can start, and nobody is told", "-ptl -eptl TIME", "-notify EVENTS"),
    *refused("use -wa and -wt", "-s SIGNAL"),
    *refused("use -n with -R 'span[ptile=N]'", "-nnodes N"),
    *refused("there is one cluster, and its network's layout is not known", "-clusters NAMES", "-network SPEC"),
    *refused("do this in the script", "-E COMMAND", "-Ep COMMAND", "-f TRANSFER", "-is FILE", "-outdir FOLDER"),
    *refused("use -W and -b", "-t TIME"),
    *refused("use --retries in a #HASCHED line", "-Q CODES"),
    *refused("jobs are not checkpointed, moved or resized", "-k FOLDER", "-mig MINUTES", "-ar", "-rnc COMMAND"),
]
LSF = Dialect("#BSUB", "lsf", [*_WORKING, *_IGNORED, *_REFUSED])
