import codecs
import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hasched.model.config import Cap, Config
from hasched.model.configfile import diff_configs, parse_config, render_config, with_settings
from hasched.model.defaults import with_defaults
from hasched.model.errors import Invalid

EXAMPLE = (Path(__file__).parents[2] / "examples/cluster.toml").read_text()


def test_units_and_caps():
    config = parse_config(EXAMPLE)
    assert config.cluster.lost_after == 600
    assert config.queues["scavenger"].default_mem == 512
    assert config.limits["user_cpus"].caps == {"cpus": Cap(64)}
    assert config.limits["scavenger_share"].caps == {"mem": Cap(50, percent=True)}
    assert parse_config('[limits.a]\nmem = "4G"\nper = "user"').limits["a"].caps == {"mem": Cap(4096)}
    assert parse_config('[queues.a]\npreempt_signal = "sigusr1"').queues["a"].preempt_signal == "USR1"


def test_an_empty_file_is_the_default_and_a_sole_queue_is_the_default_queue():
    assert parse_config("") == with_defaults(Config(), ())
    assert parse_config("[queues.batch]").queues["batch"].default


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + EXAMPLE.encode(),
        "\ufeff" + EXAMPLE,
        EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace("\n", "\r"),
        re.sub(r"(?m)= (-?[0-9]+|true)$", r'= "\1"', EXAMPLE),
        EXAMPLE.replace("\n", " \t\r\n").encode("utf-16"),
    ],
    ids=["bom", "bom in text", "crlf", "cr", "all in quotes", "utf-16"],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert parse_config(saved) == parse_config(EXAMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[schedular]", "schedular: unknown key; did you mean 'scheduler'?"),
        ("[scheduler]\nbackfil = 'easy'", "scheduler.backfil: unknown key; did you mean 'backfill'?"),
        ("backfill = 'easy'", "it belongs under [scheduler]"),
        ("[scheduler]\nbackfill = 'esy'", "did you mean 'easy'?"),
        ("[cluster]\nlost_after = 5m", "line 2, column 15): 'lost_after = 5m'; text goes in straight quotes"),
        ("[cluster]\nlost_after =\xa0'5m'", "it has a special blank"),
        ("[cluster]\nlost_after = 'soon'", "cluster.lost_after: 'soon' is not a duration"),
        ("[cluster]\nlost_after = nan", "cluster.lost_after: expected a finite number"),
        ("[cluster]\nlost_after = -1", "must be at least 0"),
        ("[cluster]\nlost_after = 1", "cluster.lost_after: is shorter than silent_after (5s)"),
        ("[cluster]\nmax_pending = true", "expected a whole number, not true"),
        ("[queues.a]\n[queues.b]", "add default = true to one of a, b"),
        ("[queues.a]\ndefault = true\n[queues.b]\ndefault = true", "queues.b.default: 'a' is the default already"),
        ("[queues.'a b']", 'queues."a b": a name has'),
        ("[queues.a]\nusers = 'x, y'", "expected a list such as"),
        ("[queues.a]\ndefault_time = '2h'\nmax_time = '1h'", "is longer than max_time (1h)"),
        ("[queues.a]\ndefault = true\npreempts = ['b']\n[queues.b]", "a queue preempts only lower ones"),
        ("[queues.a]\npreempts = ['a']", "a queue preempts only lower ones"),
        ("[limits.a]\ncpu = 3", "limits.a.cpu: unknown key or resource; did you mean 'cpus'?"),
        ("[limits.a]\nper = ['user']", "limits.a: caps nothing"),
        ("[limits.a]\ncpus = 1\nper = ['users']", "limits.a.per[1]: unknown value 'users'; did you mean 'user'?"),
        ("[limits.a]\ncpus = '120%'", "more than 100%"),
        ("[limits.a]\njobs = '10%'", "give a number"),
        ("[limits.a]\ncpus = 1\nqueues = ['norml']", "did you mean 'normal'?"),
        ("[groups.users]\na = ['b']\nb = ['~a']", "contains itself: a -> b -> a"),
        ("[groups.users]\n" + "".join(f"g{n} = ['g{n + 1}']\n" for n in range(2000)), "nested more than 16 deep"),
        ("[groups.users]\n" + "".join(f"g{n} = {[f'g{n + 1}'] * 9}\n" for n in range(9)), "expands to more than"),
        ("[resources.lic]\nscope = 'shared'", "needs a total"),
        ("[resources.cpus]", "built in"),
        ("[resources.a.options]\nday = 2031-05-04", "resources.a.options.day: expected text"),
        ("[notify.a]", "needs either command or url"),
        ("[notify.a]\nurl = 'file:///x'", "starts with http"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_config_is_refused_by_name(text, message):
    with pytest.raises(Invalid) as caught:
        parse_config(text, "site.toml")
    assert str(caught.value).startswith("site.toml")
    assert message in str(caught.value)


amounts = st.floats(0, 1e15) | st.integers(0, 2**40)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(amounts, amounts, st.floats(0, 100), st.text(max_size=8))
def test_rendering_and_storing_lose_nothing(seconds, cap, percent, text):
    config = with_settings(
        parse_config(EXAMPLE),
        [f"cluster.kill_grace={seconds!r}", f"limits.x.mem={cap!r}", f"limits.x.cpus={percent!r}%"],
    )
    config = msgspec.structs.replace(config, cluster=msgspec.structs.replace(config.cluster, name=text))
    assert parse_config(render_config(config)) == config
    assert msgspec.json.decode(msgspec.json.encode(config), type=Config) == config


def test_settings_and_their_difference():
    old = parse_config(EXAMPLE)
    changes = ["backfill=none", "limits.user_cpus=", "limits.wide.tasks=8", "limits.wide.per=user,queue"]
    new = with_settings(old, [*changes, "queues.normal.max_time=", "scheduler.gpu_policy=spread,numa", "users.x={}"])
    assert diff_configs(old, old) == []
    assert diff_configs(old, new) == [
        '~ scheduler.backfill: "easy" -> "none"',
        '~ scheduler.gpu_policy: "numa,binpack" -> "spread,numa"',
        '- queues.normal.max_time = "2d"',
        "+ [users.x]",
        '- limits.user_cpus.per = ["user"]',
        "- limits.user_cpus.cpus = 64",
        '+ limits.wide.per = ["user", "queue"]',
        "+ limits.wide.tasks = 8",
    ]


@pytest.mark.parametrize("setting", ["backfill", "=1", "scheduler.backfil=none", "scheduler.picker.x=1", "limits.a="])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(Invalid):
        with_settings(Config(), [setting])


@pytest.mark.parametrize(
    "line",
    [
        'queues.q.max_time = "3651d"',
        'queues.q.default_time = "3651d"',
        f"queues.q.default_mem = {2**40 + 1}",
        "queues.q.cpus_per_gpu = 1000001",
        "queues.q.min_tasks = 1000001",
        f'users.ann.project = "{"p" * 257}"',
    ],
    ids=lambda line: line.split()[0],
)
def test_a_value_that_no_job_could_hold_is_refused(line):
    with pytest.raises(Invalid, match=f"{line.split()[0]}: is more than a job can have"):
        parse_config(line)


def test_a_long_max_time_is_fine_where_no_job_gets_it():
    assert parse_config('queues.q = {max_time = "3651d", default_time = "3650d"}').queues["q"].max_time == 3651 * 86400


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "a" ', "'.'"])
def test_a_key_of_very_many_parts_is_refused_unparsed(form, part):
    with pytest.raises(Invalid, match="line 2 has a key of more than 32 parts"):
        parse_config("\n" + form.format(".".join([part] * 20_000)))
