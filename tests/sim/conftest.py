import io
import json
import sys

import pytest

from hasched.cli.main import main


class Sim:
    """`hasched sim` in this process."""

    def __init__(self, folder, capsys, monkeypatch):
        self._folder, self._capsys, self._monkeypatch = folder, capsys, monkeypatch

    def file(self, content, name="input"):
        path = self._folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def run(self, *words, code=0, typed=""):
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        returned = main(["sim", *map(str, words)])
        printed = self._capsys.readouterr()
        assert returned == code, printed.err
        return printed

    def json(self, *words):
        return json.loads(self.run(*words, "--json").out)

    def repl(self, path, *commands, code=0):
        return self.run(path, "--interactive", typed="\n".join(commands), code=code).out

    def refusal(self, *words):
        return self.run(*words, code=2).err


@pytest.fixture
def sim(tmp_path, capsys, monkeypatch):
    return Sim(tmp_path, capsys, monkeypatch)
