"""Every name in Slurm's manual pages is served, or refused by name."""

import tomllib
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from hasched.compat import columns, reports, words
from hasched.compat.slurm import sacct, sinfo, sprio, squeue, srun_options, steps
from hasched.model import given
from hasched.model.errors import Invalid
from hasched.model.jobs import Share
from hasched.model.launch import Assignment, Peer
from hasched.worker.keeper.launch import flavors, patterns
from tests.slurm.corpus import CASES

MANUAL = {
    command: {kind: text.split() for kind, text in lists.items()}
    for command, lists in tomllib.loads((Path(__file__).parent / "manual.toml").read_text()).items()
}
READ_ELSEWHERE = {"SLURM_TIME_FORMAT", "SLURM_UMASK", "SLURM_EXIT_ERROR", "SACCT_FORMAT"}
OF_SLURM_ITSELF = {"SLURM_CONF", "SLURM_CONF_OUT", "SLURM_DEBUG_FLAGS", "SLURM_STEP_KILLED_MSG_NODE_ID"}
READ_ELSEWHERE |= {
    "SLURM_JOB_ID",
    "SLURM_IMMEDIATE",
    "SALLOC_IMMEDIATE",
    "SLURM_EXIT_IMMEDIATE",
    "SLURM_DIST_PLANESIZE",
}
OF_SLURM_ITSELF |= {"PMI_FANOUT", "PMI_FANOUT_OFF_HOST", "PMI_TIME", "SLURM_PMI_KVS_NO_DUP_KEYS", "SLURM_TEST_EXEC"}
OF_SLURM_ITSELF |= {"SLURM_SRUN_REDUCE_TASK_EXIT_MSG", "SLURM_WAIT4SWITCH", "SALLOC_WAIT4SWITCH"}
"""They tune how Slurm works or words its messages, and change no result."""
LENGTHS = {"SLURM_BITSTR_LEN", "SLURM_TOPO_LEN"}
"""Nothing is cut short here."""
WITHOUT_EFFECT = {"ALL", "CTLD", "FEDERATION", "FUTURE", "HURRY", "LOCAL", "PRIORITY", "SIBLING"}
"""The options of these names are accepted, and change nothing."""
NEVER_SET = {"SLURM_CONTAINER", "SLURM_GPUS_PER_SOCKET", "SLURM_HET_SIZE", "SLURM_SHARDS_ON_NODE"}
"""Their options are refused."""
NEVER_SET |= {"SLURM_GPU_FREQ", "SLURM_PROFILE", *(name for name in MANUAL["sbatch"]["sets"] if "MEM_BIND" in name)}
"""Theirs are ignored, with a warning."""


def module(command):
    if command == "srun":
        return SimpleNamespace(_LINE=srun_options.LINE, VARIABLES=srun_options.VARIABLES)
    return import_module(f"hasched.compat.slurm.{command}")


@pytest.mark.parametrize("command", MANUAL)
def test_every_option_is_known(command):
    known = {name for option in module(command)._LINE.dialect.options for name in option.names}
    assert set(MANUAL[command]["options"]) - known == set()


@pytest.mark.parametrize("command", MANUAL)
def test_every_variable_is_read(command):
    read = getattr(module(command), "VARIABLES", {})
    unread = set(MANUAL[command]["variables"]) - read.keys() - READ_ELSEWHERE - OF_SLURM_ITSELF - LENGTHS
    assert {name for name in unread if name.partition("_")[2] not in WITHOUT_EFFECT} == set()
    assert set(read.values()) <= {name for option in module(command)._LINE.dialect.options for name in option.names}


def test_every_variable_of_a_job_is_set():
    of_the_script = {"SLURM_GTIDS", "SLURM_TASK_PID", "SLURM_EXPORT_ENV"}
    assert set(MANUAL["sbatch"]["sets"]) - flavors.SLURM.keys() - given.VARIABLES - of_the_script == NEVER_SET


def test_every_file_pattern_is_filled():
    share = Share("n1", 1, 1)
    job = Assignment(
        job=42,
        attempt=1,
        user="ann",
        command=("a",),
        share=share,
        peers=(Peer("n1", 1, 1),),
        journal="",
        epoch=1,
        flavor="slurm",
    )
    filled = {letter: patterns.expand(f"%{letter}", job, 0) for letter in MANUAL["sbatch"]["patterns"]}
    assert filled == dict(zip("%AaJjNnstux", "% 42 4294967294 42 42 n1 0 batch 0 ann a".split(), strict=True))  # noqa: SIM905
    assert patterns.expand(r"a\%j-%j\\", job, 0) == "a%j-%j\\"


@pytest.mark.parametrize("command", [squeue, sinfo])
def test_every_column_is_served(command):
    lists = MANUAL[command.__name__.rpartition(".")[2]]
    assert len(columns.by_letters("".join(f"%{each}" for each in lists["letters"]), command.FIELDS)) == len(
        lists["letters"]
    )
    names = set(lists["fields"]) - {"All"} - (steps.QUEUE_FIELDS.keys() if command is squeue else set())
    assert len(columns.by_names(",".join(names), command.FIELDS)) == len(names)


def test_every_field_of_sacct_is_served():
    names = MANUAL["sacct"]["fields"]
    assert [column.field.title for column in reports.columns(names, sacct.FIELDS)] == names


def test_the_factors_that_sprio_lacks_are_refused():
    for letter in set(MANUAL["sprio"]["letters"]) - {each.letter for each in sprio.FIELDS.values()}:
        with pytest.raises(Invalid, match=f"%{letter} is not a field"):
            columns.by_letters(f"%{letter}", sprio.FIELDS)


def test_every_state_can_be_asked_for():
    named = MANUAL["squeue"]["states"] + MANUAL["sacct"]["states"]
    assert words.parse_states(",".join(named)) == [name for name in named[1::2] for _ in range(2)]
    assert len(sinfo._parse_states(",".join(MANUAL["sinfo"]["states"]))) == len(MANUAL["sinfo"]["states"])


def test_the_docs_list_the_cases_that_differ():
    rows = "".join(f"| `{name}` | {case['differs']} |\n" for name, case in CASES.items() if "differs" in case)
    page = (Path(__file__).parents[2] / "docs" / "users/compat.md").read_text()
    assert f"| Case | Why |\n|---|---|\n{rows}\n" in page
    assert f"runs {len(CASES)} shell cases" in page
