"""`--each-line`, the summary, and `requeue` with changes and dependents, on a live cluster."""

import pytest

from hasched import Client, Invalid
from hasched.client.lines import read_lines
from hasched.model import lines
from hasched.state.store import KEEP_ENDED
from tests.support.cluster import Cluster, wait_until

ODD = ["plain", "  spaces kept  ", "$(echo no) `x` 'a' \"b\" \\ *", "-n", "naïve\t漢字", "# no comment"]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(ODD).encode(),
        ("\r\n".join(ODD) + "\r\n\r\n").encode("utf-8-sig"),
        ("\n \t\n".join(ODD) + "\n").encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_lines(tmp_path, data):
    (tmp_path / "lines").write_bytes(data)
    assert read_lines(tmp_path / "lines") == ODD


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"\n \n", "no line that is not blank"),
        (b"a\n" + b"b" * (lines.MAX_LINE_BYTES + 1), "line 2 of"),
        (b"a\n" * 1_000_001, "more than the 1,000,000 lines"),
    ],
    ids=["blank", "long", "many"],
)
def test_a_file_that_cannot_be_a_sweep_says_why(offline, tmp_path, data, said):
    (tmp_path / "lines").write_bytes(data)
    assert said in offline("submit", "--each-line", "lines", "--", "true", code=2).err


def test_each_element_gets_its_line_as_it_was_at_the_submit(cli, tmp_path):
    given = [*(line.encode() for line in ODD), b"latin \xe9"]
    (tmp_path / "lines").write_bytes(b"\n".join(given))
    script = 'printf %s "$HASCHED_ENTRY" > got$HASCHED_ARRAY_INDEX'
    array = cli.submit("--each-line", "lines", "--throttle", 3, "--hold", "--", "sh", "-c", script)
    (tmp_path / "lines").unlink()
    cli("release", array)
    cli("wait", array)
    assert [(tmp_path / f"got{index}").read_bytes() for index in range(1, 8)] == given
    assert cli.json("show", array)["array"]["throttle"] == 3
    assert "# no comment" in cli("jobs", array, "--expand").out


def test_failures_are_summed_up_and_run_again_with_their_dependents(cli, tmp_path):
    (tmp_path / "lines").write_text("good\nbad\ngood too\n")
    script = '[ "$HASCHED_ENTRY" != bad ] || [ -e fixed ] || exit 3'
    array = cli.submit("--each-line", "lines", "--mem", "50M", "--", "sh", "-c", script)
    behind = cli.submit("--after", array, "--", "true")
    last = cli.submit("--after", behind, "--", "true")
    assert f"1 exit code 3, such as {array}_2 bad" in cli("wait", array, code=1).err
    assert ["1", "exit", "code", "3", f"{array}_2", "bad"] in cli("show", array).rows
    cli("wait", last, code=1)

    (tmp_path / "fixed").touch()
    done = cli("requeue", array, "--state", "failed", "--mem", "80M")
    assert done.out == "1 job requeued\n" and f"2 dependent jobs too: {behind}, {last}" in done.err
    cli("wait", array)
    elements = cli.json("jobs", array, "--expand")["jobs"]
    assert [(each["attempt"], each["mem_mb"]) for each in elements] == [(1, 50), (2, 80), (1, 50)]
    assert cli.json("show", last)["state"] == "cancelled"
    cli(*done.err.splitlines()[-1].split()[1:])
    cli("wait", last)
    assert cli.json("show", array)["summary"]["failures"] == []


def test_python_does_the_same(cluster, tmp_path):
    with Client(cluster.config_file) as client:
        array = client.submit('test -e "$HASCHED_ENTRY"', each_line=["/", tmp_path / "later"], throttle=1)
        behind = client.submit("true", after=array)
        assert client.wait(behind).state == "cancelled"
        (failure,) = client.summary(array)["failures"]
        assert failure["examples"][0]["entry"] == client.get(f"{array}_2").entry == str(tmp_path / "later")
        (tmp_path / "later").touch()
        changed = client.requeue(array, state="failed", mem="70M", new_name="again", with_dependents=True)
        assert (changed, changed.dependents, client.wait(behind).state) == (1, (behind,), "done")
        assert (client.get(f"{array}_2").name, client.get(f"{array}_2").raw["mem_mb"]) == ("again", 70)
        with pytest.raises(Invalid, match="did you mean 'mem'"):
            client.requeue(array, mme="1G")


@pytest.mark.slow
def test_a_job_runs_again_from_the_history_with_its_script_variables_and_line(tmp_path):
    (tmp_path / "lines").write_text("one\ntwo\n")
    (tmp_path / "job.sh").write_text('#!/bin/sh\n[ -e fixed ] && echo "$WORD $HASCHED_ENTRY $HASCHED_ATTEMPT ${#1}"\n')
    with Cluster(tmp_path / "cluster") as cluster, Client(cluster.config_file) as client:
        words = "--each-line", "lines", "job.sh", "x" * 40_000
        array = cluster.submit(*words, cwd=tmp_path, env={"WORD": "kept"})
        behind = client.submit("true", after=array)
        client.wait(behind)
        client.submit_many([["true"]] * (KEEP_ENDED + 500), hold=True)
        client.cancel(state="held")
        wait_until(lambda: "history" in str(client.hold([array, behind]).skipped.get(behind)), "the history")
        cluster.down()
        cluster.up()
        (tmp_path / "job.sh").unlink()
        (tmp_path / "fixed").touch()
        cluster.run("requeue", array, "--state", "failed", "--mem", "60M", "--with-dependents")
        assert client.wait(behind).state == "done"
        assert [client.logs(f"{array}_{index}") for index in (1, 2)] == ["kept one 2 40000\n", "kept two 2 40000\n"]
        assert [(job.state, job.raw["mem_mb"]) for job in client.history(array, expand=True)] == [("done", 60)] * 2
        assert client.summary(array)["failures"] == []


@pytest.mark.slow
def test_a_million_lines(cli, cluster, tmp_path):
    (tmp_path / "lines").write_text("".join(f"/data/sample-{number}.fastq\n" for number in range(1, 1_000_001)))
    array = cli.submit("--each-line", "lines", "--hold", "--", "sh", "-c", 'echo "$HASCHED_ENTRY"')
    cli("release", f"{array}_1000000")
    cli("wait", f"{array}_1000000")
    assert cluster.run("logs", f"{array}_1000000").stdout == "/data/sample-1000000.fastq\n"
