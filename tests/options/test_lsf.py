"""What is particular to LSF's options: attached values, `gmem=` and the expressions of `-w`."""

import itertools
import random
import shlex

import pytest

from hasched.model.errors import Invalid
from hasched.options.conditions import parse_conditions
from hasched.options.lsf import LSF
from hasched.options.table import Layer
from hasched.options.translate import translate


def read(line):
    layer = Layer()
    assert LSF.scan(shlex.split(line), layer) == []
    return translate([layer])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("-R", "span[hosts=1]"), ("-R", "rusage[mem=4]"), ("-J", "part[1-3]"), ("-J", "data"), ("-q", "short")),
        *(("-n", "4"), ("-M", "4GB"), ("-W", "1:00"), ("-We", "10"), ("-sp", "5"), ("-w", "done(1)"), ("-m", "w1")),
        *(("-o", "out.txt"), ("-oo", "%J.out"), ("-e", "err"), ("-gpu", "num=2"), ("-env", "all"), ("-cwd", "work")),
    ],
)
def test_a_value_may_be_attached(name, value):
    assert read(shlex.quote(name + value)) == read(shlex.join([name, value]))


def test_flags_may_share_a_dash():
    assert read("-Hx") == read("-H -x")


@pytest.mark.parametrize(
    ("line", "fields", "warns"),
    [
        ("gmem=10G", {"requests": ["select[gpu_mem>=10240MB]"]}, False),
        ("gmem=10:mode=shared", {"requests": ["select[gpu_mem>=10]"]}, True),
        ("gmem=1.5G:j_exclusive=no", {"gpu_mem_mb": 1536}, False),
        ("gmem=1G:mode=shared:j_exclusive=yes", {"requests": ["select[gpu_mem>=1024MB]"]}, True),
    ],
)
def test_gmem_takes_whole_gpus_unless_sharing_is_asked_for(line, fields, warns):
    found, _, warnings = read(f"-gpu num=2:{line}")
    assert (found, bool(warnings)) == ({"gpus": 0, "gpus_per_host": 2, **fields}, warns)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("first", {"job": "first", "by_name": True}),
        ('ended( "a b*" )', {"job": "a b*", "by_name": True, "on": "ended"}),
        ("done('12')", {"job": "12", "by_name": True}),
        ("exit(12[3])", {"job": "12_3", "on": "failed"}),
        ("12[1-3,7]", {"job": 12, "indexes": "1-3,7"}),
        ('done("a-1.x[*]")', {"job": "a-1.x", "by_name": True, "each": True}),
        ("numended(12, *)", {"job": 12, "on": "ended"}),
    ],
)
def test_one_condition(text, fields):
    assert parse_conditions(text) == [{"on": "done", "each": False} | fields]


def test_any_expression_keeps_its_truth_table():
    rng = random.Random(1)

    def expression(depth):
        if not depth or rng.random() < 0.2:
            return f"done({rng.randint(1, 4)})"
        return rng.choice(("({} && {})", "({}||{})", "{} && {}", "{} || {}")).format(*map(expression, [depth - 1] * 2))

    for text in (expression(3) for _ in range(100)):
        groups = {}
        for position, each in enumerate(parse_conditions(text)):
            groups.setdefault(each.get("group", -position), []).append(each["job"])
        for done in itertools.product((False, True), repeat=4):
            done = (None, *done)
            truth = eval(text.replace("&&", " and ").replace("||", " or "), {"done": done.__getitem__})
            assert all(any(done[job] for job in jobs) for jobs in groups.values()) == truth


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-w 'exit(1,>2)'", "exit(1,>2) is not supported"),
        ("-w 'post_done(1)'", "post_done(1) is not supported"),
        ("-w 'numdone(1,>2)'", "not supported"),
        ("-w '!done(1)'", "! is not supported"),
        ("-w ''", "missing at the end"),
        ("-w 'done()'", "is not conditions"),
        ("-w 'done(1) done(2)'", "is not conditions"),
        ("-w 'done(1) & done(2)'", "is not conditions"),
        ("-w '(1 || 2'", "closing bracket"),
        ("-w '1[*] || 2'", "cannot be joined"),
        (f"-w '{'(' * 99}1{')' * 99}'", "nested"),
        (f"-w '{' || '.join(['(1 && 2)'] * 40)}'", "more than 25,000"),
        ("-gpu gmem=", "not a size"),
        ("-M lots", "not a size"),
        ("-pack jobs", "-pack is not supported"),
        ("-eptl 5", "-eptl is not supported"),
        ("-Hz", "unknown option -Hz"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_not_served_is_refused_by_name(line, words):
    with pytest.raises(Invalid) as caught:
        read(line)
    assert words in str(caught.value)
