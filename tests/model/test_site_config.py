"""Lists of hosts and users, the tree of projects, and periods, as a config has them."""

from datetime import datetime

import msgspec
import pytest

from hasched.model.cluster import Facts, Worker
from hasched.model.config import Config
from hasched.model.configdoubts import doubts, outdated_host_lists
from hasched.model.configfile import diff_configs, parse_config, render_config, with_settings
from hasched.model.errors import Invalid
from hasched.model.hostlists import described, host_capacities
from hasched.model.hostnames import host_words, shortened, written_out
from hasched.model.lists import covers, takes_in
from hasched.model.periods import NEVER, period_at

HOSTS = [*(f"w{n}" for n in range(1, 13)), "n01", "n02", "ra-1", "rd-1"]


def hosts_of(config):
    return [host for host in HOSTS if covers(config.queues["q"].hosts, config.groups.hosts, host)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("w[2-11]", HOSTS[1:11]),
        ("w1,w2", ["w1", "w2"]),
        ("w[1,3] n[01-02]", ["w1", "w3", "n01", "n02"]),
        ("w[12]", ["w12"]),
        ("ALL", HOSTS),
        ("ALL,~w[1-12]", HOSTS[12:]),
        ("r[a-c]-*", ["ra-1"]),
        ("n[0-9]*", ["n01", "n02"]),
    ],
)
def test_a_list_of_hosts_means_the_same_everywhere(written, meant):
    config = parse_config(f"[queues.q]\nhosts = ['{written}']")
    grouped = parse_config(f"[queues.q]\nhosts = 'g'\n[groups.hosts]\ng = '{written}'")
    changed = with_settings(parse_config("[queues.q]"), [f"queues.q.hosts={written}"])
    assert hosts_of(config) == hosts_of(grouped) == hosts_of(changed) == meant
    assert written_out(tuple(host_words(written))) == config.queues["q"].hosts
    assert parse_config(render_config(config)) == config


def test_long_lists_are_shown_as_ranges():
    words = ("n8", "n9", "n10", "n11", "n012", "x", "~w1", "~w2", "~w3", "~w4", "a*1", "a*2", "a*3", "a*4")
    assert written_out(tuple(shortened(words))) == words
    assert diff_configs(parse_config("[queues.q]"), parse_config("[queues.q]\nhosts = 'n[1-5000]'")) == [
        '~ queues.q.hosts: [] -> ["n[1-5000]"]'
    ]


def test_a_stored_list_keeps_its_meaning_and_is_pointed_out():
    stored = msgspec.convert({"queues": {"q": {"hosts": ["w[1-12]"]}}}, Config)
    assert hosts_of(stored) == ["w1", "w2"]
    assert [line.split()[0] for line in outdated_host_lists(stored)] == ["queues.q.hosts"]
    assert not list(outdated_host_lists(parse_config("[queues.q]\nhosts = ['w[1-12]', 'r[a-c]', 'ALL']")))


def test_a_list_that_matches_no_host_is_doubted():
    text = "[queues.q]\nhosts = 'w[1-99]'\n[limits.a]\nhosts = 'x[1-9]'\ncpus = 1\n[hosts.y]\n[groups.hosts]\ng = 'z*'"
    assert list(doubts(parse_config(text), HOSTS)) == [
        "limits.a.hosts matches no known host: x[1-9]",
        "groups.hosts.g matches no known host: z*",
        "hosts.y matches no known host: y",
    ]


def test_the_config_describes_hosts_below_their_own_settings():
    config = parse_config(
        "[hosts.ALL]\ntags = 'ib'\nresources = {scratch = 1, fpga = 1}\n"
        "[hosts.'w[1-2]']\ntags = 'a100'\nattributes = {rack = 'r2', disk = 'hdd'}\nresources = {scratch = 2}"
    )
    one, other = (Worker(name, Facts(1, 1, attributes={"disk": "ssd"})) for name in ("w1", "w3"))
    facts = described(one, config).facts
    assert (set(facts.tags), facts.attributes) == ({"ib", "a100"}, {"rack": "r2", "disk": "ssd"})
    assert [host_capacities(each, config)["scratch"] for each in (one, other)] == [2, 1]


@pytest.mark.parametrize(
    ("names", "answers"),
    [
        (("@lab",), [True, False, None]),
        (("~@lab",), [False, True, None]),
        (("@lab", "ann"), [True, True, True]),
        (("bob", "~@lab"), [False, False, False]),
        (("~staff",), [False, True, None]),
    ],
)
def test_an_unknown_membership_decides_nothing(names, answers):
    known = ({"lab": True}, {"lab": False}, {})
    assert [takes_in(names, {"staff": ("@lab",)}, ("ann",), unix) for unix in known] == answers


@pytest.mark.parametrize(
    ("period", "start", "now", "since", "until"),
    [
        ("month", "", "2032-02-29T23:59Z", "2032-02-01T00:00Z", "2032-03-01T00:00Z"),
        ("week", "", "2031-01-05T12:00Z", "2030-12-30T00:00Z", "2031-01-06T00:00Z"),
        ("quarter", "", "2031-04-01T00:00Z", "2031-04-01T00:00Z", "2031-07-01T00:00Z"),
        ("year", "2035-10-01T00:00+02:00", "2031-09-30T21:59Z", "2030-09-30T22:00Z", "2031-09-30T22:00Z"),
        ("month", "2031-01-31", "2031-03-01T00:00Z", "2031-02-28T00:00Z", "2031-03-31T00:00Z"),
        ("10d", "2031-01-01", "2031-01-25T00:00Z", "2031-01-21T00:00Z", "2031-01-31T00:00Z"),
    ],
)
def test_periods(period, start, now, since, until):
    now, since, until = (datetime.fromisoformat(each).timestamp() for each in (now, since, until))
    assert period_at(period, start, now) == (since, until)


def test_a_budget_takes_a_date_of_toml():
    budget = parse_config("[budgets.b]\ncpu_hours = 1\nperiod = 'ever'\nstart = 1970-01-02").budgets["b"]
    assert period_at(budget.period, budget.start, 1e9) == (86400, NEVER)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[queues.q]\nhosts = 'n[5-1]'", "queues.q.hosts: .*not a range"),
        ("[queues.q]\nhosts = ','", "names no host"),
        ("[queues.q]\nhosts = 'n[1-999][1-999]'", "more than"),
        ("[hosts.'n[1-']", "do not pair up"),
        ("[projects.a]\nparent = 'b'\n[projects.b]\nparent = 'a'", "below itself"),
        ("[projects.a]\nparent = 'nope'", "projects.a.parent: unknown project"),
        ("[projects.lab]\n[queues.q]\nprojects = 'lob'", "did you mean 'lab'"),
        ("[budgets.b]", "caps nothing"),
        ("[budgets.b]\ncpu_hours = 1\nperiod = 'monthly'", "budgets.b.period: expected"),
        ("[budgets.b]\ncpu_hours = 1\nstart = 'soon'", "budgets.b.start: .* not a date"),
        ("[queues.q]\ndefault_mem = 1\ndefault_mem_per_cpu = 1", "only one of them"),
        ("[queues.q]\ndefault_mem_per_gpu = '2G'\nmax_mem_per_gpu = '1G'", "is above max_mem_per_gpu"),
        ("[users.'@lab']\nshares = 2", "for one user"),
    ],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(Invalid, match=words):
        parse_config(text)
