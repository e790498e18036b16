"""The options of sbatch and of `#SBATCH` lines.

Slurm states memory and GPUs by host, CPU or GPU, and a time like `10:00` is minutes and seconds. The settings
`wrap`, `wait`, `parsable`, `quiet` and `dry_run` are switches for the command that reads them.
"""

import re

from hasched.model import rlimits
from hasched.model.errors import Invalid, nearest
from hasched.model.units import parse_moment, parse_signal, parse_size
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
    whole,
    word_list,
)

_CONDITIONS = {"afterok": "done", "afternotok": "failed", "afterany": "ended", "after": "started", "aftercorr": "done"}
_HOURS = {"midnight": "0:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"


def parse_time(text: str) -> float | None:
    """Seconds from `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`. None stands for no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    found = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text.strip())
    if not found:
        raise Invalid(f"{text!r} is not a time limit; write minutes, MM:SS, HH:MM:SS, D-HH or D-HH:MM:SS")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return (
        float(int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))) or None
    )


def _nodes(text: str) -> Settings:
    low, dash, high = text.partition("-")
    least, most = count(low), count(high if dash else low)
    if least > most:
        raise Invalid(f"the least number of hosts, {least}, is above the most, {most}")
    return {"hosts": least} | ({WARNING: f"the job gets {least} of {text} hosts"} if least < most else {})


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
            settings["gres"].append(f"rusage[{name}={amount(number)}/host]")
        else:
            raise Invalid(f"{item!r} is not supported; write gpu[:MODEL][:COUNT] once, and NAME[:COUNT] for the rest")
    return settings if text.lower() != "none" else settings | {"gpus_per_host": 0}


def _licenses(text: str) -> list[str]:
    found = [re.fullmatch(rf"({_NAME})(?:@[\w.-]+)?(?:[:*]([0-9]+))?", item) for item in word_list(text)]
    if not all(found):
        raise Invalid(f"{text!r} is not supported; write NAME[:COUNT], apart by commas")
    return [f"rusage[{item[1]}={count(item[2] or '1')}/job]" for item in found if item]


def _constraint(text: str) -> list[str]:
    if not re.fullmatch(r"[\w.&|,() -]*", text, re.ASCII):
        raise Invalid(f"{text!r} is not supported; join features with & and |, without counts or square brackets")
    expression = re.sub(r" *(&+|,) *", " && ", re.sub(r" *\|+ *", " || ", text))
    return [f"select[{expression}]"] if text.strip() else []


def _dependency(text: str) -> Settings:
    if "?" in text or "+" in text:
        raise Invalid(f"{text!r} is not supported: all dependencies must hold (no ?), and take no delay (no +)")
    settings: Settings = {"after": [], "singleton": False}
    for item in word_list(text):
        kind, *ids = (f"afterany:{item}" if item[0].isdigit() else item).split(":")
        if kind == "singleton" and not ids:
            settings["singleton"] = True
        elif kind not in _CONDITIONS:
            raise Invalid(f"{kind!r} is not supported; {nearest(kind, [*_CONDITIONS, 'singleton'])}")
        else:
            condition = {"on": _CONDITIONS[kind], "each": kind == "aftercorr"}
            settings["after"] += [{"job": job_ref(word.removesuffix("_*")), **condition} for word in ids or [""]]
    return settings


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


def _begin(text: str) -> float:
    if clock := re.fullmatch(r"(0?[1-9]|1[0-2])((?::[0-9]{2}){0,2}) ?([ap])m", text.lower()):
        text = f"{int(clock[1]) % 12 + 12 * (clock[3] == 'p')}{clock[2] or ':00'}"
    return parse_moment(_HOURS.get(text.lower(), text))


def _exclusive(text: str) -> Settings:
    if text:
        raise Invalid(f"={text} is not supported; --exclusive alone takes whole hosts")
    return {"exclusive": True}


def _distribution(text: str) -> Settings:
    first, _, within = text.partition(":")
    if first not in ("block", "*"):
        raise Invalid(f"{first!r} is not supported: ranks count up host by host, which is 'block'")
    return {WARNING: f"the part after the colon, {within}, is ignored"} if within else {}


def _hosts(text: str) -> list[str]:
    if "/" in text:
        raise Invalid("a file of hosts is not supported; list them, like n[01-04]")
    return host_list(text)


def _propagate(text: str) -> Settings:
    names = set(map(one_of("all", "none", *map(str.lower, rlimits.NAMES)), (text or "all").lower().split(",")))
    return {"propagate": tuple(name for name in rlimits.NAMES if names & {"all", name.lower()})}


def _export(text: str) -> Settings:
    words = re.findall(r"""(?:[^,"']|"[^"]*"|'[^']*'|["'])+""", text)
    return exports(re.sub(r"""^([^=]*=)(["'])(.*)\2$""", r"\1\3", word) for word in words or ["ALL"])


_WORKING = [
    Option("-n --ntasks N", "tasks", lambda text: {"tasks": count(text), "max_tasks": None}),
    Option("-N --nodes MIN[-MAX]", "hosts; of a range, MIN", _nodes),
    Option("--ntasks-per-node --tasks-per-node N", "tasks on each host", field("tasks_per_host", count)),
    Option("-c --cpus-per-task N", "CPUs for each task", field("cpus", count)),
    Option("--cpus-per-gpu N", "CPUs for each GPU", field("cpus_per_gpu", count)),
    Option("--mem SIZE", "memory on each host; 0 is all of it", field("mem_per_host_mb", parse_size)),
    Option("--mem-per-cpu SIZE", "memory for each CPU", field("mem_per_cpu", parse_size)),
    Option("--mem-per-gpu SIZE", "memory for each GPU", field("mem_per_gpu", parse_size)),
    Option("--gres LIST", "`gpu[:MODEL][:N]` and counted resources, on each host", _gres),
    Option("-G --gpus [MODEL:]N", "GPUs in all", _gpus("total_gpus")),
    Option("--gpus-per-node [MODEL:]N", "GPUs on each host", _gpus("gpus_per_host")),
    Option("--gpus-per-task [MODEL:]N", "GPUs for each task", _gpus("gpus")),
    Option("--ntasks-per-gpu N", "tasks for each GPU", field("tasks_per_gpu", count)),
    Option("-L --licenses LIST", "shared resources, as `NAME[:N]`", field("licenses", _licenses)),
    Option("-C --constraint TAGS", "host tags, joined by and, or and round brackets", field("constraint", _constraint)),
    Option("--exclusive [=user]", "whole hosts; refused with a value", _exclusive),
    Option("-w --nodelist HOSTS", "hosts that must take part", field("include_hosts", _hosts)),
    Option("-x --exclude HOSTS", "hosts to avoid", field("exclude_hosts", _hosts)),
    Option("-m --distribution block", "`block` only; any other is refused", _distribution),
    Option("--reservation NAME", "a reservation", field("reservation")),
    Option("-p --partition LIST", "the first of these queues that admits the job", field("queue")),
    Option("-A --account NAME", "the project", field("project")),
    Option("-q --qos NAME", "mapped by `[qos.NAME]` in the config", field("qos")),
    Option("--priority N", "the priority", field("priority", priority)),
    Option(
        "--nice [=N]", "lowers the priority, by 100 unless given", lambda text: {"priority": -priority(text or "100")}
    ),
    Option("-t --time TIME", "the time limit, to the second; `10:00` is ten minutes", field("time_limit", parse_time)),
    Option("--time-min TIME", "a guess at the run time; the job keeps its full limit", field("estimate", parse_time)),
    Option("--signal [B:]SIGNAL[@SECONDS]", "to the steps, or with `B:` to the script", field("warning", _signal)),
    Option("-b --begin TIME", "the begin time", field("begin", _begin)),
    Option("-H --hold", "submits it held", fixed(hold=True)),
    Option("-a --array INDEXES", "an array", field("array", array_indexes)),
    Option(
        "-d --dependency LIST", "`after`, `afterok`, `afternotok`, `afterany`, `aftercorr`, `singleton`", _dependency
    ),
    Option("--requeue", "runs again when its host is lost (the default)", fixed(on_lost="requeue")),
    Option("--no-requeue", "ends as lost instead", fixed(on_lost="fail")),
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
    Option("--export LIST", "`ALL`, `NONE`, `NAME` and `NAME=VALUE`", _export),
    Option("--propagate [=LIMITS]", "`ALL` (the default), `NONE`, or names such as `STACK,NOFILE`", _propagate),
    Option("--wrap COMMAND", "a shell line in place of a script", field("wrap")),
    Option("-W --wait", "waits for the job to end", fixed(wait=True)),
    Option("--parsable", "prints the id alone", fixed(parsable=True)),
    Option("-Q --quiet", "prints no remarks", fixed(quiet=True)),
    Option("--test-only", "submits nothing", fixed(dry_run=True)),
]
_IGNORED = [
    Option("--mail-type EVENTS", MAIL_NOTE, field("mail_type"), treatment=IGNORED),
    Option("--mail-user ADDRESS", MAIL_NOTE, field("mail_user"), treatment=IGNORED),
    *ignored(
        "tasks are not bound to threads, sockets or memory",
        *("--hint HINT", "--cpu-bind --cpu_bind HOW", "--mem-bind HOW", "--gpu-bind HOW", "--tres-bind HOW"),
        *("--threads-per-core N", "--ntasks-per-core N", "--gres-flags FLAGS"),
    ),
    *ignored("clock rates and power are left alone", "--cpu-freq RATE", "--gpu-freq RATE", "--power FLAGS"),
    *ignored("there is no such accounting", "--wckey KEY", "--profile WHAT", "--acctg-freq RATE", "--extra TEXT"),
    *ignored("there is one cluster", "-M --clusters --cluster NAMES"),
    *ignored("a job whose dependency can never be met is always cancelled", "--kill-on-invalid-dep WHETHER"),
    *ignored("it is a wish, and the job may run without it", "--prefer TAGS", "--switches N", "--use-min-nodes"),
    *ignored("jobs share hosts, but never CPUs", "-s --oversubscribe --share"),
    *ignored("a job starts on all its hosts and ends when one is lost", "--wait-all-nodes N", "-k --no-kill [=off]"),
    *ignored("jobs get the submitter's variables", "--get-user-env [=MODE]"),
    *ignored("there is nothing more to tell or to skip", "-v --verbose", "--ignore-pbs"),
]
_REFUSED = [
    *refused(
        "hosts are not chosen by sockets or cores; use -c, or -R 'affinity[core(N)]' in a #HASCHED line",
        *("--sockets-per-node N", "--cores-per-socket N", "--ntasks-per-socket N", "--gpus-per-socket N"),
        *("-B --extra-node-info SHAPE", "-S --core-spec N", "--thread-spec N", "--mincpus N"),
    ),
    *refused("the network's layout is not known", "--contiguous", "--network SPEC"),
    *refused("use -N, or --host-policy spread in a #HASCHED line", "--spread-job"),
    *refused("every task gets CPUs of its own", "-O --overcommit"),
    *refused(
        "define a counted resource and use --gres", "--tmp SIZE", "--tres-per-task LIST", "--bb SPEC", "--bbf FILE"
    ),
    *refused("use --nodelist or --constraint", "-F --nodefile FILE", "--batch TAGS", "--cluster-constraint TAGS"),
    *refused("use --time and --begin", "--deadline TIME"),
    *refused("use --export", "--export-file FILE"),
    *refused("a job runs as its submitter", "--uid USER", "--gid GROUP", "--mcs-label LABEL"),
    *refused(
        "hosts are used as they are", "--reboot", "--delay-boot TIME", "--container PATH", "--container-image NAME"
    ),
]
SLURM = Dialect("#SBATCH", "slurm", [*_WORKING, *_IGNORED, *_REFUSED], getopt=True)
