"""Which letters a job's life writes."""

import pytest

from hasched.model import commands as c
from hasched.model.configfile import diff_configs, parse_config, render_config
from hasched.model.errors import Invalid
from hasched.model.jobs import Dependency
from hasched.model.letters import mail_warnings
from hasched.state import letters
from tests.state.harness import Machine, spec

MAIL = {"server": "localhost", "domain": "lab.example"}


@pytest.fixture
def m():
    return Machine(mail=MAIL)


def written(m, field="kind"):
    return [getattr(letter, field) for _, letter in sorted(m.state.letters.items())]


@pytest.mark.parametrize(
    ("asked", "done", "failed", "timeout", "cancelled"),
    [
        ({"mail_type": "END"}, "END", "END", "END", "END"),
        ({"mail_type": "fail"}, "", "FAIL", "FAIL", ""),
        ({"mail_type": "FAIL,TIME_LIMIT"}, "", "FAIL", "TIME_LIMIT", ""),
        ({"mail_type": "ALL"}, "BEGIN END", "BEGIN FAIL", "BEGIN FAIL", "END"),
        ({"mail_type": "ALL,NONE", "mail_user": "a"}, "", "", "", ""),
        ({"mail_user": "a"}, "END", "END", "END", "END"),
        ({"mail_user": "a", "flavor": "slurm"}, "", "", "", ""),
        ({"mail_user": "a", "flavor": "lsf", "stdout": "out"}, "", "", "", ""),
    ],
)
def test_each_end_gives_the_one_letter_that_was_asked_for(m, asked, done, failed, timeout, cancelled):
    m.run(m.submit(**asked))
    m.run(m.submit(**asked), 1)
    m.exit(m.start(m.submit(**asked)), 143, outcome="timeout")
    m.control("cancel", m.submit(**asked))
    pairs = list(zip(written(m, "label"), written(m), strict=True))
    assert [" ".join(kind for id_, kind in pairs if id_ == job) for job in "1234"] == [done, failed, timeout, cancelled]
    assert all(bool(each.output_of) == (each.state in ("failed", "timeout")) for each in m.state.letters.values())


def test_a_retry_is_no_failure_and_a_hold_no_requeue(m):
    job = m.submit(mail_type="ALL", retries=1)
    waiter = m.submit(mail_type="ALL", after=(Dependency(job, "failed"),))
    m.control("hold", waiter)
    m.control("release", waiter)
    m.run(m.run(job, 1))
    m.settle()
    assert written(m) == ["BEGIN", "REQUEUE", "BEGIN", "END", "INVALID_DEPEND"]


@pytest.mark.parametrize("each", [False, True])
def test_an_array_gives_each_kind_once_unless_it_asks_for_its_elements(m, each):
    array = m.submit(mail_type="ALL,TIME_LIMIT_80" + ",ARRAY_TASKS" * each, array="1-3", time_limit=100)
    for id_, code in zip(range(array + 1, array + 4), (0, 7, 0), strict=True):
        m.ok(c.Remind(((m.start(id_), 1, 80),)))
        m.exit(id_, code)
    if each:
        assert written(m, "label") == [f"{array}_{index}" for index in (1, 2, 3) for _ in range(3)]
        return
    assert (written(m), set(written(m, "label"))) == (["BEGIN", "TIME_LIMIT_80", "FAIL"], {str(array)})
    assert (m.state.letters[3].counts, m.state.letters[3].output_of) == ({"done": 2, "failed": 1}, (array + 2, 1))


def test_a_mark_of_the_time_limit_is_told_once_in_each_attempt(m):
    job = m.start(m.submit(mail_type="TIME_LIMIT_50,TIME_LIMIT_80", time_limit=100, retries=1))
    m.ok(c.Remind(((job, 1, 90), (job, 2, 50), (job, 1, 80), (job, 1, 80), (job, 1, 50), (99, 1, 80))))
    m.exit(job, 1)
    m.ok(c.Remind(((m.start(job), 2, 50),)))
    assert written(m) == ["TIME_LIMIT_80", "TIME_LIMIT_50"]


def test_a_flood_drops_only_its_own_users_letters_and_counts_them(m, monkeypatch):
    monkeypatch.setattr(letters, "MAX_OF_A_USER", 2)
    m.run(m.submit(mail_user="a,b,c,d,e"))
    m.run(m.submit("bob", mail_type="END"))
    assert written(m, "to") == ["a@lab.example", "b@lab.example", "bob@lab.example"]
    assert written(m, "dropped") == [0, 3, 0]
    m.configure()
    assert not m.state.letters


@pytest.mark.parametrize(
    "address", ["<a@lab.example>", "-oQ@lab.example", "a%b.org@lab.example", "é@lab.example", "=?x?=", "a@b.org", "a@"]
)
def test_an_address_that_is_none_or_is_not_allowed_draws_a_warning_and_no_letter(address):
    m = Machine(mail=MAIL | {"only_domains": ["lab.example"]})
    m.run(m.submit(mail_user=f"{address}, good@LAB.example"))
    assert written(m, "to") == ["good@LAB.example"]
    (warning,) = mail_warnings(m[1].spec, "ann", m.state.config)
    assert warning.startswith(f"no mail goes to {address!r}")


@pytest.mark.parametrize(
    ("config", "asked", "words"),
    [
        ("", "END", "no mail is sent"),
        ("", "NONE", ""),
        ("[notify.a]\ncommand = ['a']", "END", ""),
        ("[mail]\nserver = 'a'", "END,time_limit_80", ""),
        ("[mail]\nserver = 'a'", "END,FALI", "did you mean 'FAIL'"),
    ],
)
def test_a_warning_comes_only_where_nobody_would_be_told(config, asked, words):
    warnings = " ".join(mail_warnings(spec(mail_type=asked), "ann", parse_config(config)))
    assert words in warnings and bool(warnings) == bool(words)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("domain = 'a.org'", "server"),
        ("server = 'a.org:587'", "server"),
        ("server = 'a'\nsender = \"a@b\\nBcc: c@d\"", "sender"),
        ("server = 'a'\ndomain = '@a.org'", "domain"),
        ("server = 'a'\npassword = 'hunter2'", "user"),
        ("server = 'a'\nuser = 'u'\npassword = 'hunter2'\nsecurity = 'none'", "security"),
        ("server = 'a'\nuser = 'u'\npassword_file = 'secret'", "password_file"),
    ],
)
def test_a_bad_mail_table_is_refused_by_its_key(text, key):
    with pytest.raises(Invalid, match=rf"mail\.{key}:"):
        parse_config(f"[mail]\n{text}")


def test_the_table_is_written_back_and_a_diff_leaves_the_password_out():
    config = parse_config("[mail]\nserver = '::1'\nuser = 'u'\npassword = 'hunter2'\nsender = 'Lab <a@b.org>'")
    assert parse_config(render_config(config)) == config
    diff = diff_configs(parse_config(""), config)
    assert "~ mail.password" in diff and "hunter2" not in str(diff)
