"""`Client`, the Python interface to a cluster."""

from __future__ import annotations

import builtins
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from hasched.client import jobs, routes
from hasched.client.arguments import OneJob, SomeJobs, id_of, ids_of
from hasched.client.changes import JobChanges
from hasched.client.config import ClientConfig, load_config
from hasched.client.display import Table
from hasched.client.lines import take_lines, upload
from hasched.client.links import LIFETIME, dashboard_link
from hasched.client.listing import Filters, listed
from hasched.client.records import (
    Command,
    Completed,
    Job,
    JobOptions,
    Outcome,
    Text,
    Why,
    job_fields,
    job_of,
    outcome_cells,
    record,
    spec_fields,
    why_of,
)
from hasched.client.reports import ClusterReports, printing_well, table
from hasched.client.running import run_inside, see_through
from hasched.client.schedules import Schedules
from hasched.client.scripts import script_fields
from hasched.client.streams import MAX_CHUNK, read_output
from hasched.client.submission import complete, send, surroundings
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.units import parse_duration

if TYPE_CHECKING:
    from hasched.client import answers
    from hasched.client.calls.executor import JobExecutor
    from hasched.client.calls.pool import Pool

Stream = Literal["stdout", "stderr"]


class Client(JobChanges, ClusterReports):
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

    @property
    def schedules(self) -> Schedules:
        """Jobs that the cluster submits again at set times."""
        return Schedules(self._transport)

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

        def spec_of(job: Mapping[str, Any]) -> dict[str, Any]:
            entries = take_lines(fields := job_fields(job))
            return complete(fields, around) | upload(self._transport, entries)

        ids, remarks = send(self._transport, map(spec_of, jobs), key=key)
        for remark in dict.fromkeys(remarks):
            warnings.warn(remark, stacklevel=3)
        return ids

    def submit_script(self, path: Text, *arguments: Text, key: str | None = None, **options: Unpack[JobOptions]) -> int:
        """Submits a copy of a script, with the options of its #HASCHED, #SBATCH or #BSUB lines beneath these."""
        words = [os.fspath(each) for each in arguments]
        fields, entries, remarks = script_fields(os.fspath(path), words, spec_fields(options))
        spec = complete(fields, surroundings()) | upload(self._transport, entries)
        ids, more = send(self._transport, [spec], key=key)
        for remark in (*remarks, *more):
            warnings.warn(remark, stacklevel=2)
        return ids[0]

    def check(self, command: Command, *, strict: bool = False, **options: Unpack[JobOptions]) -> builtins.list[str]:
        """Submits nothing, but raises what `submit` would, and returns its warnings.

        With `strict`, a job that no known host could fit is refused.
        """
        take_lines(fields := job_fields({"command": command, **options}))
        return send(self._transport, [complete(fields, surroundings())], strict=strict, dry_run=True)[1]

    def run(
        self,
        command: Command,
        *,
        input: str | bytes | None = None,
        key: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Completed:
        """Submits a job, waits for it, and returns its exit code and output. Ctrl-C cancels it."""
        if any(map(options.get, ("array", "each_line", "throttle"))):
            raise Invalid("run returns the output of one job; for an array use submit and wait")
        fields = job_fields({"command": command, **options}) | ({} if input is None else {"interactive": "pipe"})
        ids, remarks = send(self._transport, [complete(fields, surroundings())], key=key)
        for remark in remarks:
            warnings.warn(remark, stacklevel=2)
        return see_through(self._transport, ids[0], input.encode() if isinstance(input, str) else input)

    def exec(self, job: OneJob, command: Command, *, host: str = "", input: str | bytes = b"") -> Completed:
        """Runs a command inside one of your running jobs, under its limits, by default on its first host."""
        line = ["sh", "-c", command] if isinstance(command, str) else [os.fspath(each) for each in command]
        return run_inside(self._transport, id_of(job), line, host, input.encode() if isinstance(input, str) else input)

    def get(self, job: OneJob) -> Job:
        """Raises `NotFound` for a job that never was, or has left the history."""
        return job_of(routes.JOB.at(id_of(job)).call(self._transport))

    def list(self, ids: SomeJobs | None = None, **filters: Unpack[Filters]) -> Table[Job]:
        """The jobs that match, ended ones too, oldest first. An array is one job, unless `expand` is given."""
        return listed(self._transport, routes.JOBS, "asc", ids, filters)

    def history(self, ids: SomeJobs | None = None, **filters: Unpack[Filters]) -> Table[Job]:
        """The ended jobs that match, newest first."""
        return listed(self._transport, routes.HISTORY, "desc", ids, filters)

    @overload
    def wait(self, ids: OneJob, timeout: float | None = None) -> Outcome: ...  # type: ignore[overload-overlap]

    @overload
    def wait(self, ids: Iterable[OneJob], timeout: float | None = None) -> Table[Outcome]: ...

    def wait(self, ids: SomeJobs, timeout: float | None = None) -> Outcome | Table[Outcome]:
        """Waits until a job has ended, or all of several, and tells how. Raises `TimeoutError` after `timeout`."""
        waited = jobs.wait(self._transport, ids_of(ids), timeout)
        if not waited["finished"]:
            raise TimeoutError(f"not all jobs have ended after {timeout} s: {waited['counts']}")
        outcomes = Table((record(Outcome, job) for job in waited["jobs"]), outcome_cells)
        return outcomes[0] if isinstance(ids, OneJob) else outcomes

    def logs(
        self,
        job: OneJob,
        stream: Stream = "stdout",
        *,
        attempt: int | None = None,
        host: str = "",
        tail: int | None = None,
    ) -> str:
        """A job's output so far, as UTF-8 with anything else replaced. For exact bytes, use `read_logs`.

        `tail` gives so many of the last lines, from within the last MiB.
        """
        if tail is not None and tail < 1:
            raise Invalid("tail is a number of lines, from 1")
        data = b"".join(read_output(self._transport, id_of(job), stream, False, attempt, host, -MAX_CHUNK * bool(tail)))
        return (b"".join(io.BytesIO(data).readlines()[-tail:]) if tail else data).decode(errors="replace")

    def read_logs(
        self,
        job: OneJob,
        stream: Stream = "stdout",
        *,
        follow: bool = False,
        attempt: int | None = None,
        host: str = "",
    ) -> Iterator[bytes]:
        """A job's output in pieces. With `follow`, it goes on until the job has ended."""
        return read_output(self._transport, id_of(job), stream, follow, attempt, host)

    def why(self, job: OneJob) -> Why:
        return why_of(routes.WHY.at(id_of(job)).call(self._transport))

    def summary(self, array: OneJob) -> answers.SweepSummary:
        """An array's failures by cause, its run times and peak memory, and the request that would have been right."""
        return printing_well(routes.SUMMARY.at(id_of(array)).call(self._transport))

    def script(self, job: OneJob) -> str | None:
        """None for a job that was submitted as a command."""
        return routes.SCRIPT.at(id_of(job)).call(self._transport)["script"]

    def environment(self, job: OneJob) -> dict[str, str]:
        """As it was submitted."""
        return routes.SCRIPT.at(id_of(job)).call(self._transport)["env"] or {}

    def steps(self, job: OneJob) -> Table[answers.StepRecord]:
        """The steps that `srun` made in its last attempt, with what each has used."""
        number = self.get(job).id
        found = routes.STEPS.call(self._transport, query={"ids": [number], "usage": True})["jobs"]
        records = (each for job_steps in found for each in job_steps["steps"]["records"])
        return table(records, "number name state exit_code hosts tasks cpus gpus started ended")

    def samples(self, job: OneJob, *, attempt: int | None = None, host: str | None = None) -> Table[answers.SampleView]:
        """Its busy CPUs and its memory over time, by default in its last attempt and on its first host."""
        answer = routes.SAMPLES.at(id_of(job)).call(self._transport, query={"attempt": attempt, "host": host})
        return table(answer["samples"], "seconds cpus mem_mb")

    def dashboard(self, *, lifetime: float | str | timedelta = LIFETIME, read_only: bool = False) -> str:
        """A link that signs a browser in as you. It holds a token, so keep it out of a notebook that you share."""
        seconds = lifetime.total_seconds() if isinstance(lifetime, timedelta) else lifetime
        seconds = parse_duration(seconds) if isinstance(seconds, str) else seconds
        return dashboard_link(self._transport, seconds, read_only)[0]

    def executor(self, *, python: str | None = None, **options: Unpack[JobOptions]) -> JobExecutor:
        """A `concurrent.futures` executor that runs each call as a job with these options."""
        from hasched.client.calls.executor import JobExecutor

        return JobExecutor(self, python=python, **options)

    def pool(
        self,
        workers: int,
        *,
        python: str | None = None,
        call_retries: int = 2,
        idle: float | str | timedelta = 60.0,
        **options: Unpack[JobOptions],
    ) -> Pool:
        """A `concurrent.futures` executor that runs calls in the warm processes of so many jobs with these options."""
        from hasched.client.calls.pool import Pool

        return Pool(self, workers=workers, python=python, call_retries=call_retries, idle=idle, **options)
