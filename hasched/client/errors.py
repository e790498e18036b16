"""What a request to a cluster can raise."""


class ClientError(Exception):
    """The base of them all. The message names the cause and, where there is one, the fix."""

    submitted: tuple[int, ...] = ()
    """Where many jobs were submitted in batches: the ids of those that went before the failure."""


class ConfigError(ClientError):
    """There is no usable client config, or the controller's certificate does not match it."""


class NoCluster(ConfigError):
    """There is no client config at all."""


class Refused(ClientError):
    """The cluster answered no. Nothing changed, and asking again will not help."""

    def __init__(self, message: str, status: int = 400, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class NotFound(Refused):
    """There is no such job, worker, token or reservation."""


class Unavailable(ClientError):
    """No leader answered in time. With `maybe_applied`, a write may have taken effect all the same."""

    def __init__(self, message: str, maybe_applied: bool = False) -> None:
        super().__init__(message)
        self.maybe_applied = maybe_applied


class JobFailed(ClientError):
    """A call of a `JobExecutor` or a `Pool` lost its job or its process, and gave no result."""
