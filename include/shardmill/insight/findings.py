"""What an assessment finds, and what each of its parts looks at."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

from pydantic import Field

from shardmill.metadata.manifest import Manifest, profiles_of
from shardmill.metadata.profile import FieldProfile
from shardmill.metadata.records import Record
from shardmill.names import printable
from shardmill.pipeline.last_publish import LastPublish
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log
from shardmill.repo.snapshot import read_manifest
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map
from shardmill.spec import Spec

FindingKind = Literal[
    "destination",
    "vanished",
    "missing",
    "outdated",
    "waiting",
    "stale",
    "skipped",
    "orphaned",
    "unfinished",
    "unusual",
    "schema",
    "splits",
    "dropped",
    "unknown",
]
_LONGEST_NAME = 80
_COMMAND = re.compile(r"`(shardmill (?:'[^']*'|\"'\"|[^`'])*)`")


class Finding(Record):
    """One thing that is worth knowing about a dataset: one cause, with its partitions and the command that ends it."""

    kind: FindingKind
    text: str  # whole sentences, with the advised command between backticks
    partitions: tuple[str, ...] = ()
    needs_attention: bool = True
    columns: tuple[str, ...] = ()  # those whose values are odd
    commands: tuple[str, ...] = ()  # those that it advises. A name in its text may only look like one
    fact: str = Field("", exclude=True)  # its text without the advice
    # If `accept` can end it: by partition, the names that its lineage then gets. One that is absent needs none.
    covers: dict[str, Sequence[str]] = Field({}, exclude=True)

    @classmethod
    def of(cls, kind: FindingKind, fact: str, advice: str, partitions: Iterable[str] = ()) -> Self:
        text = f"{fact} {advice}".strip()
        return cls(kind=kind, text=text, partitions=tuple(partitions), commands=commands_in(advice), fact=fact)

    @classmethod
    def note(cls, kind: FindingKind, text: str, partitions: Iterable[str] = ()) -> Self:
        return cls(kind=kind, text=text, partitions=tuple(partitions), needs_attention=False, fact=text)

    @property
    def is_of_oddities(self) -> bool:
        return self.kind in ("unusual", "schema", "splits")

    def covering(self, names: Mapping[str, Sequence[str]] | None = None) -> Self:
        """Return it as one that `accept` can end. `names` has, by partition, those of what it has found."""
        return self.model_copy(update={"covers": {one: (names or {}).get(one, ()) for one in self.partitions}})


class Oddity(NamedTuple):
    """One way in which one partition is unlike the others."""

    partition: str
    measure: str
    column: str | None
    text: str  # a clause about the partition
    kind: FindingKind = "unusual"
    stands_out: bool = False  # from the odd nights before it, so that a finding must tell of it too


@dataclass(frozen=True)
class OtherSchedule:
    """That of a user's own DAG, which runs a spec in place of the spec's schedule."""

    dag: str
    # Returns the partitions that were due before a moment, from a first one on, or else only the last.
    due: Callable[[str | None, datetime], list[str]] | None  # None if its partitions cannot be foreseen
    last_due: Callable[[datetime], datetime | None]  # returns the time of its last run that was due before a moment


@dataclass(frozen=True)
class Outside:
    """What Airflow knows of a dataset, and its destinations do not."""

    last_publish: LastPublish | None = None
    schedule: OtherSchedule | None = None
    faults: Sequence[str] = ()  # in how it is set up there


@dataclass(frozen=True)
class Subject:
    """A dataset, as the first of its destinations that can be read has it."""

    destination: Destination
    log: Log
    spec: Spec | None
    spec_file: str | None
    now: datetime
    outside: Outside

    def command(self, verb: str, *options: str) -> str:
        """Return a command on the dataset: on all its destinations, if its spec is known."""
        return command(verb, self.spec_file or str(self.destination.location), *options)

    @staticmethod
    def naming_each(partitions: Iterable[str]) -> list[str]:
        return [word for name in partitions for word in ("--partition", name)]

    @staticmethod
    def naming_range(partitions: Sequence[str]) -> list[str]:
        return ["--first", partitions[0], "--last", partitions[-1]] if partitions[1:] else ["--partition", *partitions]

    @cached_property
    def manifests(self) -> dict[str, Manifest]:
        """Those that can be read. The others are among the destination's findings."""
        snapshot = self.log.snapshot
        names = list(snapshot.head.partitions)
        found = parallel_map(lambda name: read_manifest(snapshot.storage, name, snapshot.head.manifest_of(name)), names)
        return {manifest.partition: manifest for manifest in found if manifest}

    @cached_property
    def profiles(self) -> dict[str, dict[str, FieldProfile]]:
        """By partition and column."""
        return {name: profiles_of(manifest.splits.values()) for name, manifest in self.manifests.items()}


def commands_in(advice: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_COMMAND.findall(advice)))


def command(*words: str) -> str:
    return f"`{shlex.join(['shardmill', *words])}`"


def moment_text(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def shortened(name: str) -> str:
    """Return a user's name as one line of a page or a finding. Of a long one, both ends are kept."""
    name, half = printable(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def shown(column: str) -> str:
    return f'"{shortened(column)}"'
