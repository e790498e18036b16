"""The options of bsub and of `#BSUB` lines.

To LSF a time like `10:00` is hours and minutes, a bare `-M` is in kB, `-gpu num=` is for each host, and `-o` appends.
`-R` is our own request language, and passes through. The setting `wait` is a switch for the command that reads it.
"""

import re
import time

from hasched.model.errors import Invalid
from hasched.model.units import format_size, parse_moment, parse_signal, parse_size
from hasched.options.table import (
    IGNORED,
    MAIL_NOTE,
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
    job_ref,
    priority,
    refused,
    task_range,
    word_list,
)

_CONDITIONS = {"done": "done", "exit": "failed", "ended": "ended", "started": "started"}
_SUSPICIOUS_MB = 128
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
        return parse_moment(f"{date[0]:04}-{date[1]:02}-{date[2]:02}T{hour:02}:{minute:02}")
    noon = parse_moment("today 12:00", now)
    for ahead in range(_LEAP_CYCLE_DAYS):
        day = time.localtime(noon + ahead * _DAY)
        if list(day[3 - len(date) : 3]) == date:
            moment = parse_moment(f"{time.strftime('%Y-%m-%d', day)}T{hour:02}:{minute:02}")
            if moment > now - 60:
                return moment
    raise Invalid(f"there is no such day as in {text!r}")


def _name(text: str) -> Settings:
    found = re.fullmatch(r"([^\[]*)(\[.*\])(%[0-9]+)?", text)
    return {"name": found[1], "array": array_indexes(found[2] + (found[3] or ""))} if found else {"name": text}


def _memory(text: str) -> Settings:
    size = parse_size(text.removesuffix("!"), bare="K")
    if text.isdigit() and size < _SUSPICIOUS_MB:
        return {"mem_limit": size, WARNING: f"{text} is in kB, so {format_size(size)}; for megabytes write {text}MB"}
    return {"mem_limit": size}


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
    if unsupported := sorted(terms.keys() - {"mode", "j_exclusive", "mps", "aff"}):
        raise Invalid(f"{unsupported[0]} is not supported; use num and gmodel")
    usual = {"mode": "exclusive_process", "j_exclusive": "yes", "mps": "no"}
    if dropped := [f"{key}={value}" for key, value in terms.items() if usual.get(key) != value.lower()]:
        settings[WARNING] = f"{':'.join(dropped)} is ignored: the job gets whole GPUs, as they are set up"
    return settings


def _dependency(text: str) -> Settings:
    after = []
    for term in text.split("&&"):
        term = re.sub(r"""[\s"']""", "", term)
        found = re.fullmatch(r"\(*(?:(done|exit|ended|started)\()?([0-9]+)(?:\[([0-9]+|\*)\])?\)*", term)
        if not found:
            raise Invalid(f"{term!r} is not supported; join done(ID), exit(ID), ended(ID) and started(ID) with &&")
        job = f"{found[2]}_{found[3]}" if found[3] not in (None, "*") else found[2]
        after.append({"job": job_ref(job), "on": _CONDITIONS[found[1] or "done"], "each": found[3] == "*"})
    return {"after": after}


def _file(key: str, append: bool) -> Effect:
    def effect(text: str) -> Settings:
        path = f"{text}%J.{key.removeprefix('std')}" if text.endswith("/") else text
        return {key: path, f"append_{key}": append}

    return effect


_WORKING = [
    Option("-n MIN[,MAX]", "tasks", task_range),
    Option("-R REQUEST", "a resource request; may be repeated", lambda text: {"requests": [text]}, adds=True),
    Option("-M SIZE", "memory on each host, in kB without a unit; `rusage[mem]` goes before it", _memory),
    Option("-gpu TERMS", "`num=N[/task]`, on each host by default, and `gmodel=`", _gpu),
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
    Option("-w CONDITION", "`done`, `exit`, `ended` and `started` of job ids, joined by `&&`", _dependency),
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
]
_IGNORED = [
    Option("-u ADDRESS", MAIL_NOTE, field("mail_user"), treatment=IGNORED),
    Option("-B", MAIL_NOTE, fixed(mail_events=["BEGIN"]), adds=True, treatment=IGNORED),
    Option("-N", MAIL_NOTE, fixed(mail_events=["END"]), adds=True, treatment=IGNORED),
    Option("-Ne", MAIL_NOTE, fixed(mail_events=["FAIL"]), adds=True, treatment=IGNORED),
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
    *refused("use -Is", "-IS", "-XF", "-tty"),
    *refused("say what the job needs with -R", "-a NAME", "-app NAME", "-ext -extsched TEXT", "-alloc_flags FLAGS"),
    *refused("use -n with -R 'span[ptile=N]'", "-nnodes N"),
    *refused("there is one cluster, and its network's layout is not known", "-clusters NAMES", "-network SPEC"),
    *refused("do this in the script", "-E COMMAND", "-Ep COMMAND", "-f TRANSFER", "-is FILE", "-outdir FOLDER"),
    *refused("use -W and -b", "-t TIME"),
    *refused("use --retries in a #HASCHED line", "-Q CODES"),
    *refused("jobs are not checkpointed, moved or resized", "-k FOLDER", "-mig MINUTES", "-ar", "-rnc COMMAND"),
]
LSF = Dialect("#BSUB", "lsf", [*_WORKING, *_IGNORED, *_REFUSED])
