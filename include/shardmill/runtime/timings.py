"""Where the time of a run went."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import TypeVar

T = TypeVar("T")
_RUN = ""
acting_stage: ContextVar[str] = ContextVar("acting_stage", default=_RUN)  # whose steps this thread takes


class Timings:
    """Gives each moment to the one stage that holds the run up then.

    If the run waits for "encode", and that waits for "write", the time is that of "write".
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._waits: dict[str, str | None] = {}  # by stage, the one that it waits for
        self._since = monotonic()
        self._lock = threading.Lock()

    @contextmanager
    def waiting_for(self, stage: str) -> Iterator[None]:
        waiter = acting_stage.get()
        earlier = self._waits.get(waiter)
        self._change(waiter, stage)
        try:
            yield
        finally:
            self._change(waiter, earlier)

    def pulling(self, items: Iterable[T], stage: str) -> Iterator[T]:
        """Yield the items, and give this stage the time that they take to come."""
        items = iter(items)
        while True:
            with self.waiting_for(stage):
                try:
                    pulled = [next(items)]
                except StopIteration:
                    return
            yield pulled.pop()  # a name for it would keep its memory until the next has come

    def add(self, seconds: Mapping[str, float], weight: float) -> None:
        with self._lock:
            for stage, taken in seconds.items():
                self.seconds[stage] += weight * taken

    def _change(self, waiter: str, stage: str | None) -> None:
        with self._lock:
            now, slowest = monotonic(), _RUN
            for _ in self._waits:
                slowest = self._waits.get(slowest) or slowest
            if slowest:
                self.seconds[slowest] += now - self._since
            self._since, self._waits[waiter] = now, stage


def timings_text(seconds: Mapping[str, float]) -> str:
    """Return a line such as "Waited for: generator 91%, upload to hub 6%.", without the stages under 2%."""
    total = sum(seconds.values()) or 1
    shares = sorted(((taken / total, stage) for stage, taken in seconds.items()), reverse=True)
    return f"Waited for: {', '.join(f'{stage} {share:.0%}' for share, stage in shares if share >= 0.02) or 'nothing'}."
