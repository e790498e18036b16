"""Every route that the client calls, with the types of its query string, its body and its answer.

    job = routes.JOB.at(42).call(transport)
    routes.DRAIN.call(transport, {"names": ["n07"], "reason": "bad fan"})

No path is spelled anywhere else on the client's side, and a test holds this table to the controller's. The types are
for the type checker alone: nothing imports them at run time, so that `hasched submit` stays quick to start.
"""

from __future__ import annotations

import re
from types import GenericAlias

from hasched.client.config import Endpoint
from hasched.client.http import Response, quote
from hasched.client.transport import HEALTH_PATH, Transport, decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Generic, Self, TypeVar

    from hasched.client import answers, requests

    Q = TypeVar("Q", bound=Mapping[str, object] | None)
    B = TypeVar("B")
    A = TypeVar("A")

    class _Generic(Generic[Q, B, A]): ...

else:

    class _Generic:
        __class_getitem__ = classmethod(GenericAlias)


class ClientRoute(_Generic["Q", "B", "A"]):
    """`ClientRoute[query, body, answer]`, where None is none and `bytes` is anything but JSON.

    A route that `reads` changes nothing though it is no GET, and so takes no request key.
    """

    def __init__(self, method: str, path: str, *, reads: bool = False) -> None:
        self.method, self.path, self.reads = method, path, reads

    def at(self, *values: int | str) -> Self:
        """With the parameters of its path filled in."""
        path = re.sub(r"\{\w+\}", "{}", self.path).format(*(quote(str(value)) for value in values))
        return type(self)(self.method, path, reads=self.reads)

    def call(
        self,
        transport: Transport,
        body: B | None = None,
        *,
        query: Q | None = None,
        key: str | None = None,
        timeout: float | None = None,
        patience: float | None = None,
    ) -> A:
        """The decoded answer. See `Transport.json` for the rest."""
        key = "" if self.reads else key
        answer: A = transport.json(self.method, self.path, body, query, key, timeout, patience)
        return answer

    def read(self, transport: Transport, query: Q, *, timeout: float, patience: float | None) -> Response:
        """For an answer of bytes, with its facts in headers."""
        return transport.raw(self.method, self.path, None, query, None, timeout, patience)

    def ask(self, transport: Transport, endpoint: Endpoint, timeout: float) -> tuple[int, A]:
        """The status and the answer of one controller. See `Transport.ask`."""
        response = transport.ask(endpoint, self.path, timeout)
        return response.status, decode(response)


SUBMIT: ClientRoute[requests.SubmitQuery, bytes, answers.Submitted] = ClientRoute("POST", "/v1/jobs")
JOBS: ClientRoute[requests.JobsQuery, None, answers.JobPage] = ClientRoute("GET", "/v1/jobs")
HISTORY: ClientRoute[requests.JobsQuery, None, answers.JobPage] = ClientRoute("GET", "/v1/history")
WAIT: ClientRoute[None, requests.WaitRequest, answers.Waited] = ClientRoute("POST", "/v1/jobs/wait", reads=True)
CONTROL: ClientRoute[None, requests.ControlRequest, answers.Controlled] = ClientRoute("POST", "/v1/jobs/{action}")
REQUEUE: ClientRoute[None, requests.RequeueRequest, answers.Requeued] = ClientRoute("POST", "/v1/jobs/requeue")
LINES: ClientRoute[None, requests.LinesRequest, answers.LinesPage] = ClientRoute("POST", "/v1/lines")
SUMMARY: ClientRoute[None, None, answers.SweepSummary] = ClientRoute("GET", "/v1/jobs/{id}/summary")
JOB: ClientRoute[None, None, answers.JobDetail] = ClientRoute("GET", "/v1/jobs/{id}")
UPDATE: ClientRoute[None, requests.UpdateRequest, answers.UpdatedJob] = ClientRoute("PATCH", "/v1/jobs/{id}")
WHY: ClientRoute[None, None, answers.WhyView] = ClientRoute("GET", "/v1/jobs/{id}/why")
SCRIPT: ClientRoute[None, None, answers.ScriptView] = ClientRoute("GET", "/v1/jobs/{id}/script")
HOSTS: ClientRoute[requests.HostsQuery, None, answers.Placement] = ClientRoute("GET", "/v1/jobs/{id}/hosts")
LOGS: ClientRoute[requests.LogsQuery, None, bytes] = ClientRoute("GET", "/v1/jobs/{id}/logs")
SAMPLES: ClientRoute[requests.SamplesQuery, None, answers.Samples] = ClientRoute("GET", "/v1/jobs/{id}/samples")

