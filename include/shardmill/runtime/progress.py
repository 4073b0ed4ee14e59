"""How long work says where it has got to."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from shardmill.runtime.units import counted, human_count, human_duration


@dataclass(frozen=True)
class Progress:
    """One step of an operation. It may be reported from any thread."""

    message: str
    done: int | None = None  # of `total` chunks, files or bytes, where the step is one of a known number
    total: int | None = None


Listener = Callable[[Progress], None]


def log_progress(event: Progress) -> None:
    """The default listener, which writes to the `shardmill` logger."""
    logging.getLogger("shardmill").info("%s", event.message)


class Pace:
    """Judges the time left by the chunks made since it was created. Those of earlier attempts took no time."""

    def __init__(
        self,
        weights: dict[int, int],
        reused: Collection[int],
        clock: Callable[[], float] = time.monotonic,
        unit: str = "chunk",
    ) -> None:
        """`weights` has, for each chunk of this process, a number in proportion to its expected size."""
        self._unit = unit
        self._total = len(weights)
        self._weights_left = {chunk: max(1, weight) for chunk, weight in weights.items() if chunk not in reused}
        self._weight_done = 0
        self._rows = 0
        self._clock = clock
        self._start = clock()

    def finished(self, chunk: int, rows: int) -> Progress:
        """Count one more chunk, and return the event that says so."""
        self._weight_done += self._weights_left.pop(chunk)
        self._rows += rows
        seconds = max(self._clock() - self._start, 1e-3)
        done = self._total - len(self._weights_left)
        message = (
            f"{done:,} of {counted(self._total, self._unit)} done. Made {counted(self._rows, 'row')} "
            f"in {human_duration(seconds)}, {human_count(self._rows / seconds)} a second"
        )
        if self._weights_left:
            seconds_left = seconds * sum(self._weights_left.values()) / self._weight_done
            message += f"; about {human_duration(seconds_left)} left"
        return Progress(f"{message}.", done, self._total)
