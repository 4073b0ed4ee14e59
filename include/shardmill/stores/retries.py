"""Time-outs, and bounded retries of transient errors."""

import logging
import os
import random
from collections.abc import Callable, Mapping
from re import search
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception

from shardmill.errors import ConflictError, SpecError, TransientError

T = TypeVar("T")
log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 60
_LONGEST_SERVER_WAIT = 3700  # the Hub's commit limit resets within the hour
_LOST_RACES = 200  # each means that another writer got through, so many can be afforded


def _setting(name: str, default: float) -> float:
    try:
        return float(os.environ.get(name) or default)
    except ValueError:
        raise SpecError(f"{name} must be a number, found {os.environ[name]!r}.") from None


def timeout() -> float:
    """Seconds that a request may go without progress. The Hub itself gives a commit 60."""
    return _setting("SHARDMILL_TIMEOUT", 120)


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def server_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that a `Retry-After` or `RateLimit` header asks for."""
    match = search(r"^([\d.]+)$", headers.get("Retry-After", "")) or search(
        r"r=0;\s*t=(\d+)", headers.get("RateLimit", "")
    )
    return float(match[1]) if match else None


def retried(action: Callable[[], T], conflicts: bool = False) -> T:
    """Call `action` until it stops raising `TransientError`, within bounds.

    A lost race is tried again only with `conflicts`, which says that `action` reads anew what it depends on.
    """
    retries, first_wait = _setting("SHARDMILL_RETRIES", 8), _setting("SHARDMILL_RETRY_WAIT", 0.5)
    failures = {True: 0, False: 0}  # by whether they were lost races

    def wanted(error: BaseException) -> bool:
        lost = isinstance(error, ConflictError)
        if not isinstance(error, TransientError) or (lost and not conflicts) or hasattr(error, "__notes__"):
            return False
        failures[lost] += 1
        if failures[lost] <= (_LOST_RACES if lost else retries) and (error.wait or 0) <= _LONGEST_SERVER_WAIT:
            return True
        error.add_note(f"Gave up after {failures[lost]} attempts.")  # also keeps an outer loop from starting over
        return False

    def wait(state: RetryCallState) -> float:
        assert state.outcome
        error = state.outcome.exception()
        assert isinstance(error, TransientError)
        doublings = min(failures[True], 4) if isinstance(error, ConflictError) else failures[False]
        seconds = (error.wait or 0) + random.uniform(0.25, 0.5) * min(first_wait * 2**doublings, _LONGEST_BACKOFF)
        asked = ", as the server asked" if error.wait else ""
        log.warning("%s Trying again in %.1f s%s.", error, seconds, asked)
        return float(seconds)

    return Retrying(retry=retry_if_exception(wanted), wait=wait, reraise=True)(action)
