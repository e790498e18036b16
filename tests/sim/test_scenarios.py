import codecs
import re
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest

from hasched.model.errors import Invalid
from hasched.model.submitrules import SubmitRule

STUCK = Path(__file__).parents[2] / "examples/stuck.toml"
URGENT = "[queues.normal]\ndefault = true\n[queues.urgent]\npriority = 9\npreempts = ['normal']\n"


def scenario(*jobs, cpus=2, config="", events=()):
    tables = {"workers": [f"cpus = {cpus}"], "jobs": jobs, "events": events}
    return "".join(f"{key} = [{', '.join(f'{{{row}}}' for row in rows)}]\n" for key, rows in tables.items()) + config


def event_log(sim, text):
    """The dispatches and ends of a scenario, as in `60 start 2`."""
    lines = sim.run(sim.file(text), "--log").out
    found = re.findall(r"\[(\d+):(\d+):(\d+)\] (?:(dispatch|preempt|resume) job (\d+)|job (\d+).* ended: (\w+))", lines)
    return [
        f"{int(h) * 3600 + int(m) * 60 + int(s)} {verb.replace('dispatch', 'start') or state} {job or ended}"
        for h, m, s, verb, job, ended, state in found
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (scenario("run = 90, time_limit = 60"), "0 start 1, 60 timeout 1"),
        (scenario("", "time_limit = 5"), "0 start 2, 0 start 1, 5 done 2, 3600 done 1"),
        (scenario("run = 90", config="[queues.q]\ndefault_time = 7"), "0 start 1, 7 timeout 1"),
        (scenario("run = 5, begin = 30"), "30 start 1, 35 done 1"),
        (
            scenario("name = 'a', run = 5, array = '1-2%1'", "run = 1, after = 'a'"),
            "0 start 2, 5 done 2, 5 start 3, 10 done 3, 10 done 1, 10 start 4, 11 done 4",
        ),
        (
            scenario("name = 'a', run = 5, fails = true", "after = 'a'", "run = 1, after = 'a', after_on = 'failed'"),
            "0 start 1, 5 failed 1, 5 cancelled 2, 5 start 3, 6 done 3",
        ),
        (
            scenario("name = 'a', at = 3, run = 5", "run = 1, after = 'a', after_on = 'started'"),
            "3 start 2, 3 start 1, 4 done 1, 8 done 2",
        ),
        (
            scenario("cpus = 2, run = 100", "at = 10, run = 5, queue = 'urgent'", config=URGENT),
            "0 start 1, 10 preempt 1, 40 start 2, 45 done 2, 45 start 1, 145 done 1",
        ),
        (
            scenario(
                "cpus = 2, run = 100", "at = 10, run = 5, queue = 'urgent'", config=URGENT + "preempt_mode = 'suspend'"
            ),
            "0 start 1, 10 preempt 1, 10 start 2, 15 done 2, 15 resume 1, 105 done 1",
        ),
        (
            scenario(
                "cpus = 2, run = 100",
                "at = 10, run = 5, queue = 'urgent'",
                config=URGENT + "preempt_mode = 'suspend'\npreempt_grace = 20",
            ),
            "0 start 1, 30 preempt 1, 30 start 2, 35 done 2, 35 resume 1, 105 done 1",
        ),
        (
            scenario("run = 10", events=["at = 5, lose = 'w'", "at = 20, resume = 'w'"]),
            "0 start 1, 20 start 1, 30 done 1",
        ),
        (
            scenario("name = 'a', hold = true", events=["at = 5, release = 'a'", "at = 9, cancel = 'a'"]),
            "5 start 1, 9 cancelled 1",
        ),
        (
            scenario("run = 1", config="[queues.q]\nopen = false", events=["at = 5, set = 'queues.q.open=true'"]),
            "5 start 1, 6 done 1",
        ),
        (
            scenario(
                "count = 2, run = 9",
                "user = 'bob', at = 1, run = 9",
                cpus=1,
                config="[scheduler]\npicker = 'fairshare'",
            ),
            "0 start 1, 9 done 1, 9 start 3, 18 done 3, 18 start 2, 27 done 2",
        ),
    ],
    ids=lambda value: "" if "=" in value else value,
)
def test_what_happens(sim, text, expected):
    assert event_log(sim, text) == expected.split(", ")


def test_jobs_that_never_start_or_are_refused_are_reported(sim):
    result = sim.json(sim.file(scenario("cpus = 99", "time_limit = 99", "", config="[queues.q]\nmax_time = 9")))
    assert (result["jobs"], result["started"], result["waiting"]) == (2, 1, 1)
    assert "refused 1 job: the time limit" in result["warnings"][0] and "1 job never started" in result["warnings"][1]


