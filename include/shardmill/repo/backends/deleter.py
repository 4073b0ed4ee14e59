"""Deleting and moving files while writers are at work.

Whoever deletes first announces the files in `condemned/`, and then looks again for anything that needs them. A writer
first stores its commit record, and then looks for announcements. Each writes before it reads, so at least one of them
sees the other. What a writer does about an announced file depends on the storage: see the two subclasses of `Deleter`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from shardmill.errors import DamagedError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.log_records import Commit
from shardmill.metadata.records import Record
from shardmill.names import unique_id
from shardmill.storage.interface import Entry, ObjectStorage

LookAgain = Callable[[], Collection[Entry]]  # returns the files that are garbage now


class Announcement(Record):
    files: dict[str, str]  # by path, its generation
    is_move: bool = False  # each file goes only because it has been copied


class Deleter(ABC):
    def __init__(self, storage: ObjectStorage) -> None:
        self.storage = storage

    @abstractmethod
    def sweep(self, garbage: Sequence[Entry], look_again: LookAgain) -> list[Entry]:
        """Delete those of `garbage` that `look_again` also returns and that nobody takes back. Return them."""

    @abstractmethod
    def forget_spent_announcements(self) -> None:
        """Remove those of a process that was killed, once it could delete nothing more if it were only paused."""

    @abstractmethod
    def take_back(self, needed: Collection[str]) -> None:
        """Make sure that no sweep which is under way deletes these files. One that is already gone stays gone."""

    @abstractmethod
    def lasting_entries(self, folder: str) -> list[Entry]:
        """List the files of a folder that no sweep under way will delete, nor any that is written there from now on."""

    @abstractmethod
    def move_shards(self, targets: Mapping[str, str]) -> None:
        """Move shards between `data/` and `held/`. One that is not there has been moved by another writer."""

    @abstractmethod
    def move_to_log(self, commit: Commit) -> None:
        """Move the record of a commit that has landed out of `pending/`, unless another writer has."""

    def half_moved(self, published: Mapping[str, Entry]) -> set[str]:
        """Return those of these shards of `data/` that a move which was cut short has left in `held/` too."""
        return set()

    def _announce(self, files: Iterable[Entry], is_move: bool = False) -> str:
        path = f"{paths.CONDEMNED}/{unique_id()}.json"
        announcement = Announcement(files={entry.path: entry.generation for entry in files}, is_move=is_move)
        self.storage.write(path, announcement.dump())
        return path

    def _announcements(self) -> dict[Entry, Announcement]:
        found = {}
        for entry in self.storage.entries(paths.CONDEMNED):
            try:
                found[entry] = Announcement.parse(self.storage.read(entry.path), entry.path)
            except (NotFoundError, DamagedError):  # it has been withdrawn, or it is none of ours
                continue
        return found


def confirmed_in_order(garbage: Sequence[Entry], look_again: LookAgain) -> list[list[Entry]]:
    """Return what is still garbage, in groups to delete in turn.

    What names a file goes before the file, so that a sweep that is cut short leaves no snapshot with holes in it.
    """
    confirmed = set(look_again())
    return [
        [entry for entry in garbage if entry in confirmed and entry.path.startswith(f"{folder}/")]
        for folder in (paths.HISTORY, paths.MANIFESTS, paths.HELD, paths.INPUTS, paths.PARTIAL)
    ]
