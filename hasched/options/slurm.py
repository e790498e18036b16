"""The options of sbatch and of `#SBATCH` lines.

Slurm states memory and GPUs by host, CPU or GPU, and a time like `10:00` is minutes and seconds. Counts that depend on
one another are settled in `slurm_shape`.
"""

from __future__ import annotations

import os
import re

from hasched.model import rlimits
from hasched.model.errors import Invalid, nearest
from hasched.model.mailtypes import TYPES, words_in
from hasched.model.units import parse_signal, parse_size
from hasched.options import containers
from hasched.options.slurm_times import parse_point, parse_time
from hasched.options.table import (
    GIVEN,
    IGNORED,
    WARNING,
    Dialect,
    Effect,
    Option,
    Settings,
    amount,
    array_indexes,
    count,
    exports,
    field,
    fixed,
    host_list,
    ignored,
    job_ref,
    one_of,
    priority,
    refused,
    variable,
    whole,
    word_list,
)

_CONDITIONS = {"afterok": "done", "afternotok": "failed", "afterany": "ended", "after": "started", "aftercorr": "done"}
_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
_FEATURE = r"[\w.:=+@/-]+"
_MAX_FILE = 1 << 20


def _kept(name: str, effect: Effect | None = None) -> Effect:
    return lambda text: (effect(text) if effect else {}) | {GIVEN: {name: text}}


def _time_limit(text: str) -> Settings:
    seconds = parse_time(text)
    return {"time_limit": seconds, "no_time_limit": seconds is None or None}


def _nodes(text: str) -> Settings:
    low, dash, high = text.partition("-")
    least, most = count(low), count(high if dash else low)
    if least > most:
        raise Invalid(f"the least number of hosts, {least}, is above the most, {most}")
    return {"hosts": least, "max_hosts": most if most > least else None}


def _nice(text: str) -> Settings:
    nice = priority(text or "100")
    return {"priority": -nice, GIVEN: {"nice": str(nice)}}


def _tmp(text: str) -> list[str]:
    return [f"select[tmp>={size}MB]"] if (size := parse_size(text)) else []


def _gres_amount(text: str) -> str:
    """From `M` up it is a size, and counts in MiB as every size does here."""
    if text[-1:] in ("k", "K"):
        return str(amount(text[:-1]) * 1024)
    return str(amount(text) if text[-1:].isdigit() else parse_size(text))


def _gpus(key: str) -> Effect:
    """For `[MODEL:]COUNT`."""

    def effect(text: str) -> Settings:
        if "," in text:
            raise Invalid("GPUs of several models in one job are not supported; name one")
        model, _, number = text.rpartition(":")
        return {key: amount(number), "gpu_models": [model] if model else []}

    return effect


def _gres(text: str) -> Settings:
    settings: Settings = {"gres": []}
    for item in word_list(text) if text.lower() != "none" else []:
        name, *rest = re.sub(r"^gres[:/]", "", item).split(":")
        # A model may be all digits, as in gpu:2080:1, so only the last part can be the count.
        number = rest.pop() if rest and (len(rest) > 1 or rest[-1].isdigit() or name.lower() != "gpu") else "1"
        if name.lower() == "gpu" and len(rest) <= 1 and "gpus_per_host" not in settings:
            settings |= {"gpus_per_host": amount(number), "gpu_models": rest}
        elif name.lower() != "gpu" and re.fullmatch(_NAME, name) and not rest:
            settings["gres"].append(f"rusage[{name}={_gres_amount(number)}/host]")
        else:
            raise Invalid(f"{item!r} is not supported; write gpu[:MODEL][:COUNT] once, and NAME[:COUNT] for the rest")
    return settings if text.lower() != "none" else settings | {"gpus_per_host": 0}


def _licenses(text: str) -> list[str]:
    found = [re.fullmatch(rf"({_NAME})(?:@[\w.-]+)?(?:[:*]([0-9]+))?", item) for item in word_list(text)]
    if not all(found):
        raise Invalid(f"{text!r} is not supported; write NAME[:COUNT], apart by commas")
    return [f"rusage[{item[1]}={count(item[2] or '1')}/job]" for item in found if item]


def _constraint(text: str) -> list[str]:
    def quoted(feature: re.Match[str]) -> str:
        return feature[0] if re.fullmatch(r"[\w.-]+", feature[0]) else f"'{feature[0]}'"

    if alike := re.fullmatch(rf"\[({_FEATURE}(?:\|{_FEATURE})*)\]", text, re.ASCII):
        return [" || ".join(f"{{select[{re.sub(_FEATURE, quoted, each)}]}}" for each in alike[1].split("|"))]
    if not re.fullmatch(r"[\w.:=+@/&|,() -]*", text, re.ASCII):
        raise Invalid(f"{text!r} is not supported; join features with & and |, without counts")
    expression = re.sub(r" *(&+|,) *", " && ", re.sub(r" *\|+ *", " || ", re.sub(_FEATURE, quoted, text)))
    return [f"select[{expression}]"] if text.strip() else []


