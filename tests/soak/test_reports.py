import json
from html.parser import HTMLParser
from xml.etree import ElementTree

from hasched_soak.command import publish
from hasched_soak.evidence import LeaderSighting, Reply, Violation
from hasched_soak.report import Case, SuiteReport, judge, to_junit
from hasched_soak.timeline import to_html
from tests.soak.sample_runs import SampleRun

NASTY = '<script>alert("x")</script> \x1b[31m & \x00'


def report_of(*cases):
    return SuiteReport(suite="chaos", seed=7, seconds=1, cases=list(cases))


def sound_case():
    run = SampleRun()
    job = run.job(1, 2)
    run.fault(10, 12, "kill", control=True)
    run.evidence.leaders = [LeaderSighting(0, "c1", 1), LeaderSighting(10, None), LeaderSighting(13, "c2", 2)]
    run.call("cancel", 10.5, Reply("unknown"), key="k", job=job)
    run.call("cancel", 12.9, key="k", job=job)
    return judge("sound", run.evidence, 1, "again")


def failed_case():
    run = SampleRun()
    run.fault(1, 2, NASTY)
    run.evidence.findings.append(Violation("P4", "scenario", NASTY, 5))
    return judge("failed", run.evidence, 1, "hasched soak chaos --seed 7")


def test_a_gap_runs_from_the_first_failed_write_to_the_next_good_one():
    case = sound_case()
    assert case.timeline.gaps == [(10.5, 13.0)]
    assert (case.figures["longest_gap_seconds"], case.figures["leader_changes"], case.violations) == (2.5, 1, [])


def test_a_failure_prints_how_to_repeat_it_and_exits_with_1(tmp_path, capsys):
    assert publish(report_of(sound_case(), failed_case()), tmp_path, json=False) == 1
    printed = capsys.readouterr().out
    assert "repeat with: hasched soak chaos --seed 7" in printed
    assert "\x1b" not in printed
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["passed"], saved["figures"]["faults"]) == (False, 2)


def test_a_pass_exits_with_0_and_json_is_all_that_is_printed(tmp_path, capsys):
    assert publish(report_of(sound_case()), tmp_path, json=True) == 0
    assert json.loads(capsys.readouterr().out)["passed"] is True


def test_a_run_of_nothing_does_not_pass():
    assert not report_of().passed
    assert not report_of(Case(name="left", seconds=0, skipped=True)).passed


def test_junit_is_well_formed_whatever_a_detail_holds():
    suite = ElementTree.fromstring(to_junit(report_of(sound_case(), failed_case()))).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert [case.find("failure") is not None for case in suite] == [False, True]


def test_the_page_runs_and_loads_nothing():
    tags = []

    class Tags(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.append(tag)
            assert not {"src", "href"} & dict(attrs).keys()

    Tags().feed(to_html(report_of(sound_case(), failed_case())))
    assert "script" not in tags
    assert tags.count("svg") == 2
