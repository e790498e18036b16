"""`sbcast`, which copies a file to every host of a job, and `sattach`, which has no counterpart."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

from hasched.client.streams import MAX_CHUNK, RemoteStep
from hasched.compat.line import CommandLine, UsageError, complain, connect
from hasched.console.attach import job_transport, live_placement
from hasched.model.errors import Invalid
from hasched.options.table import Option, field, fixed, job_ref, refused

HOSTS_AT_ONCE = 16

# The file appears whole or not at all, also where several hosts share its folder.
_RECEIVE = """
to=$1 mode=$2 size=$3 stamp=$4 force=$5
if [ -e "$to" ] && [ -z "$force" ]; then echo "$to exists; use --force" >&2; exit 1; fi
[ "$size" ] || exit 0
part=$(mktemp -- "$to.XXXXXX") || exit
trap 'rm -f -- "$part"' EXIT
cat > "$part" && [ "$(wc -c < "$part")" -eq "$size" ] && chmod "$mode" "$part" || exit
[ -z "$stamp" ] || touch -d "@$stamp" -- "$part"
mv -fT -- "$part" "$to"
"""
OPTIONS = [
    Option("-f --force", "replaces a file that is there", fixed(force=True)),
    Option("-p --preserve", "keeps the time of the last change", fixed(preserve=True)),
    Option("-j --jobid ID", "to this job's hosts", field("job", job_ref)),
    *(Option(usage, "accepted") for usage in ("-C --compress [=TYPE]", "-F --fanout N", "-s --size SIZE")),
    *(Option(usage, "accepted") for usage in ("-t --timeout SECONDS", "-v --verbose")),
    *refused("only the file is copied", "--send-libs [=YES]", "--exclude PATHS"),
]
VARIABLES = {"SBCAST_FORCE": "--force", "SBCAST_PRESERVE": "--preserve", "SBCAST_SEND_LIBS": "--send-libs"}
_LINE = CommandLine("sbcast [OPTIONS] SOURCE DEST", "sbcast input.dat /tmp/input.dat", OPTIONS, mixed=True)
_SATTACH = CommandLine("sattach ID.STEP", "srun --jobid 42 --overlap --pty bash", [])


def sbcast(argv: list[str]) -> int:
    layer, words = _LINE.read(argv)
    settings = _LINE.from_environment(VARIABLES).settings | layer.settings
    own = os.environ.get("HASCHED_JOB_ID", "")
    if len(words) != 2 or not (job := settings.get("job") or os.environ.get("SLURM_JOB_ID") or own):
        raise UsageError("give a source and a destination, inside a job or with --jobid")
    source, facts = words[0], os.stat(words[0])
    if not stat.S_ISREG(facts.st_mode):
        raise Invalid(f"{source} is not a regular file")
    target = os.path.abspath(words[1] + os.path.basename(source) * words[1].endswith("/"))
    with job_transport() if str(job) == own else connect() as transport:
        place = live_placement(transport, job, str(job) == own)

        def on_host(host: str, size: str, force: bool) -> str:
            """Without a size it only looks. Says what went wrong."""
            stamp = str(int(facts.st_mtime)) if settings.get("preserve") else ""
            values = [target, f"{stat.S_IMODE(facts.st_mode):o}", size, stamp, "1" * force]
            step = RemoteStep(transport, place["job"], place["attempt"], host)
            step.start(["/bin/sh", "-c", _RECEIVE, "sbcast", *values], input=bool(size), env={})
            with open(source, "rb") as file:
                while size and step.write(data := file.read(MAX_CHUNK), close=not data) and data:
                    pass
            said = b"".join(data for _, data in step.output()).decode(errors="replace").strip()
            return "" if step.exit_code == 0 else f"{host}: {said or step.reason or 'the file did not arrive whole'}"

        hosts = [share["host"] for share in place["hosts"]]
        with ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:
            looks = () if settings.get("force") else pool.map(lambda host: on_host(host, "", False), hosts)
            failures = list(filter(None, looks)) or list(
                filter(None, pool.map(lambda host: on_host(host, str(facts.st_size), True), hosts))
            )
    for failure in failures:
        complain("sbcast", failure)
    return int(bool(failures))


def sattach(argv: list[str]) -> int:
    _SATTACH.read(argv if {"-V", "--version", "-h", "--help", "--usage"} & {*argv[:1]} else [])
    raise Invalid("a step's output goes to its srun alone; enter the job with 'srun --jobid ID --overlap --pty bash'")