_STEP = "/v1/jobs/{id}/steps/{step}"
STEP: ClientRoute[requests.Where, requests.StepSpec, answers.StepView] = ClientRoute("PUT", _STEP, reads=True)
STEP_OUTPUT: ClientRoute[requests.OutputQuery, None, bytes] = ClientRoute("GET", f"{_STEP}/output")
STEP_INPUT: ClientRoute[requests.InputQuery, bytes, answers.StepView] = ClientRoute(
    "POST", f"{_STEP}/input", reads=True
)
STEP_CONTROL: ClientRoute[requests.Where, requests.StepControl, answers.StepView] = ClientRoute(
    "POST", f"{_STEP}/control", reads=True
)
STEPS: ClientRoute[requests.StepsQuery, None, answers.StepsOfJobs] = ClientRoute("GET", "/v1/steps")
OPEN_STEP: ClientRoute[requests.OpenQuery, requests.StepAsk, answers.Granted] = ClientRoute(
    "PUT", f"{_STEP}/allocation", reads=True
)
STEP_TASKS: ClientRoute[requests.Where, requests.PartSpec, answers.StepView] = ClientRoute(
    "PUT", f"{_STEP}/tasks", reads=True
)
END_STEP: ClientRoute[requests.Where, requests.StepEnd, answers.Acknowledged] = ClientRoute(
    "POST", f"{_STEP}/end", reads=True
)
SIGNAL_STEP: ClientRoute[None, requests.StepSignal, answers.Acknowledged] = ClientRoute(
    "POST", f"{_STEP}/signal", reads=True
)
ATTENDANCE: ClientRoute[None, requests.Presence, answers.Acknowledged] = ClientRoute("POST", "/v1/jobs/{id}/attendance")

SCHEDULES: ClientRoute[requests.SchedulesQuery, None, answers.SchedulePage] = ClientRoute("GET", "/v1/schedules")
CREATE_SCHEDULE: ClientRoute[requests.SubmitQuery, requests.ScheduleRequest, answers.CreatedSchedule] = ClientRoute(
    "POST", "/v1/schedules"
)
_SCHEDULE = "/v1/schedules/{name}"
PAUSE_SCHEDULE: ClientRoute[requests.OwnerQuery, None, answers.Acknowledged] = ClientRoute("POST", f"{_SCHEDULE}/pause")
RESUME_SCHEDULE: ClientRoute[requests.OwnerQuery, None, answers.Acknowledged] = ClientRoute(
    "POST", f"{_SCHEDULE}/resume"
)
DELETE_SCHEDULE: ClientRoute[requests.OwnerQuery, None, answers.Acknowledged] = ClientRoute("DELETE", _SCHEDULE)
CRONTAB: ClientRoute[requests.OwnerQuery, None, answers.Crontab] = ClientRoute("GET", "/v1/crontab")
SET_CRONTAB: ClientRoute[requests.OwnerQuery, requests.CrontabRequest, answers.Crontab] = ClientRoute(
    "PUT", "/v1/crontab"
)

HEALTH: ClientRoute[None, None, answers.Health] = ClientRoute("GET", HEALTH_PATH)
READY: ClientRoute[None, None, answers.Health] = ClientRoute("GET", "/readyz")
STATUS: ClientRoute[None, None, answers.Status] = ClientRoute("GET", "/v1/status")
TRANSFER: ClientRoute[None, requests.TransferRequest, answers.Transferred] = ClientRoute("POST", "/v1/leader/transfer")
CONTROLLERS: ClientRoute[None, None, answers.Controllers] = ClientRoute("GET", "/v1/controllers")
ADD_CONTROLLER: ClientRoute[None, requests.AddControllerRequest, answers.AddedController] = ClientRoute(
    "POST", "/v1/controllers"
)
REMOVE_CONTROLLER: ClientRoute[None, None, answers.Acknowledged] = ClientRoute("DELETE", "/v1/controllers/{name}")
EVENTS: ClientRoute[requests.EventsQuery, None, bytes] = ClientRoute("GET", "/v1/events")
USAGE: ClientRoute[requests.UsageQuery, None, answers.UsageReport] = ClientRoute("GET", "/v1/usage")
BACKUP: ClientRoute[None, None, bytes] = ClientRoute("GET", "/v1/backup")
ACCEPT_LOSS: ClientRoute[None, None, answers.Acknowledged] = ClientRoute("POST", "/v1/accept-loss")
RECORDING: ClientRoute[None, None, bytes] = ClientRoute("GET", "/v1/recording")