def _dependency(text: str) -> Settings:
    either = "?" in text
    if "+" in text:
        raise Invalid(f"{text!r} is not supported: a dependency takes no delay (no +); use --begin")
    if either and re.search(",|singleton|aftercorr", text):
        raise Invalid(f"{text!r} is not supported: ? does not go with a comma, singleton or aftercorr")
    settings: Settings = {"after": [], "singleton": False}
    for item in word_list(text.replace("?", ",")):
        kind, *ids = (f"afterany:{item}" if item[0].isdigit() else item).split(":")
        if kind == "singleton" and not ids:
            settings["singleton"] = True
        elif kind not in _CONDITIONS:
            raise Invalid(f"{kind!r} is not supported; {nearest(kind, [*_CONDITIONS, 'singleton'])}")
        else:
            condition = {"on": _CONDITIONS[kind], "each": kind == "aftercorr"} | ({"group": 1} if either else {})
            settings["after"] += [{"job": job_ref(word.removesuffix("_*")), **condition} for word in ids or [""]]
    return settings


def _kill_on_invalid(text: str) -> Settings:
    if one_of("yes", "no")(text) == "yes":
        return {"unmet_is_cancel": True}
    return {"unmet_is_cancel": None, WARNING: "a job whose dependency can never be met is cancelled all the same"}


def _signal(text: str) -> Settings:
    found = re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]+))?", text, re.IGNORECASE)
    if not found:
        raise Invalid(f"{text!r} is not [B:]SIGNAL[@SECONDS]")
    before = max(whole(0, 65535)(found[3] or "60"), 1)
    return {
        "signal": parse_signal(found[2]),
        "before": before,
        "to": "main" if "B" in (found[1] or "").upper() else "steps",
    }


def _exclusive(text: str) -> Settings:
    if text and one_of("user", "mcs")(text):
        return {"exclusive": True, WARNING: f"={text} takes whole hosts, which your other jobs do not share either"}
    return {"exclusive": True}


def _distribution(text: str) -> Settings:
    if not re.fullmatch(
        r"(\*|block|cyclic|arbitrary|plane(=[0-9]+)?)(:(\*|block|f?cyclic)){0,2}(,(no)?pack)?", text.lower()
    ):
        raise Invalid(f"{text!r} is not known; write block, cyclic, arbitrary or plane=SIZE")
    return {}


