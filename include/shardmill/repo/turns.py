"""Turns at a destination that takes one commit at a time, and may count those that it refuses against a quota."""

import time
from dataclasses import dataclass

from shardmill.runtime.stopping import sleep
from shardmill.storage.retries import commit_seconds

_MOST_TURNS = 32  # more tasks than this share turns, so that no wait is longer than a few minutes


@dataclass(frozen=True)
class Turn:
    """One task's place among those of a run. They cannot talk to each other, so the clock says whose turn it is."""

    task: int = 0
    tasks: int = 1

    def wait(self) -> None:
        """A clock that is wrong costs a refused commit, and nothing else."""
        one_round = min(self.tasks, _MOST_TURNS) * commit_seconds()
        if self.tasks > 1 and one_round:
            sleep((self.task * commit_seconds() - time.time()) % one_round)
