import codecs
from typing import Annotated

import msgspec
import pytest

from hasched.controller.settings import Addresses, ControllerSettings
from hasched.model.errors import Invalid
from hasched.node.settings import load_settings, split_address


class Sample(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(description="100% a name")] = ""
    cpus: int = 1
    quiet: bool = False
    peers: tuple[str, ...] = ()
    amounts: dict[str, float] = {}


def load(folder, *words):
    return load_settings(Sample, "sample", ["--dir", str(folder), *words])[1]


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "sample.toml").write_text('name = "file"\ncpus = 2\nquiet = true\n')
    monkeypatch.setenv("HASCHED_SAMPLE_CPUS", "3")
    monkeypatch.setenv("HASCHED_SAMPLE_NAME", "environment")
    assert load(tmp_path, "--name", "007") == Sample("007", 3, True)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--quiet"], Sample(quiet=True)),
        (["--peers", "a:1, b:2"], Sample(peers=("a:1", "b:2"))),
        (["--peers", "[::1]:1,[::2]:2"], Sample(peers=("[::1]:1", "[::2]:2"))),
        (["--peers", '["[::1]:1"]'], Sample(peers=("[::1]:1",))),
        (["--amounts", "a=1,b=2.5"], Sample(amounts={"a": 1, "b": 2.5})),
        (["--amounts", "{a = 1}"], Sample(amounts={"a": 1})),
    ],
)
def test_lists_and_tables_can_be_typed(tmp_path, words, expected):
    assert load(tmp_path, *words) == expected


@pytest.mark.parametrize("save", [lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, save):
    (tmp_path / "sample.toml").write_bytes(save('name = "né"\r\ncpus = 2\r\n'))
    assert load(tmp_path) == Sample("né", 2)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("cpu = 2", "sample.toml: cpu: unknown key; did you mean 'cpus'"),
        ('cpus = "x"', "sample.toml: cpus: expected a whole number, not 'x'"),
        ("cpus 2", "line 1"),
        ("name = w1", "text goes in straight quotes"),
        ("amounts = {a = true}", "amounts.a: expected a number, not true"),
        ("peers = " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_by_key_or_line(tmp_path, text, complaint):
    (tmp_path / "sample.toml").write_text(text)
    with pytest.raises(Invalid, match=complaint):
        load(tmp_path)


def test_a_bad_flag_is_not_blamed_on_the_file(tmp_path):
    with pytest.raises(Invalid, match=r"^in the flags or the environment: cpus: expected a whole number, not 'many'"):
        load(tmp_path, "--cpus", "many")


@pytest.mark.parametrize("truth", ['"true"', '"True"', '"1"', "1"])
def test_a_template_may_quote_numbers_and_truth_values(tmp_path, truth):
    (tmp_path / "sample.toml").write_text(f'cpus = "4"\nquiet = {truth}\namounts = {{a = "2.5"}}')
    assert load(tmp_path) == Sample(cpus=4, quiet=True, amounts={"a": 2.5})
    assert load(tmp_path, "--quiet", "False").quiet is False


@pytest.mark.parametrize("text", ["host", ":1", "host:", "host:65536", "::1:80", "host:-1"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(Invalid, match="not an address"):
        split_address(text)


@pytest.mark.parametrize(("url", "bind"), [("http://ctl.example.org:1", ""), ("http://127.0.0.1:1", "0.0.0.0")])
def test_plain_http_is_for_loopback_only(url, bind):
    with pytest.raises(Invalid, match="loopback only"):
        ControllerSettings(name="c1", cluster_id="x", members={"c1": Addresses(url, "h:2", "h:3")}, bind=bind)
