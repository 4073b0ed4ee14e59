"""One destination's copy of a dataset, and what each back end must do to change it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from shardmill.errors import NotFoundError, StoreError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.card import parse_card
from shardmill.metadata.head import Head, Replaced
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import damaged
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.staging import Staging
from shardmill.storage.base import Storage
from shardmill.units import listed

Wanted = Mapping[str, Manifest | None]  # what some partitions are to hold; None drops one

_NOT_DATA = re.compile(rf"{paths.META}/.*|(.*/)?\..*|README\.md|LICEN[CS]E(\.\w+)?|lost\+found/.*")


@dataclass(frozen=True)
class Update:
    """All that one commit writes."""

    base: Snapshot
    head: Head
    wanted: Wanted


class Destination(ABC):
    def __init__(self, storage: Storage, private: bool) -> None:
        self.storage = storage
        self._private = private

    @property
    def location(self) -> Location:
        return self.storage.location

    @abstractmethod
    def staging(self, run: str, checkpoint_seconds: float = 0) -> Staging: ...

    @abstractmethod
    def runs(self) -> list[str]:
        """List the runs that have left something here."""

    @abstractmethod
    def write(self, update: Update, staging: Staging) -> None:
        """Swap the head in one step, or raise `ConflictError`. After a `TransientError` it may have been swapped."""

    def settle(self) -> None:  # noqa: B027
        """Bring `data/` and the card level with the head, where a commit does not do that by itself."""

    def current(self) -> Snapshot:
        """Return the current snapshot; an empty one where nothing was ever published."""
        return read_snapshot(self.storage.latest())

    def published(self) -> Snapshot:
        """Return the current snapshot of a dataset that must exist."""
        snapshot = self.current()
        if not snapshot.exists:
            raise NotFoundError(f"{self.location} holds no shardmill dataset: {paths.HEAD} is not there.")
        return snapshot

    def earlier(self, name: str, revision: str | None) -> Snapshot:
        snapshot = read_snapshot(self.storage.at(revision))
        if snapshot.head.snapshot == name:
            return snapshot
        try:
            kept = Replaced.parse(self.storage.read(paths.history(name)), f"{self.location}/{paths.history(name)}")
        except NotFoundError:
            raise StoreError(f"{self.location} does not hold snapshot {name}; `gc` may have removed it.") from None
        return Snapshot(self.storage, kept.head, None, exists=True)

    def is_unused(self) -> bool:
        """Whether nothing was ever published here, as opposed to the head being lost."""
        try:
            return not self.current().exists and not self.storage.entries(paths.DATA)
        except NotFoundError:
            return True

    def claim(self) -> Snapshot:
        """Make sure that we can publish here without harming what is there, and return the current snapshot."""
        self.storage.prepare(self._private)
        snapshot = self.current()
        parse_card(snapshot.storage.read_if_there(paths.CARD), self.location)
        if snapshot.exists:
            return snapshot
        foreign = [entry.path for entry in snapshot.storage.entries() if not _NOT_DATA.fullmatch(entry.path)]
        if not foreign:
            return snapshot
        snapshot = self.current()
        if snapshot.exists:  # a first publish has just landed
            return snapshot
        if any(map(paths.place_of, foreign)):
            raise damaged(f"{self.location}/{paths.HEAD}", "it is missing, though there are shards")
        raise StoreError(
            f"{self.location} already holds files that shardmill did not write ({listed(foreign, 3)}), and publishing "
            f"there would hide them. To import them, run `shardmill push {self.location} --to AN_EMPTY_PLACE`."
        )
