"""One destination's copy of a dataset: the checks on its head, and what a back end must do to change it."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardmill.errors import NotFoundError, RepoMissingError, StoreError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.card import About, parse_card
from shardmill.metadata.ledger import LedgerPart
from shardmill.metadata.log_records import Commit
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import damaged_head
from shardmill.repo import head_file
from shardmill.repo.log import list_commits
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.staging import Staging
from shardmill.runtime.units import list_some
from shardmill.storage.interface import Entry, Storage

_NOT_DATA = re.compile(rf"{paths.META}/.*|(.*/)?\..*|README\.md|LICEN[CS]E(\.\w+)?|lost\+found/.*")
_LOOKS = 20  # at a head that is replaced each time that we look
_HeadCheck = Callable[[Snapshot], str | None]  # says what is wrong, if anything is


@dataclass(frozen=True)
class PreparedCommit:
    """All that one commit writes. Without a `commit` it only mends the files of `manifests`, and the card."""

    base: Snapshot
    commit: Commit | None
    sealed_head: bytes  # the head afterwards, as it is stored
    manifests: Sequence[Manifest]  # those of the partitions concerned
    tagged: Sequence[Manifest] = ()  # earlier ones, which a new tag needs
    about: About | None = None  # for the card
    ledger_parts: Mapping[str, LedgerPart] = field(default_factory=dict)  # by path, those that any of this names


class MissingShardsError(StoreError):
    """An update names shards that are missing or damaged. `faults` says what is wrong with each."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__(list_some(list(faults)))
        self.faults = faults


class Destination(ABC):
    """A place that holds a dataset, or is to. Only a `Transaction` calls the methods that change its head."""

    def __init__(self, storage: Storage, private: bool | None) -> None:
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
    def write(self, update: PreparedCommit, staging: Staging) -> None:
        """Check the shards and swap the head, or raise `ConflictError`. After a `TransientError` it may have landed."""

    @abstractmethod
    def write_stand_in(self, base: Snapshot, commit: Commit) -> None:
        """Add a record to the log in place of a damaged one."""

    def settle(  # noqa: B027
        self, partitions: Collection[str] | None, about: About | None = None, written: Sequence[Manifest] = ()
    ) -> None:
        """Finish what commits have left undone, and check the shards of these partitions; None stands for all."""

    def abandon_commits(self, cutoff: float) -> None:  # noqa: B027
        """Make sure that commits begun before `cutoff` that have not landed never will, and forget them."""

    def kept_files(self) -> list[Entry]:
        """List the files among which `gc` looks for garbage. A storage that keeps earlier revisions has none."""
        return []

    def sweep(self, garbage: Sequence[Entry], look_again: Callable[[], Collection[Entry]]) -> list[Entry]:
        """Delete those of `garbage` that `look_again` also returns and that no writer takes back. Return them."""
        return []

    def files_in_the_way(self, snapshot: Snapshot) -> list[str]:
        """List the files that a first publish would hide from readers."""
        return [entry.path for entry in snapshot.storage.entries()]

    def other_configs(self) -> dict[str, "Destination | None"]:
        """Return, by name, the datasets that share its history. None stands for one that shardmill did not write."""
        return {}

    def check_card(self, current: Snapshot, about: About | None, splits: Iterable[str]) -> None:  # noqa: B027
        """Fail now if the storage would refuse the card of a commit that has these splits."""

    def revision_name(self, tag: str) -> str:
        """Return the name under which `show_tag` shows a tag."""
        return tag

    def check_tag_is_free(self, current: Snapshot, name: str, snapshot: str) -> None:  # noqa: B027
        """Refuse a tag that `show_tag` could not show."""

    def show_tag(self, current: Snapshot, name: str) -> str | None:
        """Let other readers open a tagged snapshot, if the storage can name it. Return the revision's name."""
        return None

    def hide_tag(self, name: str, snapshot: str) -> None:  # noqa: B027
        """Undo `show_tag`."""

    def snapshot_for_reading(self) -> Snapshot:
        """Return the current snapshot after the checks that cost a reader little. It may not exist."""
        return self._read_checked(_mismatch_for_readers)

    def current_snapshot(self) -> Snapshot:
        """Return the current snapshot, whose head is sound. It does not exist where nothing was ever published."""
        return self._read_checked(_mismatch)

    def snapshot_for_writing(self) -> Snapshot:
        """Return the current snapshot as the base of a change. No earlier head may have been put back in its place."""
        snapshot = self._read_checked(_mismatch, _overtaken_by_log)
        head_file.check_understood(snapshot.head, self.location)
        return snapshot

    def audited_snapshot(self, must_exist: bool = True) -> Snapshot:
        """Return the current snapshot after every check that there is, however many files that reads."""
        snapshot = self._read_checked(_mismatch, _overtaken_by_log, _mismatch_with_manifests)
        if must_exist and not snapshot.exists:
            raise self.no_dataset()
        return snapshot

    def no_dataset(self) -> NotFoundError:
        return NotFoundError(f"{self.location} holds no shardmill dataset: {paths.HEAD} is not there.")

    def check_audience(self) -> None:
        """Refuse to put rows before the public unasked. A dataset that its owner has opened goes on as before."""
        if self._private is False or not self.storage.is_public():
            return
        if self._private:
            raise StoreError(
                f"{self.location} is public, but is said to be private. Nothing was sent.",
                "Make it private in its settings or, to publish to everyone, say --public or `private: false`.",
            )
        if self.is_unused():
            raise StoreError(
                f"{self.location} is public, so everyone could read these rows. Nothing was sent.",
                "If that is meant, pass --public, or set `private: false`. If not, make it private in its settings.",
            )

    def claim(self) -> Snapshot:
        """Make sure that we can publish here without harming what is there, and return the current snapshot."""
        self.storage.prepare(private=self._private is not False)
        self.check_audience()
        snapshot = self.snapshot_for_writing()
        parse_card(snapshot.storage.read_if_there(paths.CARD), self.location)
        if snapshot.exists:
            return snapshot
        foreign = [path for path in self.files_in_the_way(snapshot) if not _NOT_DATA.fullmatch(path)]
        if foreign:
            snapshot = self.snapshot_for_writing()  # a first publish may have just landed
        if foreign and not snapshot.exists:
            raise StoreError(
                f"{self.location} already holds files that shardmill did not write ({list_some(foreign, 3)}), and "
                "publishing there would hide them. To import them, run "
                f"`shardmill push {shlex.quote(str(self.location))} --to AN_EMPTY_PLACE`."
            )
        return snapshot

    def is_unused(self) -> bool:
        """Whether nothing was ever published here, as opposed to the head being lost."""
        try:
            storage = self.storage.latest()
            for _ in range(_LOOKS):
                if storage.read_if_there(paths.HEAD) is not None or _signs_of_publishing(storage):
                    return False
                judged, storage = storage, self.storage.latest()
                if storage.revision == judged.revision:  # or else a squash may have made the judged one look empty
                    break
        except RepoMissingError:
            pass
        return True

    def has_own_files(self) -> bool:
        """Whether anything was ever published or begun here."""
        try:
            return not self.is_unused() or bool(self.runs() or self.storage.entries(paths.META))
        except RepoMissingError:
            return False

    def _read_checked(self, *checks: _HeadCheck) -> Snapshot:
        """A check looks at other files after the head, so a fault counts only if the head has not moved meanwhile."""
        snapshot = read_snapshot(self.storage.latest())
        for _ in range(_LOOKS):
            fault = next(filter(None, (check(snapshot) for check in checks)), None)
            if fault is None:
                return snapshot
            judged, snapshot = snapshot, read_snapshot(self.storage.latest())
            if snapshot.version == judged.version:
                break
        if not snapshot.exists:
            raise damaged_head(self.location, f"{paths.HEAD} is not there, though {fault}")
        raise damaged_head(self.location, str(fault))


