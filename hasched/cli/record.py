"""`hasched record`: fetches a controller's recording of its scheduler."""

import os
from pathlib import Path

from hasched.cli.output import print_json, warn
from hasched.cli.parsing import Parser, run_action
from hasched.client import routes
from hasched.client.config import ClientConfig
from hasched.client.errors import ClientError, Unavailable
from hasched.client.transport import Transport
from hasched.model.errors import Invalid, nearest

_EXAMPLE = "hasched record export today.rec && hasched sim today.rec --verify"


def main(argv: list[str]) -> int:
    return run_action("record", {"export": export}, argv, _EXAMPLE)


def export(argv: list[str]) -> int:
    """save the scheduler's recording to a file, for 'hasched sim'"""
    description = (
        "Save the scheduler's recording to a file. Every controller records every event, and the decisions\n"
        "that it made while it led. This needs an admin's token, and no quorum."
    )
    parser = Parser("record export", description, _EXAMPLE, json=True)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--controller", metavar="NAME", help="whose recording (default: the leader's)")
    args = parser.parse_args(argv)
    with Transport() as cluster:
        own = cluster.config
        config = ClientConfig([_endpoint_of(cluster, args.controller)], own.token, own.ca, own.source)
    with Transport(config) as controller:
        headers = _download(controller, args.file)
    name, size = headers.get("x-hasched-controller", ""), args.file.stat().st_size
    if (status := headers.get("x-hasched-recording", "on")) != "on":
        warn(f"the recorder of {name} is {status}, so the file may not reach the present")
    if args.json:
        print_json({"file": str(args.file), "controller": name, "bytes": size})
    else:
        print(f"saved the recording of {name} to {args.file} ({size:,} bytes)")
    return 0


def _endpoint_of(cluster: Transport, wanted: str | None) -> str:
    urls: dict[str, str] = {}
    failures = []
    for endpoint in cluster.endpoints.all:
        try:
            _, health = routes.HEALTH.ask(cluster, endpoint, timeout=2.0)
            if health["name"] == wanted or (wanted is None and health["role"] == "leader"):
                return endpoint.url
            urls[health["name"]] = endpoint.url
        except (ClientError, KeyError, TypeError) as error:
            failures.append(f"{endpoint.url}: {error}")
    if wanted is None and urls:
        return next(iter(urls.values()))
    if failures or wanted is None:
        raise Unavailable(f"{wanted or 'a controller'} cannot be reached ({'; '.join(failures)})")
    raise Invalid(f"no endpoint of the client config is the controller {wanted!r}; {nearest(wanted, urls)}")


def _download(controller: Transport, path: Path) -> dict[str, str]:
    """The file appears whole or not at all."""
    if path.exists() and not path.is_file():
        raise Invalid(f"{path} is not a regular file; name the file to write")
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            response = controller.download(routes.RECORDING.path, file)
        draft.replace(path)
    except OSError as error:
        raise Invalid(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        draft.unlink(missing_ok=True)
    return response.headers
