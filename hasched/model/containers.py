"""How a job names an image and its mounts, and which runtimes can run that image. No I/O.

The name alone decides, since only the job's hosts may have the file, and the scheduler must choose among them.
"""

import re
from typing import NamedTuple

from hasched.model.errors import Invalid

APPTAINER, PODMAN = RUNTIMES = ("apptainer", "podman")
OWN_STORE = "localhost/"
"""Podman's prefix for what a user has built."""

_ARCHIVES = ("docker-archive:", "oci-archive:")
_FILES = (".sif", ".simg", ".img", ".sqsh", ".sqfs", ".squashfs")
_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@+-]*", re.ASCII)
_MOUNT_FLAGS = {"ro", "rw", "bind", "rbind", "private", "rprivate"}


class Image(NamedTuple):
    transport: str
    """What goes before `place` on a runtime's command line."""
    place: str
    runtimes: tuple[str, ...]

    @property
    def is_path(self) -> bool:
        return self.transport in ("", *_ARCHIVES)

    @property
    def needs(self) -> str:
        return " or ".join(name.capitalize() for name in self.runtimes)


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool = False


def parse_image(text: str) -> Image:
    """Raises `Invalid`."""
    if not text.isprintable() or text.strip() in ("", *_ARCHIVES):
        raise Invalid(f"{text!r} names no image; write it like docker://python:3.12 or ./image.sif")
    if text.startswith(_ARCHIVES):
        kind, _, path = text.partition(":")
        return Image(f"{kind}:", path, RUNTIMES)
    scheme, named, reference = text.partition("://")
    if not named and text.endswith((".tar", ".tar.gz")):
        return Image(_ARCHIVES[0], text, RUNTIMES)
    if not named and (text.startswith(("/", ".", "~")) or text.endswith(("/", *_FILES))):
        return Image("", text, (APPTAINER,))
    # Pyxis writes REGISTRY#NAME.
    reference = (reference if named else text).replace("#", "/", 1)
    if not _REFERENCE.fullmatch(reference) or (named and scheme not in ("docker", "oras", "library")):
        raise Invalid(f"{text!r} is no image's name; write it like docker://python:3.12, or a path like ./image.sif")
    if named and scheme != "docker":
        return Image(f"{scheme}://", reference, (APPTAINER,))
    if not named and reference.startswith(OWN_STORE):
        return Image(OWN_STORE, reference.removeprefix(OWN_STORE), (PODMAN,))
    first, slash, _ = reference.partition("/")
    has_registry = slash and (first == "localhost" or "." in first or ":" in first)
    return Image("docker://", reference if has_registry else f"docker.io/{reference}", RUNTIMES)


def parse_mount(text: str) -> Mount:
    """`SOURCE[:TARGET[:FLAGS]]`. Raises `Invalid`."""
    source, *rest = text.split(":")
    if len(rest) == 1 and _MOUNT_FLAGS.issuperset(rest[0].split("+")):
        rest.insert(0, "")
    target, flags = [*rest, "", ""][:2]
    if not (source and text.isprintable()) or len(rest) > 2 or (target and not target.startswith("/")):
        raise Invalid(f"{text!r} is not SOURCE[:TARGET[:ro]], with an absolute TARGET")
    if flags and not _MOUNT_FLAGS.issuperset(flags.split("+")):
        raise Invalid(f"{text!r} has the unknown flag {flags!r}; choose from ro and rw")
    return Mount(source, target, "ro" in flags.split("+"))


def check(image: str, mounts: tuple[str, ...], workdir: str, launch: str) -> None:
    """Raises `Invalid` for options that no host could obey."""
    if not image:
        if mounts or workdir:
            raise Invalid("a container's mounts and folder need its image; add --container IMAGE")
        return
    parse_image(image)
    for mount in mounts:
        parse_mount(mount)
    if workdir and not (workdir.startswith("/") and workdir.isprintable()):
        raise Invalid(f"the folder in the container must be an absolute path, not {workdir!r}")
    if launch == "mpi":
        raise Invalid("--launch mpi does not go with a container; start the ranks with 'srun --container IMAGE'")
