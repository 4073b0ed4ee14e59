"""Pushing rows from memory or from files, without a spec."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from shardmill.errors import DamagedError, ExpiredError
from shardmill.locations import PathOrUrl, dataset_locations
from shardmill.metadata.manifest import Manifest
from shardmill.names import check_partition, check_split
from shardmill.pipeline.fingerprints import given_rows
from shardmill.pipeline.intake import Intake
from shardmill.pipeline.plan import Job
from shardmill.pipeline.publication import PushPublication
from shardmill.pipeline.publish import Outcome, publish
from shardmill.pipeline.pushed_inputs import PushedInputs
from shardmill.pipeline.run import Claim, Run, begin, claim
from shardmill.pipeline.stages import complete
from shardmill.pipeline.verify_run import Verified
from shardmill.repo.ledgers import Ledgers
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.progress import Listener, log_progress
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
    transfers: int = 4,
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
        columns: The dtype, shape and `keep_bits` of any columns, as in a spec.
        shard_size: The size of file to aim for.
        effort: "fast", "balanced" or "max": the highest zstd level tried is 1, 9 or 19.
        compatibility: "standard", or "portable" for larger files that fastparquet and older Spark read too.
        allow_new_columns: Let the columns differ from those of the dataset's other partitions.
        transfers: How many shards are sent at once.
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
    named = {"config": config, "media_root": media_root and os.fspath(media_root)}
    reading = {**(read_options or {}), **{key: value for key, value in named.items() if value}}
    rows = given_rows(data, reading, settings, split, partition)
    worker = Worker()
    claimed = claim(settings, worker.connect)
    index = Ledgers()
    fingerprinted = rows.fingerprint(claimed.primary, index, partition, progress)
    job = Job(
        partition=partition or fingerprinted.partition_name(),
        settings=settings,
        source=fingerprinted.source,
        contents=fingerprinted.contents(settings),
        intake=Intake(inputs=fingerprinted.ledger_parts(settings, force)),
        may_be_empty=partition is None and fingerprinted.may_be_empty,
        replace=replace,
        force=force,
    )
    pushed = PushedInputs([] if force else fingerprinted.inputs, job.partition, partition is None, job.contents, index)
    pushed.check_no_twins()
    holders = {key: pushed.partitions_holding(snapshot) for key, snapshot in claimed.snapshots.items()}

    run = begin(job, _without_needless_replicas(claimed, holders), worker, progress)
    publication = partial(PushPublication, pushed=pushed)
    is_held = next(iter(holders.values()))
    stored = Manifest(partition=job.partition, splits={}) if is_held else _stored_already(run, claimed.primary)
    if stored is None:
        outcome = complete(run, publication=publication)
    else:  # this finishes a publish that was cut short, and brings replicas level
        outcome = publish(run, Verified(stored), publication=publication)
        run.retire()
    locations = {key: str(destination.location) for key, destination in claimed.destinations.items()}
    return outcome.model_copy(update={"destinations": locations})


def push_settings(
    to: PathOrUrl | Sequence[PathOrUrl], split: str, private: bool | None, given: Mapping[str, Any]
) -> Settings:
    locations = dataset_locations(to)
    destinations = {f"to{number}": {"url": str(url), "private": private} for number, url in enumerate(locations, 1)}
    return validate(Settings, {**given, "destinations": destinations, "splits": {check_split(split): 1.0}}, "push")


def _without_needless_replicas(claimed: Claim, holders: Mapping[str, list[str]]) -> Claim:
    """Leave out the replicas that hold these rows in partitions of their own, so that nothing is sent to them."""
    at_primary = next(iter(holders.values()))
    needed = [key for key, partitions in holders.items() if partitions in ([], at_primary)]
    return Claim({key: claimed.destinations[key] for key in needed}, {key: claimed.snapshots[key] for key in needed})


def _stored_already(run: Run, primary: Snapshot) -> Manifest | None:
    """Return a manifest to publish without encoding anything, if the push's own partition holds these very rows."""
    partition, contents = run.plan.partition, run.plan.contents
    if run.plan.force or not contents or not contents.items() <= primary.head.contents_of(partition).items():
        return None
    try:
        splits = primary.manifest(partition).splits
    except (DamagedError, ExpiredError):
        return None
    stored = Manifest(partition=partition, splits={split: splits[split] for split in sorted(contents)})
    if not stored.left_out.keys() <= run.plan.deletions.keys():  # a rule has been lifted, so its rows come back
        return None
    return None if run.primary_staging.faults(stored.shards) or primary.lost_ledger_parts(partition) else stored
