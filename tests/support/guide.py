"""Follows a page of the guide as a reader does, on a live cluster.

A block whose first comment is a file's name is saved under it. The other `sh` blocks run in one shell, and the other
`python` blocks in one interpreter. Every command must succeed, unless its comment says `exits with N`. A `text` block
is what the block before it prints: those lines in that order, where `...` is any text, and numbers and spacing may
differ.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs" / "guide"
_BREAK = "--- next block ---"
_RUNNERS = {
    "sh": (["bash", "-e", "-o", "pipefail", "-c"], f"echo '{_BREAK}'\n"),
    "python": ([sys.executable, "-u", "-c"], f"print('{_BREAK}')\n"),
}


def blocks(page):
    """The language and the text of each."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def missing(shown, printed):
    """The first of the lines that are shown which was not printed in its turn."""
    lines = (" ".join(line.split()) for line in printed.splitlines())
    for line in shown.splitlines():
        pattern = re.escape(" ".join(line.split())).replace(r"\.\.\.", ".*")
        pattern = re.sub(r"\d+(\\\.\d+)?", lambda _: r"\d+(\.\d+)?", pattern)
        if line != "..." and not any(re.fullmatch(pattern, each) for each in lines):
            return line
    return None


def follow(page_blocks, folder, env):
    """Returns all that was printed, in which a caller checks the numbers that matter."""
    code, shown = [], {}
    for language, text in page_blocks:
        if language == "text":
            shown[len(code) - 1] = text
        elif named := re.match(r"(#!.*\n)?# (\w+\.\w+)\n", text):
            (folder / named[2]).write_text(text)
        else:
            code.append((language, text))
    [language] = {language for language, _ in code}
    runner, mark = _RUNNERS[language]
    script = mark.join(text for _, text in code)
    script = re.sub(r"(?m)^(.*?) +# exits with (\d+)$", r"code=0; \1 || code=$?; test $code = \2", script)
    done = subprocess.run(
        ["timeout", "200", *runner, script],
        cwd=folder,
        env=env | {"HOME": str(folder)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    printed = done.stdout.split(f"{_BREAK}\n")
    for number, text in shown.items():
        assert (line := missing(text, printed[number])) is None, f"{line!r} is not in:\n{printed[number]}"
    return "".join(printed)


def follow_recipe(name, folder, env):
    return follow(blocks(GUIDE / f"{name}.md"), folder, env)
