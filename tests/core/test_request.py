import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hasched.core.admission import Admission
from hasched.core.request import MAX_DEPTH, MAX_LENGTH, combine, parse
from hasched.model.cluster import Facts, Worker
from hasched.model.config import Config
from hasched.model.errors import Invalid
from hasched.model.jobs import JobSpec
from tests.support.marks import warnings_fail


def test_every_clause_is_read():
    text = "ssd && ncpus>=4 rusage[mem=4GB/task, lic=2] span[ptile=2] order[ut:-mem] same[model] affinity[core(2)]"
    ((piece,),) = [alternative.pieces for alternative in parse(text)]
    assert [str(each) for each in piece.selects] == ["ssd", "ncpus>=4"]
    assert [(each.name, each.amount.value, each.per) for each in piece.usages] == [
        ("mem", 4096, "task"),
        ("lic", 2, ""),
    ]
    assert (piece.tile, piece.order, piece.same, piece.cores) == (2, (("ut", False), ("mem", True)), ("model",), 2)


def test_compounds_and_alternatives_nest():
    first, second = parse("{1*{a} + 8 * {b span[ptile=4]}} || {c}@10")
    assert [piece.tasks for piece in first.pieces] == [1, 8]
    assert (first.delay, second.delay) == (0, 600)


def test_a_later_request_overrides_resource_by_resource_and_selects_add_up():
    (piece,) = combine(("select[a] rusage[mem=1:lic=1]", "select[b] rusage[mem=2]"))[0].pieces
    assert {usage.name: usage.amount.value for usage in piece.usages} == {"mem": 2, "lic": 1}
    assert len(piece.selects) == 2


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        ("select[mem>]", 12, "unexpected ']'"),
        ("select[mem>4", 13, "closing bracket"),
        ("select[a $ b]", 10, "unexpected '$'"),
        ("rusage[mem=lots]", 12, "amount"),
        ("rusage[mem=4/core]", 14, "/task"),
        ("span[ptile=0]", 12, "whole number"),
        ("ssd cu[type=rack]", 5, "cu[] is not supported"),
        ("selct[a]", 1, "did you mean 'select'"),
        ("span[block=2]", 6, "span[block] is not supported"),
        ("rusage[mem=4:duration=10]", 14, "rusage[duration] is not supported"),
        ("affinity[core(1):membind=localonly]", 10, "membind"),
    ],
)
def test_an_error_names_its_cause_and_points_at_its_column(text, column, words):
    with pytest.raises(Invalid) as caught:
        parse(text)
    message, _, pointer = str(caught.value).split("\n")
    assert f"column {column}:" in message
    assert words in message
    assert pointer.index("^") == 2 + column - 1


@pytest.mark.parametrize(
    "text",
    [
        "a" * (MAX_LENGTH + 1),
        "(" * (MAX_DEPTH + 1) + "a" + ")" * (MAX_DEPTH + 1),
        "-" * 2000 + "1",
        "+".join("1" * 1000),
        " || ".join(["{a}"] * 17),
        " + ".join(["1*{a}"] * 17),
        "rusage[mem=" + "9" * 400 + "]",
        "9" * 3000 + "*{a}",
    ],
    ids=lambda text: text[:12],
)
def test_input_beyond_the_bounds_is_refused(text):
    with pytest.raises(Invalid):
        parse(text)


def test_a_long_list_of_hosts_is_not_deep():
    assert parse(" && ".join(f"hname!=n{number}" for number in range(250)))


OPENINGS = "select[ rusage[ span[ order[ same[ affinity[ defined( core( hosts= ptile= 2*{ @5 /task"
OTHERS = "] ] ] ( ) { } || && == != < >= = + - * / ! : , ' \" mem ssd model hname ut 0 4 1.5G x"
WORDS = [*OPENINGS.split(), *OTHERS.split(), " "]
ADMISSION = Admission(Config(), [Worker("w1", Facts(4, 4096, tags=("ssd",), attributes={"model": "x"}))])
LEAVES = st.sampled_from(["mem", "ssd", "model", "hname", "ut", "0", "4", "1.5G", "x", "'x'", "defined(ut)", "true"])
OPERATORS = st.sampled_from(["||", "&&", "==", "!=", "<", ">=", "+", "-", "*", "/"])
EXPRESSIONS = st.recursive(
    LEAVES, lambda inner: st.builds("({}{}{})".format, inner, OPERATORS, inner) | st.builds("!{}".format, inner)
)


@settings(max_examples=400)
@given(st.text(max_size=40) | st.lists(st.sampled_from(WORDS), max_size=14).map("".join) | EXPRESSIONS)
@warnings_fail
def test_any_text_is_accepted_or_refused_and_nothing_else(text):
    try:
        warning = ADMISSION.check(JobSpec(command=("true",), requests=(text,)))
    except Invalid as error:
        assert str(error)
    else:
        assert warning is None or "no known host" in warning


def test_lists_of_hosts_weigh_by_their_length():
    assert combine(("hname=='r[1-10]n[1-500],a[1-4000],gpu*'",))
    with pytest.raises(Invalid, match="too costly"):
        combine((" && ".join(f"hname!='r{rack}n[1-9999]'" for rack in range(4)),))
