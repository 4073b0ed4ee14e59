"""What the Hub allows: one commit at a time, for a limited time, and so many requests and commits in a period."""

import math
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.support.servers.base import Refusal

_OTHER_HOSTS = ("upload", "download", "size", "xet_lookup", "xet_block", "xet_files")


@dataclass
class Quota:
    """A fixed window, which starts with its first request. Refused requests count too."""

    most: float
    seconds: float
    used: int = 0
    end: float = 0

    def wait_after_one_more(self):
        now = time.monotonic()
        if now >= self.end:
            self.used, self.end = 0, now + self.seconds
        self.used += 1
        return math.ceil(self.end - now) if self.used > self.most else 0


@dataclass
class Limits:
    """By default commits take no time, and there is no quota."""

    commit_seconds: float = 0
    time_out: float = 0  # after which a commit of more than `most_files` is given up
    most_files: float = math.inf
    quotas: dict = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)  # by the kind of request, and by the kind of refusal
    _committing: dict = field(default_factory=lambda: defaultdict(threading.Lock))  # by repo
    _counting: object = field(default_factory=threading.Lock)

    @classmethod
    def documented(cls, scale=1):
        """Those of a free account, on a clock on which a second takes `scale`."""
        allowed = {"api": (1000, 300), "resolvers": (5000, 300), "commits": (128, 3600)}
        quotas = {kind: Quota(most, seconds * scale) for kind, (most, seconds) in allowed.items()}
        return cls(3 * scale, 60 * scale, 500, quotas)

    @contextmanager
    def applied(self, request):
        if request.route not in _OTHER_HOSTS:
            self._count("resolvers" if request.route == "resolve" else "api")
        if request.route != "commit":
            yield
            return
        self._count("commits")
        lock = self._committing[request.target.partition("/commit/")[0]]
        if not lock.acquire(blocking=False):
            self.counts["busy"] += 1
            raise Refusal(409, "Another commit operation is in progress for this repository. Please try again later.")
        try:
            is_too_large = len(request.body.splitlines()) - 1 > self.most_files
            time.sleep(self.time_out if is_too_large else self.commit_seconds)
            if is_too_large:
                self.counts["timed out"] += 1
                raise Refusal(504, "Gateway Time-out")
            yield
        finally:
            lock.release()

    def _count(self, kind):
        with self._counting:
            self.counts[kind] += 1
            wait = self.quotas[kind].wait_after_one_more() if kind in self.quotas else 0
            self.counts[f"too many {kind}"] += bool(wait)
        if wait and kind == "commits":
            said = "You have exceeded the rate limit for repository commits (128 per hour)."
            raise Refusal(429, f"{said} You can retry this action in {wait} seconds.")
        if wait:
            raise Refusal(429, "We had to rate limit you.", RateLimit=f'"{kind}";r=0;t={wait}')
