import json
from types import SimpleNamespace

import pytest

from hasched.cli.main import main


@pytest.fixture
def offline(capsys, monkeypatch, tmp_path):
    """Runs `hasched` in this process, which is far cheaper than starting one, with no cluster to find."""
    monkeypatch.setenv("HASCHED_CONFIG", str(tmp_path / "no-client.toml"))
    monkeypatch.setenv("HASCHED_SOCKET", str(tmp_path / "no-socket"))
    monkeypatch.delenv("HASCHED_TOKEN", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        try:
            returned = main([str(word) for word in words])
        except SystemExit as stop:
            returned = stop.code
        out, err = capsys.readouterr()
        assert returned == code, f"{words}: {out}{err}"
        return SimpleNamespace(out=out, err=err, rows=[line.split() for line in out.splitlines()])

    run.json = lambda *words, **options: json.loads(run(*words, "--json", **options).out)
    run.submit = lambda *words: int(run("submit", *words).out)
    return run


@pytest.fixture
def cli(offline, cluster, monkeypatch):
    """The same, on the shared cluster."""
    monkeypatch.setenv("HASCHED_CONFIG", str(cluster.config_file))
    return offline
