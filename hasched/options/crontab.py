"""The file of Slurm's `scrontab`: entries, the `#SCRON` lines before each, and variables. No I/O."""

import re
from typing import NamedTuple

from hasched.model.errors import Invalid
from hasched.options.scripts import split_words
from hasched.options.slurm import SLURM
from hasched.options.table import Layer

_ENTRY = r"(@\S+|(?:\S+\s+){4}\S+)\s+(\S.*)"
_VARIABLE = r"([A-Za-z_]\w*)\s*=\s*(.*)"
_MARKER = r"#SCRON(?=\s|$)"


class CronEntry(NamedTuple):
    line: int
    cron: str
    command: str
    """For `sh`, with the file's variables filled in."""
    options: Layer


def read_crontab(text: str) -> tuple[list[CronEntry], list[str]]:
    """The entries, and warnings about lines that have no effect."""
    entries, warnings, variables = list[CronEntry](), list[str](), dict[str, str]()
    options, unused = Layer({"flavor": "slurm"}), 0
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            if re.match(_MARKER, line):
                unused = unused or number
                if words := SLURM.scan(split_words(line.removeprefix("#SCRON")), options):
                    raise Invalid(f"{words[0]!r} is not an option; quote a value that has spaces")
            elif re.match(r"(?i)#(SBATCH|SCRON)\b", line):
                warnings.append(f"line {number} is ignored: options go in lines that start with #SCRON")
            elif not line or line.startswith("#"):
                continue
            elif variable := re.fullmatch(_VARIABLE, line):
                variables[variable[1]] = re.sub(r"""^(["'])(.*)\1$""", r"\2", variable[2])
                if variable[1] in ("CRON_TZ", "TZ", "MAILTO", "PATH", "SHELL"):
                    warnings.append(f"line {number}: {variable[1]} is filled in where a command names it, and no more")
            elif entry := re.fullmatch(_ENTRY, line):
                entries.append(CronEntry(number, " ".join(entry[1].split()), _filled(entry[2], variables), options))
                options, unused = Layer({"flavor": "slurm"}), 0
            else:
                raise Invalid("write an entry as MINUTE HOUR DAY MONTH WEEKDAY COMMAND, like '30 2 * * * ./backup.sh'")
        except Invalid as error:
            raise Invalid(f"line {number}: {error}") from None
    if unused:
        warnings.append(f"line {unused}: no entry follows this #SCRON")
    return entries, warnings


def _filled(command: str, variables: dict[str, str]) -> str:
    """Any other variable is left to the shell."""
    return re.sub(r"\$(?:(\w+)|\{(\w+)\})", lambda found: variables.get(found[1] or found[2], found[0]), command)
