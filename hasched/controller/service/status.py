"""The health of one member, and the status of the cluster with its warnings."""

from collections.abc import Callable, Iterator

import msgspec

from hasched.controller.parts import Parts
from hasched.controller.replication.members import MemberView
from hasched.controller.service.views import all_counts
from hasched.controller.service.workers import worker_state
from hasched.controller.service.workforce import capacity_warnings
from hasched.model.api.cluster import (
    ControllerView,
    Health,
    SchedulerView,
    Status,
    WorkerBrief,
)
from hasched.model.configdoubts import outdated_host_lists
from hasched.model.units import format_duration
from hasched.state import notices
from hasched.version import __version__

CERTIFICATE_WARNING_SECONDS = 30 * 86_400.0
SKEW_WARNING_SECONDS = 5.0
LAG_WARNING_ENTRIES = 5000
MAX_WARNINGS = 20


class StatusViews:
    """Health is this member's own view, and needs no quorum. The status is the leader's, with what needs attention."""

    def __init__(self, parts: Parts, more_warnings: Callable[[], list[str]] = list) -> None:
        self._parts, self._more_warnings = parts, more_warnings
        self._outdated: tuple[int, list[str]] = 0, []
        self._replica = parts.replica

    def health(self) -> Health:
        replica = self._replica
        problem = self._why_not_ready()
        return Health(
            name=replica.name,
            role=replica.role,
            term=replica.term,
            applied=replica.applied,
            url=self._parts.settings.advertised.url,
            leader=replica.leader,
            version=__version__,
            time=replica.wall(),
            ready=not problem,
            problem=problem,
            mismatch="; ".join(self._parts.members.mismatches()),
        )

    def _why_not_ready(self) -> str:
        replica = self._replica
        if replica.role == "rejoining":
            return f"{replica.name} is rebuilding its state from the other controllers"
        if not replica.leading and (replica.role != "follower" or replica.leader is None):
            return replica.why_not_leading()
        if problem := self._parts.members.why_unreachable():
            return problem
        return "" if self._parts.supervisor.status().synced else "its scheduler is starting"

    def own_view(self) -> ControllerView:
        return next(each for each in self.controllers() if each.name == self._replica.name)

    def controllers(self) -> list[ControllerView]:
        return [self._controller(member) for member in self._parts.members.views()]

    def _controller(self, member: MemberView) -> ControllerView:
        replica, info = self._replica, member.info
        recorded = replica.state.members.get(member.name)
        known = replica.leading and member.match_index is not None
        return ControllerView(
            name=member.name,
            role=self._role(member),
            term=info.term if info else 0,
            applied=info.applied if info else 0,
            url=member.addresses.url,
            lag=max(0, replica.applied - (member.match_index or 0)) if known else None,
            version=info.member.version if info else recorded.version if recorded else "",
            clock_skew=round(member.clock_skew, 3) if member.reachable and member.clock_skew is not None else None,
            cert_expires=info.certificate_expires if info else None,
            level=replica.member_level(member.name),
            raft=member.addresses.raft,
            link=member.addresses.link,
            added=member.added,
        )

    def _role(self, member: MemberView) -> str:
        if not member.voter:
            return "joining"
        if not member.reachable or member.info is None:
            return "unreachable"
        if self._parts.witness.is_apart(member.name):
            return "down"
        # What a peer last said may be from before the election, which this member has just proven that it won.
        if member.name != self._replica.name and member.info.role in ("leader", "candidate"):
            return "follower" if member.match_index else "candidate"
        return member.info.role

    async def status(self, *, admin: bool) -> Status:
        replica, state, scheduler = self._replica, self._replica.state, self._parts.supervisor.status()
        members = self._parts.members.views()
        controllers = tuple(map(self._controller, members))
        workers = {name: worker_state(self._parts, each) for name, each in sorted(state.workers.items())}
        warnings = [
            *self._loss_warnings(),
            *self._parts.members.mismatches(),
            *self._parts.hub.recovery_warnings(),
            *self._member_warnings(members, controllers),
            *capacity_warnings(state, workers, replica.wall()),
            *self._parts.scaler.warnings(admin=admin),
            *scheduler.set_aside,
            *self._more_warnings(),
            *self._config_warnings(),
            *self._notice_warnings(),
            *self._worker_warnings(),
        ]
        if not scheduler.synced:
            failure = f"; it last failed with: {scheduler.last_failure}" if scheduler.last_failure else ""
            warnings.insert(0, f"the scheduler is starting, so no job starts just now{failure}")
        if scheduler.recording not in ("on", "off"):
            warnings.append(f"the recording has {scheduler.recording}")
        if len(warnings) > MAX_WARNINGS:
            warnings[MAX_WARNINGS:] = [f"and {len(warnings) - MAX_WARNINGS} more warnings"]
        return Status(
            cluster=state.config.cluster.name,
            leader=replica.name,
            controllers=controllers,
            workers=tuple(WorkerBrief(name=name, state=each) for name, each in workers.items()),
            jobs=all_counts(state.counts),
            scheduler=msgspec.convert(scheduler, SchedulerView, from_attributes=True),
            config_version=state.config_version,
            epoch=state.epoch,
            time=replica.wall(),
            warnings=tuple(warnings),
            level=state.level,
            last_backup=max(filter(None, (each.info.last_backup for each in members if each.info)), default=None),
        )

    def _config_warnings(self) -> list[str]:
        if self._outdated[0] != (state := self._replica.state).config_version:
            self._outdated = state.config_version, list(outdated_host_lists(state.config))
        return self._outdated[1]

    def _loss_warnings(self) -> Iterator[str]:
        if loss := self._replica.state.header.loss:
            jobs = f", with jobs {loss.first_id} to {loss.next_id - 1}" if loss.next_id > loss.first_id else ""
            yield (
                f"ACKNOWLEDGED LOG ENTRIES ARE LOST{jobs}: a controller had gone back in time, and the cluster went on "
                f"without what {loss.witness} has seen, so it may have issued those ids again. To keep what it has "
                "done since, run `hasched recover --accept-loss`. To go back instead, stop every controller, and run "
                "`hasched recover --dir FOLDER` on one that has the entries"
            )

    def _member_warnings(self, members: list[MemberView], views: tuple[ControllerView, ...]) -> Iterator[str]:
        for member, view in zip(members, views, strict=True):
            if view.role == "unreachable":
                yield f"the controller {view.name} cannot be reached" + (
                    f": {member.problem}" if member.problem else ""
                )
            elif view.role == "joining":
                doing = "is catching up" if member.reachable else "waits for its host to join and start it"
                yield f"the new controller {view.name} {doing}, and does not vote yet"
            elif self._parts.witness.is_apart(view.name):
                yield f"the controller {view.name} has log entries that the others lack, so it stays out, untouched"
            elif view.role == "rejoining":
                yield f"the controller {view.name} is rebuilding its state, and cannot vote until it has"
            elif member.info and member.info.damaged:
                yield f"the controller {view.name} has a damaged snapshot, and rebuilds it once the others can spare it"
            elif (view.lag or 0) > LAG_WARNING_ENTRIES:
                yield f"the controller {view.name} is {view.lag:,} log entries behind"
            if member.reachable and member.info and member.info.backup_problem:
                yield f"the controller {view.name} cannot take its backups: {member.info.backup_problem}"
            yield from self._node_warnings(view.name, view.clock_skew, view.cert_expires)
        yield from self._parts.members.cut_off(members).values()
        if len(versions := {view.version for view in views if view.version}) > 1:
            yield f"the controllers run different versions: {', '.join(sorted(versions))}"
        level = self._replica.state.level
        # A controller that has not been heard from yet has no version, and is not known to be old.
        if level < max(view.level for view in views) and (
            old := [v.name for v in views if v.version and v.level <= level]
        ):
            yield f"the cluster stays at level {level}, without the newer features, until you upgrade {', '.join(old)}"

    def _notice_warnings(self) -> Iterator[str]:
        for name, problem in sorted(self._parts.receiver_problems.items()):
            yield f"the receiver {name} takes no notifications: {problem}"
        state = self._replica.state
        if len(state.notices) >= notices.MAX_NOTICES:
            dropped = state.header.dropped_notices
            yield f"too many notifications wait, so some are being dropped ({dropped:,} so far)"

    def _worker_warnings(self) -> Iterator[str]:
        for name, worker in sorted(self._replica.state.workers.items()):
            link = self._parts.hub.view(name)
            if worker.state == "lost":
                yield f"the worker {name} is lost"
            elif link.silent:
                yield f"the worker {name} has been silent for {format_duration(link.silent_for)}"
            elif link.paused:
                yield f"the worker {name} takes no work: {link.paused}"
            yield from (f"on the worker {name}, {note}" for note in link.notes)
            if link.rival:
                yield f"the worker {name} has a rival: {link.rival}"
            yield from self._node_warnings(name, link.skew, link.cert_expires)
        for name, expires in sorted(self._parts.hub.login_certificates().items()):
            yield from self._node_warnings(name, None, expires)

    def _node_warnings(self, name: str, skew: float | None, expires: float | None) -> Iterator[str]:
        if skew is not None and abs(skew) > SKEW_WARNING_SECONDS:
            side = "ahead of" if skew > 0 else "behind"
            yield f"clock skew: {name} is {format_duration(abs(skew))} {side} the leader"
        if expires is not None and (left := expires - self._replica.wall()) < CERTIFICATE_WARNING_SECONDS:
            when = f"expires in {format_duration(left)}" if left > 0 else "has expired"
            yield f"the certificate of {name} {when}; it has not renewed itself, and its log says why"
