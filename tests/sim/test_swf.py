import codecs
import gzip
import os
import re
from pathlib import Path

import pytest


def record(number, submit, run, width, estimate, requested=None):
    requested = width if requested is None else requested
    return f"{number} {submit} -1 {run} {width} -1 -1 {requested} {estimate} -1 1 1 1 -1 -1 -1 -1 -1\n"


# Job 2 needs the whole machine at 100. Job 3 is short enough to go ahead of it, and job 4 is not.
JOBS = record(1, 0, 100, 3, 100) + record(2, 10, 50, 4, 60) + record(3, 20, 30, 1, 80) + record(4, 30, 500, 1, 200)
TRACE = "; Computer: none\n; MaxProcs: 4\n" + JOBS


def test_the_figures_of_a_small_trace(sim):
    result = sim.json(sim.file(TRACE))
    assert (result["jobs"], result["mean_wait"], result["makespan"]) == (4, (0 + 90 + 0 + 120) / 4, 350)
    assert result["mean_bounded_slowdown"] == pytest.approx((1 + 140 / 50 + 1 + 320 / 200) / 4)
    assert result["utilization"] == pytest.approx((300 + 200 + 30 + 200) / (4 * 350))
    assert sim.json(sim.file(TRACE), "--set", "scheduler.backfill=none")["mean_wait"] == (0 + 90 + 130 + 120) / 4


@pytest.mark.parametrize(
    "saved",
    [
        TRACE.replace("\n", "\r\n").encode(),
        TRACE.replace(" ", "\t").encode(),
        ("\n \n" + TRACE.replace("\n", " \n\n")).encode(),
        codecs.BOM_UTF8 + TRACE.encode(),
        TRACE.encode("utf-16"),
        gzip.compress(codecs.BOM_UTF8 + TRACE.encode()),
        ("; MaxProcs: 4 (two nodes)\n" + "".join(reversed(JOBS.splitlines(keepends=True)))).encode(),
        re.sub(r"(?m)^\d", lambda number: str(9 - int(number[0])), TRACE).encode(),
    ],
    ids=["crlf", "tabs", "blank lines", "bom", "utf-16", "gzip", "out of order", "numbered down"],
)
def test_a_trace_reads_the_same_however_it_was_saved(sim, saved):
    assert sim.json(sim.file(saved)) == sim.json(sim.file(TRACE))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("5 40 -1 10\n", "line 7: expected 18 numbers"),
        (record(5, "soon", 1, 1, 1), "line 7: field 2 is 'soon'"),
        (record(5, 1, "nan", 1, 1), "line 7: field 4 is 'nan'"),
        (record(5, 1, 1, 1.5, 1), "line 7: field 5 is '1.5', which is not a whole number"),
        (record(4, 1, 1, 1, 1), "line 7: job 4 appears twice"),
    ],
)
def test_a_bad_line_is_named_by_its_number(sim, line, message):
    assert message in sim.refusal(sim.file(TRACE + line))


def test_unusable_records_are_skipped_and_counted(sim):
    odd = (
        record(5, 0, 0, 1, 9)
        + record(6, 0, 9, -1, 9)
        + record(7, 900, 9, 1, -1)
        + record(8, 900, 9, 2, 9, requested=-1)
    )
    result = sim.json(sim.file(TRACE + odd))
    assert (result["jobs"], result["skipped"], len(result["warnings"])) == (5, 3, 3)
    assert sim.json(sim.file(TRACE + odd), "--exact-estimates")["jobs"] == 6


def test_the_machine_size_comes_from_the_header_or_the_flag(sim):
    assert "--cpus N" in sim.refusal(sim.file(JOBS))
    assert sim.json(sim.file(TRACE), "--cpus", 9)["mean_wait"] == 0
    assert sim.json(sim.file(JOBS), "--cpus", 3)["waiting"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (bytes(range(256)), "is binary"), (gzip.compress(TRACE.encode())[:-9], "damaged gzip")],
)
def test_other_files_are_refused(sim, content, message):
    assert message in sim.refusal(sim.file(content))


def archived(name):
    path = Path(os.environ.get("HASCHED_TEST_DATA", "."), name)
    if not path.exists():
        pytest.skip(f"{name} is not in $HASCHED_TEST_DATA")
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backfill", "wait", "slowdown"), [("none", 353_776, 6815), ("easy", 6837, 92.58), ("sjbf", 5904, 69.41)]
)
def test_the_kth_trace_gives_the_known_figures(sim, backfill, wait, slowdown):
    result = sim.json(archived("KTH-SP2-filtered.swf"), "--set", f"scheduler.backfill={backfill}")
    assert result["jobs"] == result["ended"] == 28_481
    assert result["mean_wait"] == pytest.approx(wait, rel=0.01)
    assert result["mean_bounded_slowdown"] == pytest.approx(slowdown, rel=0.01)


def test_the_nasa_trace_is_read_and_has_no_estimates(sim):
    result = sim.json(archived("NASA-iPSC-1993-3.1-cln.swf.gz"))
    assert (result["jobs"], result["skipped"]) == (0, 18_239)
