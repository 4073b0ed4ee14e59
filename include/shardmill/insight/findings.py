"""What an assessment finds, and what each of its parts looks at."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, Self

from shardmill.metadata.manifest import Manifest, profiles_of
from shardmill.metadata.profile import FieldProfile
from shardmill.metadata.records import Record
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log
from shardmill.repo.snapshot import read_manifest
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map
from shardmill.spec import Spec

FindingKind = Literal[
    "destination",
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
_COMMAND = re.compile(r"`(shardmill (?:'[^']*'|\"'\"|[^`'])*)`")


class Finding(Record):
    """One thing that is worth knowing about a dataset."""

    kind: FindingKind
    text: str  # whole sentences, with each advised command between backticks
    partitions: tuple[str, ...] = ()
    needs_attention: bool = True
    columns: tuple[str, ...] = ()  # those whose values are odd
    commands: tuple[str, ...] = ()  # those that it advises. A name in its text may only look like one

    @classmethod
    def of(cls, kind: FindingKind, fact: str, advice: str, partitions: Iterable[str] = ()) -> Self:
        return cls(
            kind=kind, text=f"{fact} {advice}".strip(), partitions=tuple(partitions), commands=commands_in(advice)
        )

    @classmethod
    def note(cls, kind: FindingKind, text: str, partitions: Iterable[str] = ()) -> Self:
        return cls(kind=kind, text=text, partitions=tuple(partitions), needs_attention=False)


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

    def rerun(self, partition: str, *options: str) -> str:
        """Return the command that makes a published partition's rows anew."""
        force = ["--force"] if self.spec and self.spec.incremental else []
        return self.command("run", "--partition", partition, *force, *options)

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
