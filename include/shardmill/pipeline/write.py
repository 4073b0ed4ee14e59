"""Encoding: one chunk's rows into shards, and the receipt that accounts for every row."""

from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from shardmill.arrow.row_sums import add_row_sums
from shardmill.errors import CheckError
from shardmill.metadata.manifest import Part, Receipt
from shardmill.parquet.writing.shards import Encoded, encode_shards
from shardmill.pipeline.column_checks import check_chunk
from shardmill.pipeline.generate import Tally
from shardmill.pipeline.run import Run
from shardmill.runtime.progress import Progress
from shardmill.runtime.units import counted, human_size


def encode(
    run: Run,
    index: int,
    tables: Iterable[tuple[str, pa.Table]],
    tally: Callable[[], Tally],
    folder: Path,
    deliver: Callable[[Encoded], object],
) -> Receipt:
    """Each shard is handed to `deliver` as soon as it is whole. `tally` is asked once the tables have run out."""
    plan = run.plan
    parts: dict[str, list[Part]] = {}
    row_sum = 0
    with closing(encode_shards(tables, plan.settings, plan.partition, index, folder)) as shards:
        for encoded in shards:
            parts.setdefault(encoded.split, []).append(encoded.part)
            row_sum = add_row_sums(row_sum, encoded.row_sum)
            run.progress(Progress(f"Encoded {encoded.shard.path} ({human_size(encoded.shard.size)})."))
            deliver(encoded)
    generated = tally()
    splits = {
        split: _with_tally(Part.join(parts.get(split, [])), split, generated)
        for split in sorted({*parts, *generated.left_out})
    }
    receipt = Receipt(
        chunk=index,
        rows=generated.rows - sum(count for part in splits.values() for count in part.left_out.values()),
        obeys=tuple(sorted(plan.deletions)),
        splits=splits,
        fits_float32=generated.fits_float32,
        made_from=plan.recipe(index),
        depends_on=generated.depends_on,
        skipped=generated.skipped,
        without_rows=generated.without_rows,
    )
    found = sum(shard.rows for shard in receipt.shards)
    if found != receipt.rows:
        raise CheckError(
            f"chunk {index}: expected the {counted(receipt.rows, 'row')} generated, found {found:,} in its shards."
        )
    if add_row_sums(row_sum, generated.left_out_sum) != generated.row_sum:
        raise CheckError(
            f"chunk {index}: expected the values that were generated, found others in the {counted(found, 'row')} of "
            "its shards. Nothing was published.",
            "If the arrays were changed while they were being pushed, push copies. "
            f"Otherwise this is a fault of shardmill's, or of pyarrow {pa.__version__}: please report it.",
        )
    check_chunk(plan.settings.checks.columns, plan.partition, receipt)
    return receipt


def _with_tally(part: Part, split: str, tally: Tally) -> Part:
    """Return the part with what only the source knows: the digest of its values, and what rounding lost."""
    columns = {name: stats.model_copy(update={"loss": tally.losses.get(name)}) for name, stats in part.columns.items()}
    left_out = dict(sorted(tally.left_out.get(split, {}).items()))
    return part.model_copy(update={"content": tally.contents[split], "columns": columns, "left_out": left_out})
