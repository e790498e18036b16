"""A script with directives as the fields of a job."""

from collections.abc import Sequence
from typing import Any

from hasched.client.lines import take_lines
from hasched.client.submission import wire
from hasched.model.errors import Invalid
from hasched.options.scripts import read_directives, read_script
from hasched.options.table import Layer
from hasched.options.translate import merge, translate


def script_fields(
    path: str, arguments: Sequence[str], given: dict[str, Any]
) -> tuple[dict[str, Any], list[str], list[str]]:
    """The fields, of which `given` wins over the script; the lines of a sweep; and the warnings."""
    script = read_script(path)
    layers = [Layer({"command": [path, *arguments], "script": script}), *read_directives(script, path)]
    entries = take_lines(given, merge(layers).settings.get("array", ""))
    # A layer cannot say None, which for the environment means a minimal one.
    apart = {"env": given["env"]} if "env" in given else {}
    fields, switches, warnings = translate([*layers, Layer(dict(wire(given)))])
    if "wrap" in switches:
        raise Invalid("--wrap stands in place of a script, so a script cannot hold it")
    return fields | apart, entries, warnings