QUEUES: ClientRoute[None, None, answers.Queues] = ClientRoute("GET", "/v1/queues")
SHARES: ClientRoute[requests.SharesQuery, None, answers.Shares] = ClientRoute("GET", "/v1/shares")
LIMITS: ClientRoute[None, None, answers.Limits] = ClientRoute("GET", "/v1/limits")
RESOURCES: ClientRoute[None, None, answers.Resources] = ClientRoute("GET", "/v1/resources")
WORKERS: ClientRoute[None, None, answers.Workers] = ClientRoute("GET", "/v1/workers")
DRAIN: ClientRoute[None, requests.DrainRequest, answers.Acknowledged] = ClientRoute("POST", "/v1/workers/drain")
UNDRAIN: ClientRoute[None, requests.DrainRequest, answers.Acknowledged] = ClientRoute("POST", "/v1/workers/resume")
REMOVE_WORKER: ClientRoute[None, None, answers.Acknowledged] = ClientRoute("DELETE", "/v1/workers/{name}")
REVOKE_WORKER: ClientRoute[None, None, answers.Acknowledged] = ClientRoute("POST", "/v1/workers/{name}/revoke")
RESERVATIONS: ClientRoute[None, None, answers.Reservations] = ClientRoute("GET", "/v1/reservations")
RESERVE: ClientRoute[None, requests.ReservationRequest, answers.ReservationView] = ClientRoute(
    "POST", "/v1/reservations"
)
UNRESERVE: ClientRoute[None, None, answers.Acknowledged] = ClientRoute("DELETE", "/v1/reservations/{name}")

CONFIG: ClientRoute[requests.ConfigQuery, None, answers.ConfigView] = ClientRoute("GET", "/v1/config")
CONFIG_HISTORY: ClientRoute[None, None, answers.ConfigHistory] = ClientRoute("GET", "/v1/config/history")
CHECK_CONFIG: ClientRoute[None, requests.ConfigRequest, answers.ConfigResult] = ClientRoute(
    "POST", "/v1/config/check", reads=True
)
APPLY_CONFIG: ClientRoute[None, requests.ConfigRequest, answers.ConfigResult] = ClientRoute("PUT", "/v1/config")
ROLLBACK: ClientRoute[None, requests.RollbackRequest, answers.ConfigResult] = ClientRoute("POST", "/v1/config/rollback")

WHOAMI: ClientRoute[None, None, answers.WhoAmI] = ClientRoute("GET", "/v1/whoami")
TOKENS: ClientRoute[None, None, answers.Tokens] = ClientRoute("GET", "/v1/tokens")
CREATE_TOKEN: ClientRoute[None, requests.TokenRequest, answers.NewToken] = ClientRoute("POST", "/v1/tokens")
REVOKE_TOKEN: ClientRoute[requests.RevokeQuery, None, answers.Revoked] = ClientRoute("DELETE", "/v1/tokens/{token}")
LOCKS: ClientRoute[None, None, answers.Locks] = ClientRoute("GET", "/v1/locks")
LOCK: ClientRoute[None, None, answers.Locked] = ClientRoute("PUT", "/v1/locks/{name}")
UNLOCK: ClientRoute[None, None, answers.Locked] = ClientRoute("DELETE", "/v1/locks/{name}")
AUDIT: ClientRoute[requests.PageQuery, None, answers.AuditPage] = ClientRoute("GET", "/v1/audit")
TRUST: ClientRoute[requests.TrustQuery, None, answers.Trust] = ClientRoute("GET", "/v1/join")
JOIN: ClientRoute[None, requests.JoinRequest, answers.Certified] = ClientRoute("POST", "/v1/join")
JOIN_CONTROLLER: ClientRoute[None, requests.JoinControllerRequest, answers.JoinedController] = ClientRoute(
    "POST", "/v1/join/controller"
)
RENEW: ClientRoute[None, requests.RenewRequest, answers.Certified] = ClientRoute("POST", "/v1/renew")
