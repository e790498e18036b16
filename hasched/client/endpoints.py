"""The controllers that a client tries: those of its config, and those that the cluster has told it of.

The leader names the controllers in every answer, so a client knows them all before any is removed. Such a list comes
from whom the client already trusts with its token, and each address is held to the same certificate checks as a
configured one. It is kept in the user's cache folder, since most clients live for one request.

A client that is answered at one of the listed addresses reaches the controllers directly, and tries the list first. One
that is answered elsewhere goes through a proxy or NAT, and keeps the list for when all else fails.
"""

import json
import os
from collections.abc import Iterable

from hasched.client.config import ClientConfig, Endpoint, cache_dir
from hasched.client.errors import ConfigError
from hasched.model.hostnames import is_loopback

MAX_LEARNED = 16
_MAX_FILE_BYTES = 16 * 1024


class Endpoints:
    """Any thread may use it: the lists are replaced, never changed. An `Endpoint` that stays is the same object."""

    def __init__(self, config: ClientConfig) -> None:
        self.all = self.preferred = self._configured = config.endpoints
        """In the order in which to try them; and those to which an answer that names the leader may lead."""
        self._key = [config.ca, *(endpoint.url for endpoint in config.endpoints)]
        self._learned: tuple[list[str], bool] = ([], False)
        if not all(endpoint.path for endpoint in config.endpoints):
            self._recall()

    @property
    def _file(self) -> str:
        import zlib

        return os.path.join(cache_dir(), f"controllers-{zlib.crc32(json.dumps(self._key).encode()):08x}.json")

    def _recall(self) -> None:
        try:
            with open(self._file, "rb") as file:
                # Under sudo it may be another user's, who must not choose where this one's token goes.
                if os.fstat(file.fileno()).st_uid == os.geteuid():
                    kept = json.loads(file.read(_MAX_FILE_BYTES))
                    if kept["config"] == self._key:
                        self._arrange([str(url) for url in kept["controllers"]], bool(kept["direct"]))
        except (OSError, ValueError, LookupError, TypeError):
            pass

    def is_configured(self, endpoint: Endpoint) -> bool:
        return endpoint in self._configured

    def are_known(self, listed: str) -> bool:
        urls = set(listed.lower().split())
        return bool(urls) and urls <= {endpoint.url for endpoint in self.all}

    def add(self, urls: Iterable[str]) -> None:
        """As a last resort, and only for this process."""
        known = {endpoint.url for endpoint in self.all}
        self.all = [*self.all, *(each for each in map(self._usable, urls) if each and each.url not in known)]

    def learn(self, listed: str, source: Endpoint) -> None:
        """`listed` is what `source` has named, apart by spaces. With none, it forgets them all."""
        urls = listed.lower().split()[:MAX_LEARNED]
        if sorted(urls) == sorted(self._key[1:]):
            urls = []
        if source.path or (urls, source.url in urls) == self._learned:
            return
        self._arrange(urls, source.url in urls)
        draft = f"{self._file}.{os.urandom(4).hex()}"
        try:
            os.makedirs(os.path.dirname(draft), mode=0o700, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                json.dump({"config": self._key, "controllers": urls, "direct": source.url in urls}, file)
            os.replace(draft, self._file)
        except OSError:
            # Without a cache it is learned again by the next process.
            if os.path.lexists(draft):
                os.unlink(draft)

    def _arrange(self, urls: list[str], direct: bool) -> None:
        known = {endpoint.url: endpoint for endpoint in self.all}
        learned = list({each.url: known.get(each.url, each) for each in map(self._usable, urls) if each}.values())
        learned.sort(key=lambda endpoint: endpoint not in self._configured)
        self.preferred = learned if direct and learned else self._configured
        self.all = list(dict.fromkeys((*self.preferred, *self._configured, *learned)))
        self._learned = (urls, direct)

    def _usable(self, url: str) -> Endpoint | None:
        """Nothing is learned that is less safe than what is configured."""
        try:
            endpoint = Endpoint(url)
        except ConfigError:
            return None
        alike = any(each.tls == endpoint.tls and not each.path for each in self._configured)
        return endpoint if alike and (endpoint.tls or is_loopback(endpoint.host)) else None