def _mismatch(snapshot: Snapshot) -> str | None:
    """Say how a head that parses is at odds with the files around it. A checksum makes that needless."""
    if not snapshot.exists:
        return _signs_of_publishing(snapshot.storage)
    if not snapshot.format1:
        return None
    if _has_log(snapshot.storage):
        return "it is in format 1, but the dataset has a log"
    return snapshot.format1.mismatch()


def _mismatch_with_manifests(snapshot: Snapshot) -> str | None:
    return snapshot.format1.mismatch_with_manifests() if snapshot.format1 else None


def _mismatch_for_readers(snapshot: Snapshot) -> str | None:
    if not snapshot.exists:  # shards that were copied without their metadata can be read as plain files
        return "the dataset has a log" if snapshot.storage.entries(paths.LOG) else None
    return None if snapshot.head.partitions else _mismatch(snapshot)


def _overtaken_by_log(snapshot: Snapshot) -> str | None:
    if snapshot.head.commit is None:
        return None
    following = snapshot.head.commit.number + 1
    if any(found.number >= following for found in list_commits(snapshot.storage, paths.log_folder(following))):
        return "the log has later commits than the one that it names"
    return None


def _signs_of_publishing(storage: Storage) -> str | None:
    """A first publish that crashed leaves none of these."""
    if any(paths.place_of(entry.path) for entry in storage.entries(paths.DATA)):
        return "there are shards"
    if _has_log(storage) or storage.entries(paths.HISTORY):
        return "the dataset has a log"
    return None


def _has_log(storage: Storage) -> bool:
    """Whether a commit has certainly landed: one that is settled, or the parent of one that is not."""
    has_parent = any(found.number > 1 for found in list_commits(storage, paths.PENDING))
    return has_parent or bool(list_commits(storage, paths.LOG))
