"""The docs list the options that the code has. `python -m tests.compat.test_option_docs` prints the table."""

from itertools import groupby
from pathlib import Path

from hasched.compat.slurm import (
    sacct,
    sacctmgr,
    salloc,
    sbcast,
    scancel,
    scontrol,
    scrontab,
    sdiag,
    sinfo,
    sprio,
    squeue,
    sreport,
    srun_options,
    sshare,
    sstat,
)
from hasched.options.native import NATIVE, SUBMISSION
from hasched.options.slurm import SLURM

DOCS = Path(__file__).parents[2] / "docs"
TABLES = {
    "Slurm": SLURM.options,
    "srun": srun_options.OPTIONS,
    "salloc": salloc.SALLOC_OPTIONS,
    **{
        module.__name__.rpartition(".")[2]: module.OPTIONS
        for module in (squeue, sacct, sinfo, scancel, scontrol, sprio, sshare, sacctmgr, sreport, sdiag, sstat, sbcast)
    },
    "scrontab": scrontab.OPTIONS,
}


def option_table(tables=TABLES):
    rows = ["| Where | Option | Treatment | Notes |", "|---|---|---|---|"]
    for name, table in tables.items():
        for (treatment, note), options in groupby(table, lambda option: (option.treatment, option.note)):
            names = ", ".join(f"`{each}`" for option in options for each in option.names)
            rows.append(f"| {name} | {names} | {treatment} | {note} |")
    return "\n".join(rows)


def test_the_table_of_slurm_options_is_current():
    assert f"\n\n{option_table()}\n\n" in (DOCS / "users/compat.md").read_text() + "\n"


def test_every_option_of_our_own_is_documented():
    page = (DOCS / "users/jobs.md").read_text()
    names = [name for option in NATIVE.options + SUBMISSION for name in option.names]
    assert [name for name in names if f"`{name}`" not in page and f"`{name} " not in page] == []


if __name__ == "__main__":
    print(option_table())
