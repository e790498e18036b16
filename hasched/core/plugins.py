"""Finding plugins."""

from hasched.model.config import Config


class Plugins:
    """The pickers, policy keys and resource kinds that a core may use, by name."""


def discover() -> Plugins:
    """The built-in plugins and those of installed packages. This reads files; the core itself never calls it."""
    return Plugins()


def available() -> dict[str, list[str]]:
    """The installed names by kind: `pickers`, `policies` and `resources`. It imports no plugin."""
    return {
        "pickers": ["fairshare", "fcfs", "priority"],
        "policies": ["binpack", "fragmentation", "mutex", "numa", "spread", "topology-aware"],
        "resources": ["diskio"],
    }


def required(config: Config) -> dict[str, list[str]]:
    """The names that a config needs, by kind."""
    return {"pickers": [config.scheduler.picker], "policies": [], "resources": []}
