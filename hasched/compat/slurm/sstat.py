"""`sstat`: what the steps of running jobs have used so far."""

from hasched.client.jobs import LIVE
from hasched.compat import reports
from hasched.compat.columns import print_lines
from hasched.compat.line import CommandLine, UsageError, complain, connect, listed
from hasched.compat.listing import ListedJob, fetch
from hasched.compat.slurm import steps
from hasched.compat.slurm.sacct_fields import FIELDS as ACCOUNTED
from hasched.options.table import Option, fixed, refused, word_list

_NAMES = """
JobID MaxVMSize MaxVMSizeNode MaxVMSizeTask AveVMSize MaxRSS MaxRSSNode MaxRSSTask AveRSS MaxPages MaxPagesNode
MaxPagesTask AvePages MinCPU MinCPUNode MinCPUTask AveCPU NTasks AveCPUFreq ReqCPUFreqMin ReqCPUFreqMax ReqCPUFreqGov
ConsumedEnergy MaxDiskRead MaxDiskReadNode MaxDiskReadTask AveDiskRead MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask
AveDiskWrite TRESUsageInAve TRESUsageInMax TRESUsageInMaxNode TRESUsageInMaxTask TRESUsageInMin TRESUsageInMinNode
TRESUsageInMinTask TRESUsageInTot TRESUsageOutAve TRESUsageOutMax TRESUsageOutMaxNode TRESUsageOutMaxTask
TRESUsageOutMin TRESUsageOutMinNode TRESUsageOutMinTask TRESUsageOutTot
"""
_DEFAULT = _NAMES.split()
FIELDS = {name: ACCOUNTED[name] for name in sorted([*_DEFAULT, "NodeList", "ReqCPUFreq", "ConsumedEnergyRaw"])}

OPTIONS = [
    listed("-j --jobs IDS", "jobs, or steps like `42.0` and `42.batch`", "refs", steps.step_refs),
    Option("-a --allsteps", "every step, and not only the lowest", fixed(every=True)),
    listed("-o --format --fields FIELDS", "columns, like `JobID,MaxRSS%20`", "fields", word_list),
    Option("-e --helpformat", "lists the fields", fixed(list_fields=True)),
    *reports.OPTIONS,
    Option("--noconvert -v --verbose", "accepted: sizes are in `K`"),
    *refused("use 'srun --jobid ID --overlap ps'", "-i --pidformat"),
]
_LINE = CommandLine("sstat [OPTIONS] [ID...]", "sstat -a -j 42 -o JobID,AveCPU,MaxRSS", OPTIONS, mixed=True)


def sstat(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    settings = layer.settings
    if settings.get("list_fields"):
        print_lines(FIELDS)
        return 0
    if not (refs := settings.get("refs", []) + steps.step_refs(" ".join(given))):
        raise UsageError("You need to give me a job to get stats for: -j ID")
    columns = reports.columns(settings.get("fields") or _DEFAULT, FIELDS)
    with connect() as transport:
        jobs = fetch(transport, {"state": LIVE}, list(dict.fromkeys(job for job, _ in refs)), fold=False)
        steps.load_steps("sstat", transport, jobs, usage=True)
        running, rows, code = steps.running_steps(jobs), list[ListedJob](), 0
        for ref in refs:
            named = [step for step in running if steps.is_named(step, [ref])]
            lowest = {step.row["id"]: step for step in reversed(named)}
            rows += named if settings.get("every") else reversed(lowest.values())
            if not named:
                complain("sstat", f"no steps running for job {'.'.join(filter(None, map(str, ref)))}")
                code = 1
        reports.print_report(columns, rows, settings)
    return code
