"""Pushing rows from memory or from files, without a spec."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.locations import PathOrUrl, dataset_locations
from shardmill.metadata.manifest import Manifest
from shardmill.names import check_partition, check_split
from shardmill.pipeline.fingerprints import given_rows
from shardmill.pipeline.local import complete
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.planning import begin, claim
from shardmill.pipeline.publication import stored_already
from shardmill.pipeline.publish import Outcome, publish
from shardmill.pipeline.run import Run, open_destinations
from shardmill.pipeline.verify_run import Verified
from shardmill.provenance.intake import Intake
from shardmill.provenance.pushed_inputs import PushedInputs
from shardmill.repo.ledgers import Ledgers
from shardmill.runtime.progress import Listener, log_progress
from shardmill.runtime.timings import Timings
from shardmill.sources.source import Worker
from shardmill.spec import Settings, validate
from shardmill.spec.keys import Compatibility, Effort


def push(
    data: Any,
    to: PathOrUrl | Sequence[PathOrUrl],
    partition: str | None = None,
    replace: bool = False,
    split: str | None = None,
    *,
    columns: Mapping[str, str | Mapping[str, Any]] | None = None,
    shard_size: int | str = "500MB",
    effort: Effort = "balanced",
    compatibility: Compatibility = "standard",
    allow_new_columns: bool = False,
    transfers: int | None = None,
    private: bool | None = None,
    force: bool = False,
    config: str | None = None,
    media_root: PathOrUrl | None = None,
    read_options: Mapping[str, Any] | None = None,
    progress: Listener = log_progress,
) -> Outcome:
    """Encode, verify and publish rows as one partition at each of the locations in `to`.

    Args:
        data: One batch (a dict of arrays or lists, a DataFrame, an Arrow table or batch) or an iterable of batches.
            Or a file, folder or glob, local or remote, or a list of those.
        to: A location, or several. The first is the primary.
        partition: By default it is named after the values, so that pushing the same rows again adds nothing.
        replace: Allow other rows in the partition's given splits to be replaced.
        split: By default the splits that a folder of files names, or else "train".
        columns: The dtype, shape, and `keep_bits` or `max_error` of any columns, as in a spec.
        shard_size: The size of file to aim for.
        effort: "fast", "balanced" or "max": the highest zstd level tried is 1, 9 or 19.
        compatibility: "standard", or "portable" for larger files that fastparquet and older Spark read too.
        allow_new_columns: Let the columns differ from those of the dataset's other partitions.
        transfers: How many shards are sent at once. By default 4, or up to 8 small ones.
        private: False lets a public Hub repo get its first rows, or creates one. True refuses any public repo.
        force: Discard receipts, and publish rows even though another partition holds them.
        config: The config to take, of a folder whose card names several.
        media_root: A folder, besides the input's own, whose files the input's cells may name.
        read_options: How files are read, with the keys of a spec's `source`, such as `format` or `delimiter`.
        progress: Called with each step, from any thread. By default the steps are logged.
    """
    storing = {
        "columns": columns or {},
        "shard_size": shard_size,
        "effort": effort,
        "compatibility": compatibility,
        "allow_new_columns": allow_new_columns,
        "transfers": transfers,
    }
    settings = push_settings(to, "train" if split is None else split, private, storing)
    if partition is not None:
        check_partition(partition)
    given = {"config": config, "media_root": media_root and os.fspath(media_root)}
    reading = {**(read_options or {}), **{key: value for key, value in given.items() if value}}
    rows = given_rows(data, reading, settings, split, partition)
    timings, worker, index = Timings(), Worker(), Ledgers()
    with timings.waiting_for("plan"):
        destinations = open_destinations(settings, worker.connect)
        snapshots = claim(destinations)
        primary, *_ = snapshots.values()
        with timings.waiting_for("reading"):
            named = rows.fingerprint(primary, index, partition, progress)
        plan = Plan(
            partition=partition or named.partition_name(),
            settings=settings,
            source=named.source,
            contents=named.contents(settings),
            intake=Intake(inputs=named.ledger_parts(settings, force)),
            may_be_empty=partition is None and named.may_be_empty,
            replace=replace,
            force=force,
        )
        pushed = PushedInputs([] if force else named.inputs, plan.partition, partition is None, plan.contents, index)
        pushed.check_no_twins()
        holders = {key: pushed.partitions_holding(snapshot) for key, snapshot in snapshots.items()}
        at_primary, *_ = holders.values()
        # Nothing is sent to a replica that holds these rows in partitions of its own.
        needed = {key: destinations[key] for key, partitions in holders.items() if partitions in ([], at_primary)}
        run = begin(Run(plan, needed, worker, progress, timings=timings), {key: snapshots[key] for key in needed})
        stored = {} if at_primary else stored_already(run, primary, plan.contents, filter(None, [named.schema]))

    is_whole = stored and stored.keys() == plan.contents.keys() and not primary.lost_ledger_parts(plan.partition)
    if at_primary or is_whole:  # this finishes a publish that was cut short, and brings replicas level
        outcome = publish(run, Verified(Manifest(partition=plan.partition, splits=stored)), pushed=pushed)
        run.retire()
    else:
        outcome = complete(run, pushed=pushed)
    return outcome.model_copy(update={"destinations": {key: str(one.location) for key, one in destinations.items()}})


def push_settings(
    to: PathOrUrl | Sequence[PathOrUrl], split: str, private: bool | None, given: Mapping[str, Any]
) -> Settings:
    locations = dataset_locations(to)
    destinations = {f"to{number}": {"url": str(url), "private": private} for number, url in enumerate(locations, 1)}
    return validate(Settings, {**given, "destinations": destinations, "splits": {check_split(split): 1.0}}, "push")
