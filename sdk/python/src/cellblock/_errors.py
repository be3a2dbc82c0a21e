"""The exceptions that this package raises, apart from `ValueError`, `TypeError` and `OSError`.

CellblockError
├── LocalServerError
├── TransportError
├── ExecutionError
└── APIError
    ├── InvalidRequestError, TooLargeError
    ├── UnauthorizedError, ForbiddenError
    ├── NotFoundError
    │   └── ExpiredError
    ├── ConflictError
    └── AtCapacityError, QuotaExceededError, UnavailableError
"""

from __future__ import annotations

from typing import Any


class CellblockError(Exception):
    """The base class of this package's exceptions."""


class LocalServerError(CellblockError):
    """The private server could not be found or started."""


class TransportError(CellblockError):
    """The connection failed or the response was truncated, and the retries are exhausted."""

    id: str | None = None
    """The ID of the execution or command in progress, if any. It keeps running on the server."""


class ExecutionError(CellblockError):
    """A cell, command or installation failed. `result` holds the full result."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class APIError(CellblockError):
    """The server returned an error response."""

    def __init__(
        self,
        message: str,
        status: int = 500,
        code: str | None = None,
        hint: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        """None if the response did not come from Cellblock, for example from a proxy."""
        self.hint = hint
        self.retry_after = retry_after
        self.may_have_acted = code is None
        """True if a proxy or cluster node lost the response, so the request may have run."""

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class InvalidRequestError(APIError):
    """400: the message names the invalid field."""


class UnauthorizedError(APIError):
    """401: the token is invalid or has expired."""


class ForbiddenError(APIError):
    """403: the token, the workspace boundary or a policy forbids the request."""


class NotFoundError(APIError):
    """404: there is no such session, file, variable, execution or snapshot."""


class ExpiredError(NotFoundError):
    """410: the session was deleted when its retention period or deadline passed."""


class ConflictError(APIError):
    """409: the session's state does not allow the request, such as an undo with no checkpoint."""


class TooLargeError(APIError):
    """413: the message names the limit."""


class AtCapacityError(APIError):
    """429: the server or the session's queue stayed full through every retry."""


class UnavailableError(APIError):
    """503: the server is shutting down, or a proxy or its cluster cannot reach it."""


class QuotaExceededError(APIError):
    """507: the session's disk quota is exhausted."""


_ERROR_CLASSES: list[tuple[int, str, type[APIError]]] = [
    (400, "invalid_request", InvalidRequestError),
    (401, "unauthorized", UnauthorizedError),
    (403, "forbidden", ForbiddenError),
    (404, "not_found", NotFoundError),
    (409, "conflict", ConflictError),
    (410, "expired", ExpiredError),
    (413, "too_large", TooLargeError),
    (429, "at_capacity", AtCapacityError),
    (503, "unavailable", UnavailableError),
    (507, "disk_quota", QuotaExceededError),
]


def build_api_error(
    details: dict[str, Any], status: int | None = None, retry_after: float | None = None
) -> APIError:
    """Builds the exception for a response's `error` object. In a stream, `status` is None."""
    code, error_class = details.get("code"), APIError
    for known_status, known_code, known_class in _ERROR_CLASSES:
        if code == known_code or (code is None and status == known_status):
            status, error_class = status or known_status, known_class
    return error_class(details["message"], status or 500, code, details.get("hint"), retry_after)
