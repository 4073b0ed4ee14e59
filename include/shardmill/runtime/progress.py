"""How long work says where it has got to."""

import logging
from collections.abc import Callable
from dataclasses import dataclass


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
