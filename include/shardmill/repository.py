"""`shardmill.Repository`: a dataset at its destinations, as something to read and change."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from shardmill.errors import SpecError
from shardmill.insight.accepting import Accepted, accept
from shardmill.insight.findings import Outside
from shardmill.insight.inspection import Inspection, inspect
from shardmill.insight.pages.rendering import failure_as_page, render, write_page
from shardmill.insight.pages.report import render_report
from shardmill.insight.preview import Preview, preview
from shardmill.insight.status import Assessment, Status, assess
from shardmill.insight.tokens import Limits, TokenEstimate, count_tokens
from shardmill.locations import Connect, Location, PathOrUrl, dataset_locations
from shardmill.names import check_partition
from shardmill.pipeline.local import check_processes
from shardmill.reader.index import View
from shardmill.reader.opening import locate
from shardmill.repo import destination_at, open_destination
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log, Reference, open_snapshot, resolve
from shardmill.repo.transaction import Transaction
from shardmill.runtime.progress import Listener, log_progress
from shardmill.runtime.units import parse_duration, parse_size
from shardmill.spec import DestinationSettings, load_spec, spec_file_of, validate
from shardmill.storage.connections import credentials_for_writing, default_credentials
from shardmill.upkeep.altering.alter import Altering, AlterRequest
from shardmill.upkeep.altering.alteration import Alteration
from shardmill.upkeep.altering.outcome import Altered
from shardmill.upkeep.altering.workers import check_function
from shardmill.upkeep.audit import audit_earlier
from shardmill.upkeep.delete import Deleted, DeleteRequest, DeletionRule, delete, lift
from shardmill.upkeep.drop import Dropped, drop
from shardmill.upkeep.gc import Collected, collect
from shardmill.upkeep.pull import Pulled, Subset, pull
from shardmill.upkeep.rules import DeletedValue
from shardmill.upkeep.sync import Synced, sync
from shardmill.upkeep.verify import Verification, audit_all
from shardmill.upkeep.versions import Diff, LogEntry, Restored, Tagged, delete_tag, diff, log_entries, restore, set_tag

Names = str | Iterable[str]


class Repository:
    """A dataset at one destination or several. The first is the primary, and the others are its replicas.

    A snapshot is named by its id, by a tag, or by a time (a `datetime` or ISO 8601 text, in UTC unless it has a zone),
    and is looked up at the primary. Each result has the fields that the command of the same name gives with `--json`.

    Args:
        location: A folder, or the URL of a bucket's prefix or of a Hub repo; a list of those; or the path of a
            spec, which stands for all its destinations. Those that only read rows take plain Parquet too.
        progress: Called with each step of a long operation, from any thread. By default the steps are logged.
        own_credentials: Write with the environment's credentials, although a destination names a `connection`.
        connect: Gives the credentials of a spec's `connection`, by its id, for reading and for writing.
    """

    def __init__(
        self,
        location: PathOrUrl | Sequence[PathOrUrl],
        *,
        progress: Listener = log_progress,
        own_credentials: bool = False,
        connect: Connect | None = None,
    ) -> None:
        self._progress = progress
        self._connect = connect or default_credentials
        self._connect_to_write = connect or (default_credentials if own_credentials else credentials_for_writing)
        self._spec_file = spec_file_of(location)
        self._spec = load_spec(Path(self._spec_file)) if self._spec_file else None
        if self._spec:
            self._locations = [settings.url for settings in self._spec.destinations.values()]
        elif isinstance(location, str | os.PathLike):
            self._locations = [os.fspath(location)]
        else:
            self._locations = list(map(str, dataset_locations(location)))
        self._read_from = self._spec_file or self._locations[0]  # a spec also says who pays for reading its primary

    def __repr__(self) -> str:
        return f"<shardmill repository {', '.join(self._locations)}>"

    def is_unused(self) -> bool:
        """Whether nothing was ever published at any of the destinations."""
        return all(destination.is_unused() for destination in self._destinations().values())

    def log(self, limit: int | None = None) -> list[LogEntry]:
        """Return the primary's commits, newest first: all of them, or the last `limit`."""
        _check_count("limit", limit)
        return list(islice(log_entries(self._log()), limit))

    def diff(self, a: Reference, b: Reference | None = None) -> Diff:
        """Return the partitions and columns that changed from snapshot `a` to `b`, by default the current one."""
        return diff(self._log(), a, b)

    def tag(self, name: str, snapshot: Reference | None = None) -> Tagged:
        """Name a snapshot, by default the current one, at each destination that has it. `gc` then keeps it."""
        return set_tag(self._transaction(), name, snapshot)

    def tags(self) -> dict[str, str]:
        """Return the primary's tags, each with the id of its snapshot."""
        return dict(self._primary().audited_snapshot().head.tags)

    def delete_tag(self, name: str) -> Tagged:
        """Remove a tag from every destination."""
        return delete_tag(self._transaction(), name)

    def restore(self, snapshot: Reference, partitions: Names | None = None) -> Restored:
        """Make the dataset what it was, by a new commit at every destination. That can itself be undone.

        Args:
            snapshot: The snapshot to go back to.
            partitions: Only these; by default all. One that the snapshot did not have is dropped.
        """
        return restore(self._transaction(), snapshot, _names(partitions), self._spec_file)

    def drop(self, partition: Names) -> Dropped:
        """Remove a partition, or several, from every destination. Until `gc` removes the files, `restore` undoes it."""
        spec = self._spec.name if self._spec else None
        return drop(self._transaction(), _names(partition) or [], spec, self._spec_file)

    def alter(
        self,
        add: str | Callable[..., Any] | None = None,
        using: Names | None = None,
        rename: Mapping[str, str] | None = None,
        drop: Names | None = None,
        columns: Mapping[str, str | Mapping[str, Any]] | None = None,
        processes: int = 1,
        *,
        keep_finished: bool = False,
        dry_run: bool = False,
    ) -> Altered:
        """Change the columns of every partition, in one commit at each destination. `restore` undoes it.

        Args:
            add: A function that takes an Arrow batch and returns new columns for its rows, or "file.py:function".
            using: The columns that it gets; by default all.
            rename: The new name of any columns.
            drop: The columns to remove. The function still gets them, and may return one anew.
            columns: The dtype, shape and rounding of any columns, by their new names, as in a spec.
            processes: Rewrite the shards in so many new processes; 1 uses this one.
            keep_finished: Reuse an earlier attempt's shards although the function may have changed.
            dry_run: Only say what would be done. The function is called once, with a few rows.
        """
        check_processes(processes)
        check_function(add, using, processes)
        asked = {"using": _names(using), "rename": rename, "drop": _names(drop), "columns": columns}
        if not (add or rename or drop or columns):
            raise SpecError("name a change: --add, --rename, --drop, --column, --keep-bits or --max-error.")
        alteration = validate(Alteration, asked, "alter")
        request = AlterRequest(alteration, add, processes, keep_finished, dry_run, self._spec, self._read_from)
        open_primary = next(iter(self._openers(to_write=False).values()))
        return Altering(self._transaction(to_write=not dry_run), open_primary, request).run()

    def delete(
        self,
        column: str,
        values: DeletedValue | Iterable[DeletedValue],
        purge: bool = False,
        reason: str | None = None,
        *,
        expire: Names = (),
        dry_run: bool = False,
    ) -> Deleted:
        """Remove the rows that have any of these values from every destination, and keep such rows out from now on.

        Args:
            column: One of text, bytes, integers, dates, UUIDs or labels. With dots, a field of a struct.
            values: One value, or several. The dataset keeps only salted digests of them.
            purge: Also destroy every stored copy of the rows. That cannot be undone.
            reason: Kept with the rule, for anyone who can read the dataset. It should not name the values.
            expire: The other configs of a Hub repo whose history a purge may squash.
            dry_run: Only say what would go.
        """
        listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
        request = DeleteRequest(column, listed, reason, purge, _names(expire) or (), dry_run)
        return delete(self._transaction(to_write=not dry_run), request, self._read_from)

    def deletions(self) -> list[DeletionRule]:
        """Return the primary's rules that keep deleted rows out, oldest first."""
        rules = self._primary().audited_snapshot().head.deletions.values()
        return sorted(map(DeletionRule.of, rules), key=lambda rule: rule.time)

    def lift(self, rule: str) -> DeletionRule:
        """Remove a rule, by its id, from every destination. A restore, a run or a push can then bring its rows back."""
        return lift(self._transaction(), rule)

    def accept(self, partition: str | None = None, *, first: str | None = None, last: str | None = None) -> Accepted:
        """Say that what `status` finds in a partition, or from `first` to `last`, is as it should be.

        That covers only what is found now, and holds until the partition is next replaced or, if it is outdated or
        stale, until the next such change. A partition that is absent is accepted as one that will never come.
        """
        if bool(partition) == bool(first or last):
            raise SpecError("give either --partition, or a range with --first and --last.")
        first, last = (name and check_partition(name) for name in (partition or first, partition or last))
        transaction = self._transaction()
        head = transaction.primary.audited_snapshot().head
        return accept(transaction, self._assess(is_patient=False).status, head, first, last)

    def verify(self, deep: bool = False, *, repair: bool = False, snapshot: Reference | None = None) -> Verification:
        """Check each destination, and that they agree. The result has `ok`, and `problems` with advice.

        Args:
            deep: Also download and decode every shard.
            repair: First rebuild any head or log that is damaged. This deletes nothing.
            snapshot: Check only this snapshot, at the primary. With `repair`, it is instead the snapshot to go on
                from, where a message has asked which.
        """
        if snapshot is not None and not repair:
            log = self._log()
            return Verification.of([audit_earlier(open_snapshot(log, resolve(log, snapshot)), deep, self._progress)])
        mended = self._transaction().repair(None if snapshot is None else str(snapshot)) if repair else {}
        destinations = self._destinations(to_write=repair)
        audits = audit_all(list(destinations.values()), deep, self._progress)
        found = Verification.of(
            [audit.with_more(notes=mended.get(key, ())) for key, audit in zip(destinations, audits, strict=True)]
        )
        self._check_found(found)
        return found

    def status(self, *, patient: bool = True) -> Status:
        """Say whether the dataset needs attention. The result has `ok`, and `attention` with commands that help.

        Besides all that `verify` checks, this looks for partitions that are missing or unfinished, or unlike the nights
        before in size, values, columns or splits. Only a repository that was opened from a spec knows its schedule.

        Args:
            patient: Give a spec with `after` an hour to follow its upstream, before a partition counts as missing.
        """
        return self._assess(patient).status

    def gc(self, grace: str | int = "7d", *, dry_run: bool = False) -> dict[str, Collected]:
        """Remove replaced shards and the work of abandoned runs, and return what went from each location.

        Args:
            grace: Keep what was replaced, or last worked on, within this time: seconds, or such as "6h" or "7d".
            dry_run: Only say what would go.
        """
        seconds = parse_duration(grace)
        destinations = list(self._destinations(to_write=not dry_run).values())
        used = [destination for destination in destinations if destination.has_own_files()]
        return {str(one.location): collect(one, seconds, dry_run) for one in used or destinations[:1]}

    def sync(
        self, to: PathOrUrl, partitions: Names | None = None, *, transfers: int = 8, private: bool | None = None
    ) -> Synced:
        """Give another location what it lacks of the primary. This removes no partition.

        A partition that is known to be newer there stays. One that was dropped there, or has other rows of unknown
        age, is refused. Naming a partition overwrites it in each of these cases.

        Args:
            to: The location to fill or mend.
            partitions: Only these; by default all.
            transfers: How many shards are copied at once.
            private: False lets a public Hub repo get its first rows, or creates one. True refuses any public repo.
        """
        _check_count("transfers", transfers)
        location = Location.of_dataset(to)
        own = [one for one in self._spec.destinations.values() if one.location == location] if self._spec else []
        settings = own[0] if own else DestinationSettings(url=str(location))
        if private is not None:
            settings = settings.model_copy(update={"private": private})
        target = open_destination(settings, self._connect_to_write)
        transaction = Transaction({str(location): target}, transfers=transfers, progress=self._progress)
        return sync(self._primary(), transaction, _names(partitions))

    def pull(
        self,
        folder: PathOrUrl,
        *,
        splits: Names = (),
        first: str | None = None,
        last: str | None = None,
        config: str | None = None,
        snapshot: Reference | None = None,
        transfers: int = 8,
    ) -> Pulled:
        """Download the dataset, or bring an earlier download up to date.

        Args:
            folder: An empty folder, or the result of an earlier pull.
            splits: Only these; by default all.
            first: The first partition wanted.
            last: The last partition wanted.
            config: The config, of a dataset that has several.
            snapshot: An earlier snapshot, in place of the current one.
            transfers: How many files are fetched at once.
        """
        _check_count("transfers", transfers)
        subset = Subset(_names(splits) or (), first, last, config, snapshot)
        return pull(self._read_from, folder, subset, transfers, self._progress)

    def show(
        self,
        rows: int = 5,
        *,
        split: str = "train",
        partition: str | None = None,
        config: str | None = None,
        snapshot: Reference | None = None,
    ) -> list[dict[str, Any]]:
        """Return the first rows as JSON values, with tensors, media and long texts summarised."""
        return self._preview(rows, split, partition, config, snapshot).rows

    def show_html(
        self,
        output: PathOrUrl,
        rows: int = 5,
        *,
        split: str = "train",
        partition: str | None = None,
        config: str | None = None,
        snapshot: Reference | None = None,
    ) -> None:
        """Write one page with a sample of a partition, by default the latest, beside one of the partition before."""
        from shardmill.insight.pages.rows import rows_page  # it brings Pillow along, which no other command needs

        _check_count("rows", rows)
        name = self._spec.name if self._spec else self._locations[0]
        with failure_as_page(output, name):
            page = rows_page(locate(self._read_from, snapshot, config), View(split, config), partition, rows)
        write_page(output, render("rows.html", name=name, rows=page))

    def inspect(
        self,
        *,
        split: str | None = None,
        config: str | None = None,
        snapshot: Reference | None = None,
        exact: bool = False,
        sample: bool | None = None,
        server: str | None = None,
    ) -> Inspection:
        """Return the dataset's rows, schema and sizes.

        Args:
            split: Only this split.
            config: Only this config, of a dataset that has several.
            snapshot: An earlier snapshot, in place of the current one.
            exact: Do not trust the card or the Hub's dataset server for row counts.
            sample: Decode a few row groups. By default that is done only for plain Parquet.
            server: The address of the Hub's dataset server.
        """
        found = inspect(self._read_from, config, split, exact, sample, server, snapshot)
        return found if found.snapshot else found.model_copy(update={"location": self._locations[0]})

    def tokens(
        self,
        tokenizer: str,
        *,
        column: str = "text",
        split: str = "train",
        config: str | None = None,
        snapshot: Reference | None = None,
        exact: bool = False,
        precision: float = 0.01,
        max_rows: int = 100_000,
        max_bytes: int | str = "2GB",
        seed: int = 0,
    ) -> TokenEstimate:
        """Estimate the tokens in a text column, with a 95% range.

        Args:
            tokenizer: A model on the Hub, or the path of a tokenizer.json.
            column: The text column.
            split: The split to count.
            config: The config, of a dataset that has several.
            snapshot: An earlier snapshot, in place of the current one.
            exact: Count every row, which makes the next four needless.
            precision: Stop when the range is within this fraction of the estimate.
            max_rows: Or when this many rows have been tokenized.
            max_bytes: Or before reading more Parquet than this.
            seed: Decides which rows are drawn.
        """
        if not 0 < precision <= 0.5 or max_rows < 10:
            raise SpecError("`precision` is a fraction above 0 and up to 0.5, and `max_rows` is at least 10.")
        limits = None if exact else Limits(precision, max_rows, parse_size(max_bytes))
        found = count_tokens(self._read_from, tokenizer, column, split, config, limits, seed, self._progress, snapshot)
        return found.model_copy(update={"location": self._locations[0]})

    def report(self, output: PathOrUrl) -> Status:
        """Write the status, with charts, the log and the columns, as one HTML page to the file `output`."""
        with failure_as_page(output, self._read_from):
            assessment = self._assess()
        write_page(output, render_report(assessment))
        self._check_found(assessment.status.verification)  # only now, so that no earlier page stays in its place
        return assessment.status

    def _preview(
        self, rows: int, split: str, partition: str | None, config: str | None, snapshot: Reference | None
    ) -> Preview:
        _check_count("rows", rows)
        partition = partition and check_partition(partition)
        return preview(self._read_from, rows, View(split, config, first=partition, last=partition), snapshot)

    def _assess(self, is_patient: bool = True, outside: Outside | None = None) -> Assessment:
        destinations = list(self._destinations().values())
        return assess(destinations, self._spec, self._spec_file, self._connect, self._progress, is_patient, outside)

    def _check_found(self, verification: Verification) -> None:
        if verification.found_no_dataset:
            self._primary().audited_snapshot()  # raises, and says why

    def _destinations(self, to_write: bool = False) -> dict[str, Destination]:
        """Each operation opens them anew, so that it trusts nothing that an earlier one has read."""
        return {key: open_one() for key, open_one in self._openers(to_write).items()}

    def _openers(self, to_write: bool) -> dict[str, Callable[[], Destination]]:
        if self._spec:
            connect = self._connect_to_write if to_write else self._connect
            return {key: partial(open_destination, entry, connect) for key, entry in self._spec.destinations.items()}
        return {str(location): partial(destination_at, location) for location in dataset_locations(self._locations)}

    def _primary(self) -> Destination:
        return next(iter(self._destinations().values()))

    def _log(self) -> Log:
        return Log(self._primary().audited_snapshot())

    def _transaction(self, to_write: bool = True) -> Transaction:
        return Transaction(self._destinations(to_write), progress=self._progress, settings=self._spec)


def _check_count(name: str, count: int | None) -> None:
    if count is not None and not (isinstance(count, int) and count >= 1):
        raise SpecError(f"`{name}` must be an integer of at least 1, found {count!r}.")


def _names(given: Names | None) -> list[str] | None:
    if given is None:
        return None
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))
