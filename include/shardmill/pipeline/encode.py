"""Encoding: one chunk's rows into shards, and the receipt that accounts for every row."""

import logging
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from shardmill.errors import CheckError
from shardmill.metadata.manifest import Part, Receipt
from shardmill.parquet.shards import Encoded, encode_shards
from shardmill.pipeline.generate import Tally
from shardmill.pipeline.plan import Plan
from shardmill.units import human_size

log = logging.getLogger(__name__)


def encode(
    plan: Plan,
    index: int,
    tables: Iterable[tuple[str, pa.Table]],
    tally: Callable[[], Tally],
    folder: Path,
    deliver: Callable[[Encoded], object],
) -> Receipt:
    """Each shard is handed to `deliver` as soon as it is whole. `tally` is asked once the tables have run out."""
    parts: dict[str, list[Part]] = {}
    with closing(encode_shards(tables, plan.settings, plan.partition, index, folder)) as shards:
        for encoded in shards:
            parts.setdefault(encoded.split, []).append(encoded.part)
            log.info("Chunk %d: encoded %s (%s).", index, encoded.shard.path, human_size(encoded.shard.size))
            deliver(encoded)
    counted, splits = tally(), {}
    for split in sorted(parts):
        part = Part.join(parts[split])
        columns = {
            name: stats.model_copy(update={"loss": counted.losses.get(name)}) for name, stats in part.columns.items()
        }
        splits[split] = part.model_copy(update={"content": counted.contents[split], "columns": columns})
    receipt = Receipt(chunk=index, rows=counted.rows, splits=splits, wide=counted.wide)
    if (found := sum(shard.rows for shard in receipt.shards)) != receipt.rows:
        raise CheckError(f"chunk {index}: expected the {receipt.rows:,} rows generated, found {found:,} in its shards.")
    log.info("Chunk %d of %d: %s rows.", index + 1, plan.chunks, f"{receipt.rows:,}")
    return receipt
