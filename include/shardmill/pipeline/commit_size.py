"""Warning early of a partition with more shards than the Hub is likely to take in the one commit that publishes it."""

import math
from collections.abc import Collection

from shardmill.metadata.manifest import Receipt
from shardmill.pipeline.plan import Job
from shardmill.sources.generator import GeneratorSource

_MANY_SHARDS = 500  # as many as the Hub's own viewer copies in one commit
_MARGIN = 1.1  # a shard ends on a row group, so it may fall short of its size


def commit_size_warning(job: Job, receipts: Collection[Receipt]) -> str | None:
    """Judge the whole partition by these of its chunks. With none, each split of each chunk counts as one shard."""
    if all(destination.kind != "hub" for destination in job.settings.destinations.values()):
        return None
    chunks = job.source.chunks
    least = len(chunks) * len(job.settings.splits)
    known_weight = sum(max(1, job.source.weight(receipt.chunk)) for receipt in receipts)
    whole_weight = sum(max(1, job.source.weight(chunk)) for chunk in chunks)
    made = sum(len(receipt.shards) for receipt in receipts)
    shards = round(made * whole_weight / known_weight) if receipts else least
    if shards <= _MANY_SHARDS:
        return None
    return (
        f"Partition {job.partition} comes to about {shards:,} shards, which are published in one commit. The Hub gives "
        f"a commit 60 seconds, and may not manage more than {_MANY_SHARDS}. {_advice(job, receipts, least)}"
    )


def _advice(job: Job, receipts: Collection[Receipt], least: int) -> str:
    is_generated = isinstance(job.source, GeneratorSource)
    if least <= _MANY_SHARDS:
        largest = max(
            sum(shard.size for shard in part.shards) for receipt in receipts for part in receipt.splits.values()
        )
        size = largest / (_MANY_SHARDS // least)
    elif not is_generated:  # files are grouped into chunks by `shard_size`
        size = job.settings.shard_size * least / _MANY_SHARDS
    else:
        most = max(1, _MANY_SHARDS // len(job.settings.splits))
        return f"No shard spans two chunks, so use at most {most} larger ones, or more partitions."
    return f"`shard_size: {_rounded_up(_MARGIN * size)}` would do, or more partitions."


def _rounded_up(size: float) -> str:
    return f"{math.ceil(size / 1e6)}MB" if size >= 1e7 else f"{math.ceil(size / 1e3)}kB"
