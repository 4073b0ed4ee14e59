"""Pushing rows from memory or from files, without a spec."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.errors import DamagedError, ExpiredError
from shardmill.locations import PathOrUrl, dataset_locations
from shardmill.metadata.manifest import Manifest
from shardmill.names import check_partition, check_split
from shardmill.pipeline.fingerprints import given_rows
from shardmill.pipeline.local import complete
from shardmill.pipeline.plan import Job
from shardmill.pipeline.policies import WriteSplits
from shardmill.pipeline.publish import Outcome, publish
from shardmill.pipeline.run import Claim, Run, begin, claim
from shardmill.pipeline.verify_run import Verified
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.progress import Listener, log_progress
from shardmill.sources.source import Worker
from shardmill.spec import Settings, validate
from shardmill.spec.keys import Checks, Compatibility, Effort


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
        compatibility: "standard", or "portable" for larger files that Spark and fastparquet read too.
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
    fingerprinted = rows.fingerprint(list(claimed.snapshots.values()), partition, progress)

    if partition is None and fingerprinted.may_be_empty:
        settings = settings.model_copy(update={"checks": Checks(min_rows=0)})
    policy = fingerprinted.policy(settings, replace, appends=partition is None, force=force)
    partition = partition or fingerprinted.partition_name()
    for snapshot in claimed.snapshots.values():
        if not policy.partitions_holding(snapshot.head, partition):
            policy.check(snapshot, partition, policy.contents)
    job = Job(partition=partition, settings=settings, source=fingerprinted.source, policy=policy, force=force)
    run = begin(job, _without_needless_replicas(claimed, policy, partition), worker, progress)
    stored = None if force else _stored_already(run, policy, claimed.primary)
    if stored is None:
        outcome = complete(run)
    else:
        outcome = publish(run, Verified(stored))  # finishes a publish that was cut short, and brings replicas level
        run.retire()
    locations = {key: str(destination.location) for key, destination in claimed.destinations.items()}
    return outcome.model_copy(update={"destinations": locations})


def push_settings(
    to: PathOrUrl | Sequence[PathOrUrl], split: str, private: bool | None, given: Mapping[str, Any]
) -> Settings:
    locations = dataset_locations(to)
    destinations = {f"to{number}": {"url": str(url), "private": private} for number, url in enumerate(locations, 1)}
    return validate(Settings, {**given, "destinations": destinations, "splits": {check_split(split): 1.0}}, "push")


def _without_needless_replicas(claimed: Claim, policy: WriteSplits, partition: str) -> Claim:
    """Leave out the replicas that hold these rows in partitions of their own, so that nothing is sent to them."""
    homes_at_primary = policy.partitions_holding(claimed.primary.head, partition)
    needed = [
        key
        for key, snapshot in claimed.snapshots.items()
        if policy.partitions_holding(snapshot.head, partition) in ([], homes_at_primary)
    ]
    return Claim({key: claimed.destinations[key] for key in needed}, {key: claimed.snapshots[key] for key in needed})


def _stored_already(run: Run, policy: WriteSplits, primary: Snapshot) -> Manifest | None:
    """Return a manifest to publish without encoding anything, if the primary holds these very rows."""
    partition = run.plan.partition
    if policy.partitions_holding(primary.head, partition):
        return Manifest(partition=partition, splits={})
    if not policy.contents or not policy.contents.items() <= primary.head.contents_of(partition).items():
        return None
    try:
        splits = primary.manifest(partition).splits
    except (DamagedError, ExpiredError):
        return None
    stored = Manifest(partition=partition, splits={split: splits[split] for split in sorted(policy.contents)})
    return None if run.primary_staging.faults(stored.shards) else stored
