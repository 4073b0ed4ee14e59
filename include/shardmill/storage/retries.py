"""Time-outs, and bounded retries of transient errors."""

import logging
import os
import random
import re
from collections import Counter
from collections.abc import Callable, Mapping
from http.client import responses
from textwrap import shorten
from typing import TypeVar

from shardmill.errors import BusyError, ConflictError, SpecError, TransientError
from shardmill.runtime.stopping import sleep

T = TypeVar("T")
log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 60
_LONGEST_SERVER_WAIT = 3700  # the Hub's commit limit resets within the hour
_LOST_RACES = 200  # each means that another writer got through, so many can be afforded
_REFUSALS_OF_ONE_VERSION = 7  # they take some 15 s; a server may show a new version a little late
_LONGEST_REASON = 200  # characters, in the line of a retry
_JSON_OR_MARKUP = re.compile(r"""\[?\s*\{\s*["'}]|<[!?A-Za-z]""")


class PreconditionError(ConflictError):
    """A 412. That is a lost race only if what was to be written over has then moved on from `version`."""

    def __init__(self, refusal: str) -> None:
        super().__init__(refusal)
        self.version: str | None = None  # set by a write that was made on one


def _setting(name: str, default: float) -> float:
    try:
        return float(os.environ.get(name) or default)
    except ValueError:
        raise SpecError(f"{name} must be a number, found {os.environ[name]!r}.") from None


def timeout() -> float:
    """Seconds that a request may go without progress. The Hub itself gives a commit 60."""
    return _setting("SHARDMILL_TIMEOUT", 120)


def commit_seconds() -> float:
    """The time to allow for another writer's commit on the Hub."""
    return 10 * _first_wait()


def _first_wait() -> float:
    return _setting("SHARDMILL_RETRY_WAIT", 0.5)


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def refusal_text(where: str, status: int, reason: str) -> str:
    """Say on one line what a server has answered. Of an answer that may be retried, only a few plain words are kept."""
    if is_transient(status) or status in (409, 412):
        words = _JSON_OR_MARKUP.split(reason)[0].strip().partition("\n")[0]
        reason = shorten(words, _LONGEST_REASON, placeholder="").rstrip(":,")
    return f"{where}: {status} {' '.join(reason.split()).rstrip('.') or responses.get(status, 'error')}."


def server_wait(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a `Retry-After` or `RateLimit` header asks for."""
    retry_after = re.fullmatch(r"([\d.]+)", headers.get("Retry-After", ""))
    quota_resets = re.search(r"r=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    match = retry_after or quota_resets
    return float(match[1]) if match else None


def retry(action: Callable[[], T], conflicts: bool = False) -> T:
    """Call `action` until it stops raising `TransientError`, within bounds.

    A lost race is tried again only with `conflicts`, which says that `action` reads anew what it depends on.
    """
    policy = _Policy(conflicts)
    while True:
        try:
            return action()
        except TransientError as error:
            if not policy.allows_retry(error):
                raise
            seconds = policy.wait(error)
        sleep(seconds)


class _Policy:
    """Counts one action's lost races and its other failures, each against a limit of its own."""

    def __init__(self, conflicts: bool) -> None:
        self._retries_conflicts = conflicts
        self._retries = _setting("SHARDMILL_RETRIES", 8)
        self._lost_races = 0
        self._failures = 0
        self._refusals: Counter[str | None] = Counter()  # by the version that a write was made on

    def allows_retry(self, error: TransientError) -> bool:
        if error.retries_exhausted:
            return False
        if isinstance(error, ConflictError):
            if not self._retries_conflicts:
                return False
            if isinstance(error, PreconditionError) and self._is_no_race(error):
                return False
            self._lost_races += 1
            attempts, limit = self._lost_races, float(_LOST_RACES)
        else:
            self._failures += 1
            attempts, limit = self._failures, self._retries
        if attempts > limit or (error.wait or 0) > _LONGEST_SERVER_WAIT:
            error.give_up(attempts)
            return False
        return True

    def _is_no_race(self, error: PreconditionError) -> bool:
        """Count a refusal. If that makes too many of one version, say so in the error."""
        self._refusals[error.version] += 1
        if self._refusals[error.version] < _REFUSALS_OF_ONE_VERSION:
            return False
        error.args = (
            f"{error} No other writer has changed it meanwhile, so this is no lost race: the server, or a proxy on the "
            "way, refuses the write itself or serves old reads. Check the service's status and any proxy or policy, "
            "and run again; finished chunks are kept.",
        )
        error.give_up(_REFUSALS_OF_ONE_VERSION)
        return True

    def wait(self, error: TransientError) -> float:
        asked = error.wait or 0
        seconds = asked + self._backoff(error)
        log.warning("%s Trying again in %.1f s%s.", error, seconds, ", as the server asked" if asked else "")
        return seconds

    def _backoff(self, error: TransientError) -> float:
        if isinstance(error, BusyError):
            # Each refusal suggests more writers, and may cost quota. So they spread out over 8 to 64 commits' time.
            return random.uniform(1, 4 * 2 ** min(self._lost_races, 4)) * commit_seconds()
        doublings = min(self._lost_races, 4) if isinstance(error, ConflictError) else self._failures
        return random.uniform(0.25, 0.5) * min(_first_wait() * 2.0**doublings, _LONGEST_BACKOFF)
