"""Deleting by the clock, in a storage where no condition can stop a delete that comes late.

A process sends deletes only in the first minutes after its announcement. Whoever needs an announced file waits until
the announcement is withdrawn, or is so old that none of its requests can still be on the way.

A move is a copy and then such a delete. A shard's two places, in `data/` and in `held/`, are twins, and nobody deletes
a file while its twin is announced. So a move never deletes the only copy, and writers need not wait for one.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from shardmill.errors import ConflictError, NotFoundError, TransientError
from shardmill.metadata import paths
from shardmill.metadata.log_records import Commit
from shardmill.repo.backends.deleter import Announcement, Deleter, LookAgain, confirmed_in_order
from shardmill.runtime.stopping import sleep
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.storage.interface import CopyingStorage, Entry
from shardmill.storage.retries import retry

log = logging.getLogger(__name__)

SECONDS_TO_DELETE = 5 * 60
SECONDS_TO_LAPSE = SECONDS_TO_DELETE + 15 * 60  # a signed request is good for 15 minutes
_SECONDS_BETWEEN_LOOKS = 1

_Concerns = Callable[[Announcement], bool]


class TimedDeleter(Deleter):
    storage: CopyingStorage

    def sweep(self, garbage: Sequence[Entry], look_again: LookAgain) -> list[Entry]:
        deleted: dict[Entry, None] = {}

        def attempt() -> None:
            left = [entry for entry in garbage if entry not in deleted]
            for entry in self._delete(left, partial(confirmed_in_order, left, look_again)):
                deleted[entry] = None

        retry(attempt, conflicts=True)
        return list(deleted)

    def forget_spent_announcements(self) -> None:
        for entry in filter(_has_lapsed, self._announcements()):
            self.storage.delete(entry.path)

    def take_back(self, needed: Collection[str]) -> None:
        if needed:
            self._wait_for(lambda one: not one.is_move and not one.files.keys().isdisjoint(needed))

    def lasting_entries(self, folder: str) -> list[Entry]:
        self._wait_for(lambda one: not one.is_move and any(path.startswith(f"{folder}/") for path in one.files))
        return self.storage.entries(folder)

    def move_shards(self, targets: Mapping[str, str]) -> None:
        def attempt() -> None:
            sources = list(self._list(targets).values())
            copied = set(self._with_twins(sources))
            lacking = [entry.path for entry in sources if entry not in copied]
            parallel_map(lambda path: self._copy_if_there(path, targets[path]), lacking)
            deleted = set(self._delete(sources, lambda: [self._with_twins(sources)], is_move=True))
            if left := self._list([entry.path for entry in sources if entry not in deleted]):
                raise TransientError(f"{self.storage.location}: the copy of {list_some(list(left), 3)} is not whole.")

        retry(attempt, conflicts=True)

    def move_to_log(self, commit: Commit) -> None:
        self.storage.write(paths.commit(commit.id), commit.dump())
        self.storage.delete(paths.pending(commit.id))  # unannounced, since the name is never used again

    def half_moved(self, published: Mapping[str, Entry]) -> set[str]:
        return {entry.path for entry in self._with_twins(list(published.values()))}

    def _delete(
        self, files: Sequence[Entry], confirm: Callable[[], list[list[Entry]]], is_move: bool = False
    ) -> Iterator[Entry]:
        """Announce files, delete in turn the groups of them that `confirm` then returns, and yield each file."""
        if not files:
            return
        deadline = time.time() + SECONDS_TO_DELETE
        announcement = self._announce(files, is_move)
        twins = set(filter(None, (_twin_of(entry.path) for entry in files)))

        def has_a_twin(other: Announcement) -> bool:
            return not twins.isdisjoint(other.files)

        if self._standing(has_a_twin):
            self.storage.delete(announcement)  # first, since the other may be waiting for us
            self._wait_for(has_a_twin)
            raise ConflictError(f"{self.storage.location}: another process was moving the same shards.")

        unanswered, late = set(), set()

        def delete(entry: Entry) -> None:
            if time.time() > deadline:
                late.add(entry)
                return
            try:
                self.storage.delete_once(entry.path)
            except TransientError:
                unanswered.add(entry)
                raise

        for group in confirm():
            parallel_map(lambda entry: retry(partial(delete, entry)), group)
            yield from (entry for entry in group if entry not in late)
        if not unanswered:  # else a request may yet arrive, so the announcement must stand until it lapses
            self.storage.delete(announcement)
        if late:
            raise TransientError(f"{self.storage.location}: the time for deleting {len(late):,} more files ran out.")

    def _standing(self, concerns: _Concerns) -> list[Entry]:
        return [entry for entry, one in self._announcements().items() if concerns(one) and not _has_lapsed(entry)]

    def _wait_for(self, concerns: _Concerns) -> None:
        """Wait until those announcements that stand now have been withdrawn, or have lapsed."""
        for entry in self._standing(concerns):
            log.warning(
                "%s: waiting for a process that is deleting files which are needed here. If it has died, that takes "
                "until %s.",
                self.storage.location,
                time.strftime("%H:%M UTC", time.gmtime(entry.changed + SECONDS_TO_LAPSE)),
            )
            while not _has_lapsed(entry) and self.storage.stat(entry.path):
                sleep(_SECONDS_BETWEEN_LOOKS)

    def _with_twins(self, shards: Sequence[Entry]) -> list[Entry]:
        """Return those of these shards whose twins are there now, with the same content."""
        twins = self._list(filter(None, (_twin_of(entry.path) for entry in shards)))
        pairs = [(entry, twin) for entry in shards if (twin := twins.get(_twin_of(entry.path) or ""))]
        are_alike = parallel_map(lambda pair: self._are_alike(*pair), pairs)
        return [entry for (entry, _), is_alike in zip(pairs, are_alike, strict=True) if is_alike]

    def _are_alike(self, one: Entry, other: Entry) -> bool:
        if one.size != other.size:
            return False
        if one.version == other.version:
            return True
        first, second = map(self.storage.checksummed, (one, other))  # an encrypted copy has a version of its own
        return first is not None and second is not None and first.crc32c == second.crc32c

    def _list(self, shards: Iterable[str]) -> dict[str, Entry]:
        """Return the entries of those of these shards that exist. They are all in `data/`, or all in `held/`."""
        wanted = set(shards)
        folders = paths.covering(paths.folder_of(paths.unheld(path)) for path in wanted)
        are_held = any(path.startswith(paths.HELD) for path in wanted)
        listings = (self.storage.entries(paths.held(folder) if are_held else folder) for folder in folders)
        return {entry.path: entry for listing in listings for entry in listing if entry.path in wanted}

    def _copy_if_there(self, source: str, target: str) -> None:
        with suppress(NotFoundError):
            self.storage.copy(source, target)


def _twin_of(path: str) -> str | None:
    if path.startswith(f"{paths.HELD}/"):
        return paths.unheld(path)
    return paths.held(path) if path.startswith(f"{paths.DATA}/") else None


def _has_lapsed(announcement: Entry) -> bool:
    return time.time() > announcement.changed + SECONDS_TO_LAPSE