def _read(path: str) -> bytes:
    """A number stands for an open descriptor."""
    try:
        with open(int(path) if path.isdecimal() and not os.path.exists(path) else path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
    except (OSError, OverflowError, ValueError) as error:
        raise Invalid(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > _MAX_FILE:
        raise Invalid(f"{path} is larger than {_MAX_FILE >> 20} MiB")
    return data


def host_file(path: str) -> list[str]:
    from hasched.model.text import decode_file

    if not (hosts := host_list(re.sub(r"#.*|\*[0-9]+", "", decode_file(_read(os.path.abspath(path)), path)))):
        raise Invalid(f"{path} names no host")
    return hosts


def hosts_or_file(text: str) -> list[str]:
    return host_file(text) if "/" in text else host_list(text)


def _export_file(path: str) -> Settings:
    from hasched.model.text import to_wire

    pairs = to_wire(os.fsdecode(_read(path))).split("\0")
    return {"inherit_env": False, "variables": [variable(pair) for pair in pairs if pair]}


def _mail_type(text: str) -> str:
    """As in Slurm, one known word is enough."""
    if text and set(words_in(text.upper())).isdisjoint(TYPES):
        raise Invalid(f"{text!r} is no mail type; {nearest(text.upper(), TYPES)}")
    return text


def _propagate(text: str) -> Settings:
    names = set(map(one_of("all", "none", *map(str.lower, rlimits.NAMES)), (text or "all").lower().split(",")))
    return {"propagate": tuple(name for name in rlimits.NAMES if names & {"all", name.lower()})}


def _export(text: str) -> Settings:
    words = re.findall(r"""(?:[^,"']|"[^"]*"|'[^']*'|["'])+""", text)
    settings = exports(re.sub(r"""^([^=]*=)(["'])(.*)\2$""", r"\1\3", word) for word in words or ["ALL"])
    return settings | {"exported": text}


_WORKING = [
    Option("-n --ntasks N", "tasks", lambda text: {"tasks": count(text), "max_tasks": None}),
    Option("-N --nodes MIN[-MAX]", "hosts; of a range, as many as are free", _nodes),
    Option("--use-min-nodes", "of a range, as few hosts as fit", fixed(fewest_hosts=True)),
    Option("--spread-job", "as many hosts as are free, up to one for each task", fixed(spread=True)),
    Option("--ntasks-per-node --tasks-per-node N", "tasks on each host", field("tasks_per_host", count)),
    Option("-c --cpus-per-task N", "CPUs for each task", field("cpus", count)),
    Option("--cpus-per-gpu N", "CPUs for each GPU", field("cpus_per_gpu", count)),
    Option("--mincpus N", "the least CPUs on each host", field("min_cpus", count)),
    Option("-O --overcommit", "the CPUs of one task on each host, for all its tasks", fixed(overcommit=True)),
    Option("--mem SIZE", "memory on each host; 0 is all of it", field("mem_per_host_mb", parse_size)),
    Option("--mem-per-cpu SIZE", "memory for each CPU", field("mem_per_cpu", parse_size)),
    Option("--mem-per-gpu SIZE", "memory for each GPU", field("mem_per_gpu", parse_size)),
    Option("--tmp SIZE", "hosts with this much free for `TMPDIR`", _kept("tmp", field("tmp", _tmp))),
    Option("--gres LIST", "`gpu[:MODEL][:N]` and counted resources, on each host", _kept("gres", _gres)),
    Option("-G --gpus [MODEL:]N", "GPUs in all", _kept("gpus", _gpus("total_gpus"))),
    Option("--gpus-per-node [MODEL:]N", "GPUs on each host", _kept("gpus-per-node", _gpus("gpus_per_host"))),
    Option("--gpus-per-task [MODEL:]N", "GPUs for each task", _kept("gpus-per-task", _gpus("gpus"))),
    Option("--ntasks-per-gpu N", "tasks for each GPU", field("tasks_per_gpu", count)),
    Option("-L --licenses LIST", "shared resources, as `NAME[:N]`", _kept("licenses", field("licenses", _licenses))),
    Option(
        "-C --constraint TAGS",
        "host tags, joined by and, or and brackets; refused with a count",
        _kept("constraint", field("constraint", _constraint)),
    ),
    Option("--exclusive [=user]", "whole hosts, with all their GPUs", _exclusive),
    Option(
        "-w --nodelist HOSTS", "hosts that must take part, or a file of them", field("include_hosts", hosts_or_file)
    ),
    Option("-F --nodefile FILE", "a file of hosts that must take part", field("include_hosts", host_file)),
    Option("-x --exclude HOSTS", "hosts to avoid", field("exclude_hosts", hosts_or_file)),
    Option("-m --distribution HOW", "handed on to the job's `srun`", _kept("distribution", _distribution)),
    Option("--gpu-bind HOW", "handed on to the job's `srun`", _kept("gpu-bind")),
    Option("--reservation NAME", "a reservation", field("reservation")),
    Option("-p --partition LIST", "the first of these queues that admits the job", field("queue")),
    Option("-A --account NAME", "the project", field("project")),
    Option("-q --qos NAME", "`normal`, or one that `[qos.NAME]` in the config maps", field("qos")),
    Option("-M --clusters --cluster NAMES", "there is one cluster; another name draws a warning", field("clusters")),
    Option("--priority N", "the priority", field("priority", priority)),
    Option("--nice [=N]", "lowers the priority, by 100 unless given", _nice),
    Option("-t --time TIME", "the time limit, rounded up to minutes; 0 is the most that the queue allows", _time_limit),
    Option("--time-min TIME", "a guess at the run time; the job keeps its full limit", field("estimate", parse_time)),
    Option("--signal [B:]SIGNAL[@SECONDS]", "to the steps, or with `B:` to the script", field("warning", _signal)),
    Option("-b --begin TIME", "the begin time", field("begin", parse_point)),
    Option("-H --hold", "submits it held", fixed(hold=True)),
    Option("-a --array INDEXES", "an array", field("array", array_indexes)),
    Option(
        "-d --dependency LIST",
        "`after`, `afterok`, `afternotok`, `afterany`, `aftercorr` and `singleton`, joined by `,` or `?`",
        _kept("dependency", _dependency),
    ),
    Option(
        "--kill-on-invalid-dep WHETHER",
        "with `yes`, the jobs behind it go on once a dependency has cancelled it",
        _kill_on_invalid,
    ),
    Option("--requeue", "runs again when its host is lost (the default)", fixed(on_lost="requeue")),
    Option(
        "--no-requeue",
        "never runs twice: not after a lost host, a preemption or `scontrol requeue`",
        fixed(on_lost="fail"),
    ),
    Option("-J --job-name NAME", "the name", field("name")),
    Option("--comment TEXT", "the comment", field("comment")),
    Option("-D --chdir --workdir FOLDER", "the working folder", field("chdir")),
    Option("-i --input FILE", "standard input", field("stdin")),
    Option("-o --output FILE", "by default `slurm-%j.out`, or `slurm-%A_%a.out`", field("stdout")),
    Option("-e --error FILE", "by default with the output", field("stderr")),
    Option(
        "--open-mode MODE",
        "`append` or `truncate`",
        field("append", lambda text: one_of("append", "truncate")(text) == "append"),
    ),
    Option("--export LIST", "`ALL`, `NONE`, `NAME` and `NAME=VALUE`; without `ALL`, over a login's variables", _export),
    Option("--export-file FILE", "variables, apart by NUL bytes", _export_file),
    Option("--get-user-env [=MODE]", "a login's variables, beneath your own", fixed(login_env=True)),
    Option("--propagate [=LIMITS]", "`ALL` (the default), `NONE`, or names such as `STACK,NOFILE`", _propagate),
    Option("--ignore-pbs", "does not read `#PBS` lines", fixed(ignore_pbs=True)),
    Option("--mail-user ADDRESS", "where mail goes; by default to you", field("mail_user")),
    Option("--mail-type EVENTS", "all of Slurm's; `STAGE_OUT` never happens", field("mail_type", _mail_type)),
    Option("--wrap COMMAND", "a shell line in place of a script", field("wrap")),
    Option("-W --wait", "waits for the job to end", fixed(wait=True)),
    Option("--parsable", "prints the id alone", fixed(parsable=True)),
    Option("-Q --quiet", "prints no remarks", fixed(quiet=True)),
    Option("--test-only", "submits nothing", fixed(dry_run=True)),
    Option("--wait-all-nodes N", "accepted: a job starts on all its hosts at once"),
    Option("-s --oversubscribe --share", "accepted: jobs share hosts, but never CPUs"),
    Option("-v --verbose", "accepted: there is no more to tell"),
]


def _ignored(reason: str, usage: str, effect: Effect | None = None, *moot: str) -> Option:
    return Option(usage, reason, effect, treatment=IGNORED, moot=moot)


_NO_THREADS = "a CPU is a hardware thread, and hosts are not chosen by sockets, cores or threads"
_IGNORED = [
    *ignored(_NO_THREADS, "--hint HINT", "-B --extra-node-info SHAPE"),
    _ignored(_NO_THREADS, "--threads-per-core N", _kept("threads-per-core")),
    _ignored(_NO_THREADS, "--ntasks-per-core N", _kept("ntasks-per-core")),
    _ignored(_NO_THREADS, "--ntasks-per-socket N", _kept("ntasks-per-socket")),
    _ignored(_NO_THREADS, "--sockets-per-node N", field("sockets", count)),
    _ignored(_NO_THREADS, "--cores-per-socket N", field("cores", count)),
    _ignored("only `srun` binds tasks to CPUs", "--cpu-bind --cpu_bind HOW", None, "none"),
    _ignored("memory and resources are not bound", "--mem-bind HOW", None, "none"),
    _ignored("memory and resources are not bound", "--gres-flags FLAGS", None, "disable-binding"),
    *ignored("memory and resources are not bound", "--tres-bind HOW"),
    *ignored("clock rates and power are left alone", "--cpu-freq RATE", "--gpu-freq RATE", "--power FLAGS"),
    _ignored("there is no such accounting", "--profile WHAT", None, "none"),
    *ignored("there is no such accounting", "--wckey KEY", "--acctg-freq RATE", "--extra TEXT"),
    *ignored("it is a wish, and the job may run without it", "--prefer TAGS"),
    *ignored("the network's layout is not known", "--switches N", "--contiguous"),
    *ignored("the job is not removed when it can no longer end in time", "--deadline TIME"),
    _ignored("a job ends when one of its hosts is lost", "-k --no-kill [=off]", None, "off"),
]
_REFUSED = [
    *refused(
        "hosts are not chosen by sockets or cores; use -c, or -R 'affinity[core(N)]' in a #HASCHED line",
        *("--gpus-per-socket N", "-S --core-spec N", "--thread-spec N"),
    ),
    *refused("the network's layout is not known", "--network SPEC"),
    *refused("define a counted resource and use --gres", "--tres-per-task LIST", "--bb SPEC", "--bbf FILE"),
    *refused("use --nodelist or --constraint", "--batch TAGS", "--cluster-constraint TAGS"),
    *refused("a job runs as its submitter", "--uid USER", "--gid GROUP", "--mcs-label LABEL"),
    *refused("hosts are used as they are", "--reboot", "--delay-boot TIME"),
]
SLURM = Dialect(
    "#SBATCH", "slurm", [*_WORKING, *containers.OPTIONS, *containers.OF_PYXIS, *_IGNORED, *_REFUSED], getopt=True
)
