"""What the client raises."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from ._model import Event


class FenceError(Exception):
    """The daemon refused. `status` is that of its HTTP answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(FenceError):
    """No daemon answered, or it went away before it had finished."""


class PolicyViolation(PermissionError):
    """The policy forbids a file. The attempt counts against the session."""

    violations: list[Event]


def error_of(answer: httpx.Response) -> Exception:
    """A file's trouble becomes the `OSError` that `open` would raise."""
    if answer.headers.get("content-type") != "application/problem+json":
        return FenceError(f"the daemon answered {answer.status_code}", answer.status_code)
    problem = answer.json()
    if "violations" in problem:
        violation = PolicyViolation(errno.EACCES, problem["detail"])
        violation.violations = [Event.parse(event) for event in problem["violations"]]
        return violation
    if problem.get("errno") == "EROFS":
        return PermissionError(errno.EROFS, problem["detail"])
    if "errno" in problem:
        return OSError(getattr(errno, problem["errno"], errno.EIO), problem["detail"])
    return FenceError(problem["detail"], answer.status_code)


@contextmanager
def reaching(place: str) -> Iterator[None]:
    try:
        yield
    except httpx.ConnectError as error:
        raise Unreachable(f"cannot reach fence's daemon at {place}: {error}") from error
    except httpx.TransportError as error:
        raise Unreachable(f"the answer from {place} broke off: {error!r}") from error
