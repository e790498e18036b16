"""`Client`, the Python interface to a cluster."""

from __future__ import annotations

import builtins
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from hasched.client import jobs, routes
from hasched.client.config import ClientConfig, load_config
from hasched.client.records import Command, Job, JobId, JobOptions, Outcome, Why, job_fields, job_of, record, why_of
from hasched.client.streams import read_output
from hasched.client.submission import complete, send, surroundings, wire
from hasched.client.transport import Transport
from hasched.model.errors import Invalid

if TYPE_CHECKING:
    from hasched.client.executor import JobExecutor
    from hasched.client.requests import JobsQuery

Stream = Literal["stdout", "stderr"]


class Client:
    """A connection to a cluster, which threads may share. Every call finds the leader and rides out a failover.

    Without arguments it finds the cluster as the `hasched` command does. `config` names a client.toml; or give
    `endpoints` and `token`, and `ca` for TLS. A call raises `Unavailable` after `patience` seconds without a leader.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | None = None,
        *,
        endpoints: Sequence[str] = (),
        token: str = "",
        ca: str | os.PathLike[str] = "",
        patience: float = 30.0,
    ) -> None:
        if config and endpoints:
            raise Invalid("give a config file or endpoints, not both")
        source = ""
        if not endpoints:
            found = load_config(config)
            source = found.source
            endpoints, token, ca = [each.url for each in found.endpoints], token or found.token, ca or found.ca
        self._transport = Transport(ClientConfig(endpoints, token, os.fspath(ca), source), patience=patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes idle connections. The client stays usable."""
        self._transport.close()

    def submit(self, command: Command, *, key: str | None = None, **options: Unpack[JobOptions]) -> int:
        """Submits a job and returns its id. It runs in this folder, with this environment, unless told otherwise.

        Repeating the call with the same `key`, within a day, returns the same id and makes no second job.
        """
        return self._submit([{"command": command, **options}], key)[0]

    def submit_many(
        self, jobs: Iterable[Command | Mapping[str, Any]], *, key: str | None = None, **options: Unpack[JobOptions]
    ) -> builtins.list[int]:
        """Submits commands, or mappings of a `command` and options of their own, and returns the ids in order.

        They go in batches of up to 1,000, each all or none. An error's `submitted` holds the ids of earlier ones.
        """
        if isinstance(jobs, str | Mapping):
            raise Invalid("submit_many takes a list of jobs; for one, use submit")
        return self._submit(
            ({**options, **(job if isinstance(job, Mapping) else {"command": job})} for job in jobs), key
        )

    def _submit(self, jobs: Iterable[Mapping[str, Any]], key: str | None) -> builtins.list[int]:
        around = surroundings()
        ids, remarks = send(self._transport, (complete(job_fields(job), around) for job in jobs), key=key)
        for remark in dict.fromkeys(remarks):
            warnings.warn(remark, stacklevel=3)
        return ids

    def get(self, job: JobId) -> Job:
        """Raises `NotFound` for a job that never was, or has left the history."""
        return job_of(routes.JOB.at(job).call(self._transport))

    def list(
        self,
        *,
        state: str | Sequence[str] | None = None,
        user: str | None = None,
        queue: str | None = None,
        project: str | None = None,
        name: str | None = None,
        expand: bool = False,
        limit: int | None = None,
    ) -> builtins.list[Job]:
        """The jobs that match, ended ones too, oldest first. `state` also takes `active` and `ended`.

        An array is one job, unless `expand` asks for its elements.
        """
        query: JobsQuery = {
            "state": _filter("state", state),
            "user": _filter("user", user),
            "queue": _filter("queue", queue),
            "project": _filter("project", project),
            "name": _filter("name", name),
            "expand": expand,
        }
        return [job_of(row) for row in jobs.matching(self._transport, wire(query), limit)]

    @overload
    def wait(self, ids: JobId, timeout: float | None = None) -> Outcome: ...  # type: ignore[overload-overlap]

    @overload
    def wait(self, ids: Iterable[JobId], timeout: float | None = None) -> builtins.list[Outcome]: ...

    def wait(self, ids: JobId | Iterable[JobId], timeout: float | None = None) -> Outcome | builtins.list[Outcome]:
        """Waits until a job has ended, or all of several, and tells how. Raises `TimeoutError` after `timeout`."""
        waited = jobs.wait(self._transport, _listed(ids), timeout)
        if not waited["finished"]:
            raise TimeoutError(f"not all jobs have ended after {timeout} s: {waited['counts']}")
        outcomes = [record(Outcome, job) for job in waited["jobs"]]
        return outcomes[0] if isinstance(ids, int | str) else outcomes

    def cancel(self, ids: JobId | Iterable[JobId]) -> int:
        """Cancels a job or several, and returns how many had not ended yet. Running ones take a moment to stop."""
        return jobs.control(self._transport, "cancel", _listed(ids))["count"]

    def release(self, ids: JobId | Iterable[JobId]) -> int:
        """Lets jobs that were submitted with `hold` start, and returns how many were held."""
        return jobs.control(self._transport, "release", _listed(ids))["count"]

    def logs(self, job: JobId, stream: Stream = "stdout") -> str:
        """A job's output so far, as UTF-8 with anything else replaced. For exact bytes, use `read_logs`."""
        return b"".join(self.read_logs(job, stream)).decode(errors="replace")

    def read_logs(self, job: JobId, stream: Stream = "stdout", *, follow: bool = False) -> Iterator[bytes]:
        """A job's output in pieces. With `follow`, it goes on until the job has ended."""
        return read_output(self._transport, job, stream=stream, follow=follow)

    def why(self, job: JobId) -> Why:
        return why_of(routes.WHY.at(job).call(self._transport))

    def executor(self, *, python: str | None = None, **options: Unpack[JobOptions]) -> JobExecutor:
        """A `concurrent.futures` executor that runs each call as a job with these options."""
        from hasched.client.executor import JobExecutor

        return JobExecutor(self, python=python, **options)


def _filter(key: str, value: str | Sequence[str] | None) -> list[str] | None:
    if value is not None and not value:
        raise Invalid(f"{key} is empty; give a value, or None for any")
    return None if value is None else [value] if isinstance(value, str) else list(value)


def _listed(ids: JobId | Iterable[JobId]) -> list[JobId]:
    return [ids] if isinstance(ids, int | str) else list(ids)
