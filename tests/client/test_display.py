"""Results in a notebook: users' text stays text, and what is stored is bounded."""

import pickle
from html.parser import HTMLParser
from types import SimpleNamespace

import msgspec
import pytest

from hasched import Completed, Why
from hasched.client.display import Table
from hasched.client.records import changed_of, job_cells, job_of
from hasched.client.reports import printing_well, table
from hasched.controller.service.base import Caller
from hasched.controller.service.views import row
from hasched.model.jobs import Job, JobSpec

MARKUP = "<script>alert(1)</script>\x1b[2J"


def job(number=7, name="fit", **more):
    spec = JobSpec(command=("python", "fit me.py"), name=name, queue="normal", mem_mb=2048, **more)
    return job_of(msgspec.to_builtins(row(Job(number, "ann", spec, "held", 1000.0), Caller("ann", "user"), 2000.0)))


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def results(text):
    return [
        job(name=text, comment=text),
        Table([job(name=text)] * 5000, job_cells),
        table([{"name": text, "tags": [text] * 500, "jobs": {text: 1}}] * 5000, "name tags jobs"),
        printing_well({"warnings": [text] * 500} | {f"key{number}": text for number in range(500)}),
        Why(job=7, state="pending", code="x", text=text, details={}, position=1, estimated_start=None),
        Completed(job=7, ok=False, exit_code=1, reason=text, stdout=text, stderr=text),
        changed_of({"ids": [], "count": 0, "skipped": dict.fromkeys(map(str, range(500)), text), "more": False}),
    ]


@pytest.mark.parametrize("result", results(MARKUP), ids=lambda result: type(result).__name__)
def test_markup_and_control_characters_stay_text(result):
    page = Page(result)
    assert page.tags <= {"div", "table", "thead", "tbody", "tr", "th", "td", "p", "pre"}
    assert any(r"<script>alert(1)</script>\x1b[2J" in text for text in page.texts)
    assert "\x1b" not in repr(result)
    assert pickle.loads(pickle.dumps(result))._repr_html_() == result._repr_html_()


@pytest.mark.parametrize("result", results("long " * 4000), ids=lambda result: type(result).__name__)
def test_what_is_shown_is_bounded(result):
    assert len(result._repr_html_()) < 30_000
    if hasattr(result, "_repr_pretty_"):
        printed = []
        result._repr_pretty_(SimpleNamespace(text=printed.append), False)
        assert 0 < len(printed[0]) < 30_000


def test_a_table_is_a_list_that_shows_its_ends_and_only_columns_that_say_something():
    jobs = Table(map(job, range(1, 1001)), job_cells)
    lines = repr(jobs).splitlines()
    assert lines[0].split() == ["id", "name", "user", "queue", "state", "cpus", "mem", "submitted", "reason"]
    assert lines[1].split()[:7] == ["1", "fit", "ann", "normal", "held", "1", "2G"]
    assert [line.split()[0] for line in lines[15:18]] == ["15", "...", "986"]
    assert lines[-1] == "1,000 rows, of which 30 are shown"
    assert (jobs[:2], len(repr(jobs[:2]).splitlines()), repr(jobs[:0])) == ([job(1), job(2)], 3, "[]")


def test_a_job_shows_its_command_line():
    assert "python 'fit me.py'" in Page(job()).texts
    assert "make all | tee log" in Page(job(as_given=("wrap=make all | tee log",))).texts
