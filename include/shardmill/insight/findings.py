"""What an assessment finds, and what each of its parts looks at."""

import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from shardmill.metadata.records import Record
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log
from shardmill.spec import Spec

FindingKind = Literal["destination", "missing", "unfinished", "unusual", "schema", "splits"]


class Finding(Record):
    """One thing that is worth knowing about a dataset."""

    kind: FindingKind
    text: str  # whole sentences, with each advised command between backticks
    partitions: tuple[str, ...] = ()
    needs_attention: bool = True


@dataclass(frozen=True)
class Subject:
    """A dataset, as the first of its destinations that can be read has it."""

    destination: Destination
    log: Log
    spec: Spec | None
    spec_file: str | None
    now: datetime

    def command(self, verb: str, *options: str) -> str:
        """Return a command on the dataset: on all its destinations, if its spec is known."""
        return command(verb, self.spec_file or str(self.destination.location), *options)


def command(*words: str) -> str:
    return f"`{shlex.join(['shardmill', *words])}`"


def moment_text(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