def test_a_scenario_reads_the_same_however_it_was_saved(sim):
    text = STUCK.read_text()
    for saved in (codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode(), text.replace(" ", "\t").encode("utf-16")):
        assert sim.json(sim.file(saved)) == sim.json(STUCK)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[workers]]\ncpus = 2\n\nmem = 4G", "line 4"),
        ("[[worker]]", "did you mean 'workers'?"),
        ("[workers]\ncpus = 1", "each headed [[workers]]"),
        ("[[jobs]]", "needs workers"),
        (scenario("", "cpu = 1"), "jobs[2].cpu: unknown key; did you mean 'cpus'?"),
        (scenario("run = 'long'"), "jobs[1].run: 'long' is not a duration"),
        (scenario("queue = 'norml'"), "did you mean 'normal'?"),
        (scenario("after = 'x'"), "no job above is named 'x'"),
        (scenario("request = 'select[mem >'"), "jobs[1]: "),
        (scenario("time_limit = 0"), "jobs[1]: "),
        (scenario("count = 1000000", "count = 1000000", ""), "at most 2,000,000 jobs"),
        (scenario(events=["at = 1, drain = 'v'"]), "events[1].drain: unknown worker 'v'"),
        (scenario(config="[scheduler]\npicker = 'fifo'"), "fifo"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_scenario_is_refused_by_name(sim, text, message):
    assert message in sim.refusal(sim.file(text))


def test_what_if_by_setting_and_by_file(sim):
    assert sim.json(STUCK)["max_wait"] == 6600
    assert sim.json(STUCK, "--set", "limits.user_cpus.cpus=75%")["max_wait"] == 0
    result = sim.json(STUCK, "--compare", sim.file("", "empty.toml"), "--compare", "limits.user_cpus.cpus=4")
    assert [run["max_wait"] for run in result["runs"]] == [6600, 0, 13800]
    assert "did you mean 'backfill'?" in sim.refusal(STUCK, "--set", "scheduler.backfil=none")
    assert "--verify needs a recording" in sim.refusal(STUCK, "--verify")


def test_the_report_compares_runs_and_keeps_text_as_text(sim, tmp_path):
    source = sim.file(STUCK.read_text().replace("genomics", "<script>x</script>"), "<img src=x>.toml")
    sim.run(source, "--set", "limits.user_cpus=", "--report", tmp_path / "out.html")
    page, tags = (tmp_path / "out.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert [attributes["aria-label"] for tag, attributes in tags if tag == "svg"] == [
        "Utilisation",
        "Queue length",
        "Waits",
    ]
    assert sum(tag == "polyline" for tag, _ in tags) == 6
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & set(attributes)]
    assert "&lt;script&gt;" in page and "<td>1h50m</td><td>0s</td>" in page
    assert "would overwrite" in sim.refusal(source, "--report", source)


def test_a_chosen_speed_sleeps_for_the_virtual_time(sim, monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(slept))
    assert "[02:00:00] dispatch job 3 (model)" in sim.run(STUCK, "--speed", 60).out
    assert sum(slept) == pytest.approx(150)


def test_a_setting_that_adds_a_queue_or_limit_draws_a_warning(sim):
    (warning,) = sim.json(STUCK, "--set", "limits.usr_cpus.cpus=75%")["warnings"]
    assert "adds limits.usr_cpus" in warning and "did you mean 'user_cpus'?" in warning
    assert "adds queues.norml" in sim.run(STUCK, "--compare", "queues.norml.priority=1").err
    mistyped = scenario("", events=["at = 5, set = 'queues.norml.open=false'"])
    assert "adds queues.norml" in sim.run(sim.file(mistyped)).err
    for meant in ("limits.user_cpus.cpus=9", "limits.other={cpus=9}", "users.ann.shares=2"):
        assert sim.json(STUCK, "--set", meant)["warnings"] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            scenario(
                "count = 3, run = 60, time_limit = 1800", cpus=1, config="[budgets.b]\ncpu_hours = 0.52\nperiod = '2h'"
            ),
            "0 start 1, 60 done 1, 60 start 2, 120 done 2, 7200 start 3, 7260 done 3",
        ),
        (
            scenario(
                "cpus = 2, run = 99", "at = 10, run = 5, queue = 'urgent'", config=URGENT + "preempt_mode = 'cancel'"
            ),
            "0 start 1, 10 preempt 1, 40 cancelled 1, 40 start 2, 45 done 2",
        ),
        (
            scenario("user = 'bob'", "user = 'ann', run = 5", "user = 'ann', mem = '2G'", "user = 'ann', array = '1-3'")
            + "[queues.q]\nusers = '@lab'\nmax_mem_per_cpu = '1G'\nmax_array = 2\n[unix_groups]\nlab = 'ann'",
            "0 start 2, 5 done 2",
        ),
        (
            scenario(
                "user = 'ann', run = 5, count = 2",
                config="[limits.l]\nusers = '@lab'\njobs = 1\n[unix_groups]\nlab = 'ann'",
            ),
            "0 start 1, 5 done 1, 5 start 2, 10 done 2",
        ),
    ],
)
def test_a_sites_rules_are_obeyed(sim, text, expected):
    assert ", ".join(event_log(sim, text)) == expected


class LabRule(SubmitRule):
    def review(self, review):
        if review.user == "bob":
            raise Invalid("bob has not signed the rules")
        if review.user == "cy":
            raise KeyError("a bug")
        review.amend(time_limit=self.options["seconds"], cpus=2, priority=99 * (review.user == "dee"))


def test_a_submit_rule_amends_and_refuses_but_lifts_no_user_above_another(sim, tmp_path, monkeypatch):
    (info := tmp_path / "lab_rule-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: lab_rule\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[hasched.submit_rules]\nlab = {__name__}:LabRule\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = "[scheduler]\npicker = 'priority'\n[submit_rules.lab]\noptions.seconds = 7"
    text = scenario(*(f"user = '{user}', run = 90" for user in ("ann", "bob", "cy", "dee")), config=config)
    assert event_log(sim, text) == ["0 start 1", "7 timeout 1", "7 start 4", "14 timeout 4"]
    printed = "".join(sim.run(sim.file(text), "--log"))
    assert "bob has not signed the rules" in printed and "lab failed: KeyError" in printed
