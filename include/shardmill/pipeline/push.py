"""Pushing rows from memory or from files, without a spec."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardmill.errors import DataError, SpecError
from shardmill.metadata.head import Totals
from shardmill.names import check_partition, check_split, short_hash
from shardmill.pipeline.generate import file_reader, file_tables
from shardmill.pipeline.plan import Plan, Pushed, Run, begin, claim_all
from shardmill.pipeline.publish import Outcome, check_may_publish, follow, outcome_of, published_files
from shardmill.pipeline.receipts import retire
from shardmill.pipeline.run import complete
from shardmill.sources.batches import is_batch
from shardmill.sources.inputs import chunked, input_file, list_inputs, with_splits
from shardmill.sources.shaper import Shaper
from shardmill.spec import Column, ReadOptions, Settings, SourceSettings, validated
from shardmill.spec.keys import Checks, Effort
from shardmill.stores import open_store
from shardmill.stores.commits import commit
from shardmill.stores.snapshots import Snapshot
from shardmill.tables import schemas
from shardmill.tables.values import Digest

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


def push(
    data: Any,
    to: Location | Sequence[Location],
    partition: str | None = None,
    replace: bool = False,
    split: str = "train",
    *,
    columns: Mapping[str, str | Mapping[str, Any]] | None = None,
    shard_size: int | str = "500MB",
    effort: Effort = "balanced",
    allow_new_columns: bool = False,
    transfers: int = 4,
    private: bool = True,
) -> Outcome:
    """Encode, verify and publish rows as one partition at each of the locations in `to`.

    `data` is one batch (a dict of arrays or lists, a DataFrame, an Arrow table or batch) or an iterable of batches.
    Without `partition`, the partition is named after the values, so pushing the same rows again adds nothing.
    """
    given = {"columns": columns or {}, "shard_size": shard_size, "effort": effort, "transfers": transfers}
    settings = push_settings(to, split, private, {**given, "allow_new_columns": allow_new_columns})
    if not is_batch(data) and (isinstance(data, str | bytes) or not isinstance(data, Iterable)):
        raise DataError(
            f"push takes a batch or an iterable of batches, found {type(data).__name__}. For files, use the CLI."
        )
    rows = [data] if is_batch(data) else data
    once = isinstance(rows, Iterator) or hasattr(rows, "read_next_batch")
    if once and partition is None:
        raise SpecError(
            "these rows can be read only once, so the partition cannot be named after them. Pass `partition`."
        )
    run = Run(Plan(partition=_checked(partition), settings=settings, pushed=Pushed(replace=replace)), rows=rows)
    claimed = claim_all(run)
    if once:
        begin(run, claimed)
        return complete(run)
    digest = Digest()
    deque(_digested(rows, settings, digest), maxlen=0)
    if not isinstance(rows, Sequence):
        run.rows = _same_again(rows, settings, digest)
    return _push_known(run, claimed, {split: [digest.name()]}, {})


def push_files(
    patterns: Sequence[str],
    settings: Settings,
    options: ReadOptions,
    partition: str | None,
    *,
    replace: bool,
    split_given: bool,
    force: bool,
) -> Outcome:
    kind, files = list_inputs(patterns, options.format, {})
    files = with_splits(files, list(settings.splits) if split_given else None)
    inputs = chunked(files, settings.shard_size)
    if partition is None and kind in ("parquet", "arrow"):  # well formed even when empty; appending nothing is harmless
        settings = settings.model_copy(update={"checks": Checks(min_rows=0)})
    source = SourceSettings(**{**options.model_dump(), "format": kind}, files=tuple(patterns))
    work: dict[str, Any] = {"source": source, "inputs": inputs, "chunks": len(inputs), "force": force}
    run = Run(Plan(partition=_checked(partition), settings=settings, pushed=Pushed(replace=replace), **work))
    claimed = claim_all(run)

    # Everything is read before anything is sent: that finds a bad row early, and gives all shards one schema.
    reader, shaper = file_reader(run, settings.columns), Shaper(_unrounded(settings), grow=True)
    inferred = reader.infer(input_file(file, run.credentials) for file in files)
    digests: dict[str, dict[str, str]] = {}
    for number, file in enumerate(files, 1):
        log.info("Reading file %d of %d: %s", number, len(files), file.name)
        digest = Digest()
        for table in file_tables(run, reader, file, inferred, shaper):
            digest.update(table)
        if digest.rows:
            digests.setdefault(file.split or next(iter(settings.splits)), {})[file.name] = digest.name()
    shaper.finish("the input")
    schema = shaper.schema if inferred is None else inferred
    run.plan = run.plan.model_copy(update={"input_schema": None if schema is None else schemas.dump(schema)})
    return _push_known(run, claimed, {split: list(named.values()) for split, named in digests.items()}, digests)


def push_settings(to: Location | Sequence[Location], split: str, private: bool, given: Mapping[str, Any]) -> Settings:
    locations = dict.fromkeys(
        open_store(os.fspath(one)).location for one in ([to] if isinstance(to, str | os.PathLike) else to)
    )
    if not locations:
        raise SpecError("push needs at least one destination.")
    destinations = {f"to{number}": {"url": url, "private": private} for number, url in enumerate(locations, 1)}
    return validated(Settings, {**given, "destinations": destinations, "splits": {check_split(split): 1.0}}, "push")


def _checked(partition: str | None) -> str:
    return "" if partition is None else check_partition(partition)


def _unrounded(settings: Settings) -> dict[str, Column]:
    """An input keeps its name however it is rounded, or pushing it again with other settings would double it."""
    return {name: column.model_copy(update={"keep_bits": None}) for name, column in settings.columns.items()}


def _digested(batches: Iterable[Any], settings: Settings, digest: Digest) -> Iterator[Any]:
    shaper = Shaper(_unrounded(settings), settings.allow_new_columns)
    for batch in batches:
        for table in shaper.shape([batch], "the data", Path(), copy=False, first_row=digest.rows):
            digest.update(table)
        yield batch


def _same_again(batches: Iterable[Any], settings: Settings, first: Digest) -> Iterator[Any]:
    """The first reading names the rows and the second is stored; a loader that shuffles would make the name a lie."""
    yield from _digested(batches, settings, second := Digest())
    if second.name() != first.name():
        raise DataError(
            f"the data gave other rows when it was read again ({first.rows:,}, then {second.rows:,}). Nothing was "
            "published. To have it read once, push `iter(data)` with a `partition`."
        )


def _push_known(
    run: Run, claimed: list[Snapshot], values: dict[str, list[str]], files: dict[str, dict[str, str]]
) -> Outcome:
    """Push rows whose digests are known, which saves encoding and sending those that are there already."""
    plan, head = run.plan, claimed[0].head
    assert plan.pushed
    rounding = {name: column.keep_bits for name, column in plan.settings.columns.items() if column.keep_bits}
    contents = {split: short_hash(digests, rounding) for split, digests in values.items()}
    pushed = plan.pushed.model_copy(update={"contents": contents, "files": files})
    run.plan = plan.model_copy(update={"partition": plan.partition or f"push-{short_hash(values)}", "pushed": pushed})
    summary = head.partitions.get(run.plan.partition)
    check_may_publish(run.plan.model_copy(update={"base": summary.contents if summary else {}}), contents, head)

    homes: list[str] = []
    if summary and contents and contents.items() <= summary.contents.items():
        homes = [run.plan.partition]
    elif not plan.partition:
        homes = sorted(set(published_files(run.plan, head).values()))  # by now, either all of the files or none
    begin(run, claimed)
    shards = [shard for manifest in claimed[0].manifests(homes) for shard in manifest.shards]
    if plan.force or not homes or (run.first.faults(shards) and homes == [run.plan.partition]):
        return complete(run)

    first = commit(run.first.store, None, lambda _: {})  # finishes a publish that was cut short
    snapshots = [follow(run, first, partition) for partition in homes][-1]
    retire(run)
    outcome = outcome_of(run, Totals.of(head.partitions[partition].totals for partition in homes), False, snapshots)
    return outcome.model_copy(update={"partition": ", ".join(homes)})
