"""The options for containers, which hasched's own commands and Slurm's share."""

from hasched.options.table import Option, field, ignored, refused, word_list

KEYS = ("container", "container_mounts", "container_workdir", "container_env")


def _image(text: str) -> str:
    from hasched.model.containers import parse_image  # Only containers pay for the import.

    parse_image(text)
    return text


def _mounts(text: str) -> list[str]:
    from hasched.model.containers import parse_mount

    mounts = text.split(",")
    for mount in mounts:
        parse_mount(mount)
    return mounts


OPTIONS = [
    Option(
        "--container --container-image IMAGE", "run in this image, from a file or a registry", field(KEYS[0], _image)
    ),
    Option("--container-mounts LIST", "also mount these, like /data,/a:/b:ro", field(KEYS[1], _mounts), adds=True),
    Option("--container-workdir FOLDER", "start in this folder of the container", field(KEYS[2])),
    Option("--container-env NAMES", "your variables that go before the image's", field(KEYS[3], word_list), adds=True),
]
OF_PYXIS = [
    Option("--container-mount-home", "accepted: a container has your home folder"),
    Option("--no-container-entrypoint", "accepted: an image's entry point is not run"),
    *ignored(
        "the runtime decides",
        "--container-remap-root",
        "--no-container-remap-root",
        "--container-writable",
        "--container-readonly",
    ),
    *ignored("each task has a new container", "--container-name NAME"),
    *refused("a container is thrown away at its end", "--container-save PATH"),
    *refused("put the entry point before your command", "--container-entrypoint"),
    *refused("a container has your home folder; set HOME to another", "--no-container-mount-home"),
]
