"""What formats 1 to 3 recorded of a partition's writer and of its inputs, in today's terms."""

from collections.abc import Iterable

import numpy as np

from shardmill.metadata.head import PartitionState, SplitSummary
from shardmill.metadata.ledger import LedgerRow, Mark, Rows, picture_key, values_key
from shardmill.metadata.log_records import Step
from shardmill.metadata.manifest import Origin

_MEDIA_DIGITS = 32  # of the digest of an image or a recording; that of a table's values is shorter


def with_ids(table: Rows) -> Rows:
    """Format 3 had only the first four keys. Such an input is known by those, and its content and fate are unknown."""
    if not table["id"].any():
        table["id"] = table["place"] * np.uint64(0x9E3779B97F4A7C15) ^ table["file"] ^ table["values"]
        table["marks"] = np.where(table["values"], Mark.PUSHED, 0)
    return table


def pushed_inputs(split: SplitSummary) -> list[LedgerRow]:
    """The head had a digest of each pushed table. Of media it had one of the whole split, and those of a few files."""
    return [
        LedgerRow(place=picture_key(digest))
        if len(digest) == _MEDIA_DIGITS
        else LedgerRow(file=values_key(digest), values=values_key(digest))
        for digest in split.inputs
    ]


def earlier_origin(partition: str, state: PartitionState, steps: Iterable[Step]) -> Origin | None:
    """Return the spec or the push that wrote a partition, unless the lineage and the log's steps leave that unknown."""
    if state.lineage.spec:
        return Origin(spec=state.lineage.spec)
    for step in steps if state.lineage.counter else ():
        if partition in step.partitions:
            return Origin() if step.operation == "push" else None
    return None
