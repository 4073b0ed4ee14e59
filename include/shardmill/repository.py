"""`shardmill.Repository`: a dataset at its destinations, as something to read and change."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from shardmill.errors import RepoMissingError, disk_errors
from shardmill.locations import Connect, Location, PathOrUrl, dataset_locations, is_url
from shardmill.progress import Listener, log_progress
from shardmill.repo import destination_at, open_destination
from shardmill.repo.destination import Destination
from shardmill.repo.transaction import Transaction
from shardmill.spec import DestinationSettings, load_spec
from shardmill.storage import default_credentials
from shardmill.units import parse_duration
from shardmill.upkeep.drop import Dropped, drop
from shardmill.upkeep.gc import Collected, collect
from shardmill.upkeep.sync import Synced, sync
from shardmill.upkeep.verify import Verification, audit_all


class Repository:
    """A dataset at one destination or several. The first is the primary, and the others are its replicas.

    Args:
        location: A folder, `gs://bucket/prefix` or `hf://datasets/owner/name`; a list of those; or the path of a
            spec, which stands for all its destinations.
        progress: Called with each step of a long operation, from any thread. By default the steps are logged.
    """

    def __init__(
        self,
        location: PathOrUrl | Sequence[PathOrUrl],
        *,
        progress: Listener = log_progress,
        _connect: Connect = default_credentials,
    ) -> None:
        self._progress = progress
        self._connect = _connect
        self._spec_file = _spec_file(location)
        self._spec = load_spec(Path(self._spec_file)) if self._spec_file else None
        if self._spec:
            self._settings = self._spec.destinations
        else:
            self._settings = {str(one): DestinationSettings(url=str(one)) for one in dataset_locations(location)}

    def __repr__(self) -> str:
        return f"<shardmill repository {', '.join(settings.url for settings in self._settings.values())}>"

    def drop(self, partition: str) -> Dropped:
        """Remove a partition from every destination. Until `gc` removes its files, `restore` brings it back."""
        return drop(self._transaction(), partition, self._spec.name if self._spec else None, self._spec_file)

    def verify(self, deep: bool = False, *, repair: bool = False, snapshot: str | None = None) -> Verification:
        """Check each destination, and that they agree. The result has `ok`, and `problems` with advice.

        Args:
            deep: Also download and decode every shard.
            repair: First rebuild any head or log that is damaged. This deletes nothing.
            snapshot: With `repair`, the snapshot to go on from, where a message has asked which.
        """
        mended = self._transaction().repair(snapshot) if repair else {}
        destinations = self._destinations()
        audits = audit_all(list(destinations.values()), deep, self._progress)
        return Verification.of(
            [one.with_more(notes=mended.get(key, ())) for key, one in zip(destinations, audits, strict=True)]
        )

    def gc(self, grace: str | int = "7d", *, dry_run: bool = False) -> dict[str, Collected]:
        """Remove replaced shards and the work of abandoned runs, and return what went from each location.

        Args:
            grace: Keep what was replaced, or last worked on, within this time: seconds, or such as "6h" or "7d".
            dry_run: Only say what would go.
        """
        seconds = parse_duration(grace)
        destinations = list(self._destinations().values())
        used = [one for one in destinations if one is destinations[0] or not one.is_unused() or _has_runs(one)]
        return {str(one.location): collect(one, seconds, dry_run) for one in used}

    def sync(self, to: PathOrUrl, partitions: Iterable[str] | str | None = None, *, transfers: int = 8) -> Synced:
        """Give another location what it lacks of the primary. This removes no partition, and rolls none back.

        Args:
            to: The location to fill or mend.
            partitions: Only these; by default all.
            transfers: How many shards are copied at once.
        """
        target = Location.of_dataset(to)
        own = [one for one in self._destinations().values() if one.location == target]  # with the spec's credentials
        destination = own[0] if own else destination_at(target)
        transaction = Transaction({str(target): destination}, transfers=transfers, progress=self._progress)
        return sync(self._primary(), transaction, _names(partitions))

    def report(self, output: PathOrUrl) -> None:
        """Write a one-page HTML report on the dataset and its destinations to the file `output`."""
        from shardmill.stats.report import render_report

        destinations = list(self._destinations().values())
        page = render_report(self._spec.name if self._spec else str(destinations[0].location), destinations)
        with disk_errors(output):
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            Path(output).write_text(page, encoding="utf-8")

    def _destinations(self) -> dict[str, Destination]:
        """Each operation opens them anew, so that it trusts nothing that an earlier one has read."""
        return {key: open_destination(settings, self._connect) for key, settings in self._settings.items()}

    def _primary(self) -> Destination:
        return open_destination(next(iter(self._settings.values())), self._connect)

    def _transaction(self) -> Transaction:
        return Transaction(self._destinations(), progress=self._progress)

    def _is_unused(self) -> bool:
        return all(destination.is_unused() for destination in self._destinations().values())


def _has_runs(destination: Destination) -> bool:
    try:
        return bool(destination.runs())
    except RepoMissingError:
        return False


def _spec_file(given: PathOrUrl | Sequence[PathOrUrl]) -> str | None:
    """Return the absolute path of the spec that was given, if that is what it is."""
    if not isinstance(given, str | os.PathLike) or is_url(os.fspath(given)):
        return None
    path = Path(given)
    return str(path.absolute()) if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir() else None


def _names(given: Iterable[str] | str | None) -> list[str] | None:
    if given is None:
        return None
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))
