"""Where the cluster is, and who we are to it.

The first of these files counts: the one that `HASCHED_CONFIG` names, the user's, the site's, the default local
cluster's. `HASCHED_TOKEN` overrides its token. Without a file or without a token, the host's own socket is used where
there is one: the worker behind it knows the caller by uid. A job inherits `HASCHED_CONFIG` from another host, so inside
one a file that cannot be opened counts as none.
"""

import os
import re
from collections.abc import Sequence

from hasched.client.errors import ConfigError, NoCluster
from hasched.model.errors import Invalid
from hasched.model.hostnames import is_loopback

SITE_FILE = "/etc/hasched/client.toml"
DEFAULT_SOCKET = "/run/hasched/socket"
_KEYS = ("endpoints", "token", "ca")

_URL = r"(?i)(https?)://(?:\[([0-9a-f:.]+)\]|((?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?))(?::([0-9]{1,5}))?/?"


class Endpoint:
    """One way into the cluster: `http://HOST:PORT`, `https://HOST:PORT` or `unix:PATH`."""

    def __init__(self, url: str) -> None:
        url = url.strip()
        self.path = self.host = ""
        self.port = 0
        self.tls = False
        if url.startswith("unix:/"):
            self.path = "/" + url.removeprefix("unix:").lstrip("/")
            self.authority = "localhost"
            self.url = f"unix:{self.path}"
            return
        found = re.fullmatch(_URL, url, re.ASCII)
        if not found or not 0 < int(found[4] or 1) < 65536:
            raise ConfigError(f"{url!r} is not an endpoint; write it like https://ctl1.example.org:7700")
        self.tls = found[1].lower() == "https"
        self.host = (found[2] or found[3]).lower()
        self.port = int(found[4] or (443 if self.tls else 80))
        self.authority = f"[{self.host}]:{self.port}" if found[2] else f"{self.host}:{self.port}"
        self.url = f"{found[1].lower()}://{self.authority}"


class ClientConfig:
    """`ca` is the file of the certificate that signed the controllers'; without it the system's are trusted."""

    def __init__(self, endpoints: Sequence[str], token: str = "", ca: str = "", source: str = "") -> None:
        if isinstance(endpoints, str) or not endpoints:
            raise ConfigError('endpoints must list the controllers, like endpoints = ["https://ctl1.example.org:7700"]')
        self.endpoints = list({endpoint.url: endpoint for endpoint in map(Endpoint, endpoints)}.values())
        self.token = token.strip()
        self.ca = ca
        self.source = source
        if not (self.token.isascii() and self.token.isprintable()) or " " in self.token:
            raise ConfigError("the token holds characters that no token has; copy it again")
        for endpoint in self.endpoints:
            if not (endpoint.tls or endpoint.path or is_loopback(endpoint.host)):
                raise ConfigError(f"{endpoint.url} would carry the token unencrypted; use https off loopback")


def default_dir() -> str:
    """The folder of the local cluster that `hasched up` starts when it is given none."""
    return os.path.join(_xdg("XDG_STATE_HOME", "~/.local/state"), "hasched", "local")


def user_file() -> str:
    return os.path.join(_xdg("XDG_CONFIG_HOME", "~/.config"), "hasched", "client.toml")


def cache_dir() -> str:
    return os.path.join(_xdg("XDG_CACHE_HOME", "~/.cache"), "hasched")


def _xdg(variable: str, fallback: str) -> str:
    folder = os.environ.get(variable, "")
    return folder if os.path.isabs(folder) else os.path.expanduser(fallback)


def load_config(path: str | os.PathLike[str] | None = None) -> ClientConfig:
    """Reads `path`, or else finds the config."""
    named = os.fspath(path) if path else os.environ.get("HASCHED_CONFIG", "")
    usual = (user_file(), SITE_FILE, os.path.join(default_dir(), "client.toml"))
    file = os.path.expanduser(named) or next(filter(os.path.exists, usual), "")
    in_job = not path and "HASCHED_JOB_ID" in os.environ and os.environ.get("HASCHED_SOCKET")
    config = _read(file) if file and (not in_job or os.access(file, os.R_OK)) else None
    if config and config.token:
        return config
    socket = os.environ.get("HASCHED_SOCKET") or DEFAULT_SOCKET
    if os.path.exists(socket) or (not config and (in_job or socket != DEFAULT_SOCKET)):
        return ClientConfig([f"unix:{os.path.abspath(socket)}"], source=socket)
    if config:
        return config
    raise NoCluster(
        f"found no cluster: start one with 'hasched up', set HASCHED_CONFIG to a client.toml, or put one at {usual[0]}"
    )


def _read(file: str) -> ClientConfig:
    # The parser takes half as long to import as Python takes to start, and a user of the socket has no file.
    from hasched.model.tomlfile import array, check_keys, read_document, string

    if os.path.isdir(file):
        file = os.path.join(file, "client.toml")
    try:
        given = read_document(file)
    except Invalid as error:
        raise ConfigError(str(error)) from None
    try:
        check_keys(given, _KEYS)
        listed = array(given.get("endpoints", []), ("endpoints",), of_words=True)
        endpoints = [string(url, ("endpoints", position)) for position, url in enumerate(listed)]
        token, ca = (string(given.get(key, ""), (key,)) for key in ("token", "ca"))
        ca = ca and os.path.join(os.path.dirname(os.path.abspath(file)), os.path.expanduser(ca))
        return ClientConfig(endpoints, os.environ.get("HASCHED_TOKEN") or token, ca, file)
    except (Invalid, ConfigError) as error:
        raise ConfigError(f"{file}: {error}") from None
