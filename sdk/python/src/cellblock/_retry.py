"""The retry policy: which failures are retried, and after what delay."""

from __future__ import annotations

import random
import ssl
import time
from email.utils import mktime_tz, parsedate_tz

import httpx

from ._errors import APIError, CellblockError

INITIAL_BACKOFF_S = 0.1
MAX_BACKOFF_S = 5
# An error with a longer Retry-After is raised to the caller.
MAX_RETRY_AFTER_S = 30
GATEWAY_STATUSES = (502, 503, 504)


def compute_retry_delay(
    error: CellblockError, failure_count: int, idempotent: bool
) -> float | None:
    """Returns the delay in seconds, or None if the request must not be retried.

    A request is retried only if it is `idempotent` or is known to have had no effect.
    """
    backoff = min(INITIAL_BACKOFF_S * 2.0 ** min(failure_count, 10), MAX_BACKOFF_S)
    backoff *= random.SystemRandom().uniform(0.75, 1.25)
    if not isinstance(error, APIError):
        is_unsent = isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout)
        return backoff if (is_unsent or idempotent) and not _is_certificate_error(error) else None
    is_rejected = error.status == 429 or (error.code == "unavailable" and not error.may_have_acted)
    if not (is_rejected or (idempotent and error.status in GATEWAY_STATUSES)):
        return None
    requested_delay = error.retry_after or 0
    return max(requested_delay, backoff) if requested_delay <= MAX_RETRY_AFTER_S else None


def parse_retry_after(response: httpx.Response) -> float | None:
    """Returns the Retry-After header, which holds seconds or an HTTP date, in seconds."""
    value = response.headers.get("retry-after", "")
    if value.isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return None if date is None else max(0, mktime_tz(date) - time.time())


def _is_certificate_error(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
