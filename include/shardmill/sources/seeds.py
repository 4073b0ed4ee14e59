"""The seeds of a generator's chunks. No rerun changes them, and no two specs or chunks share one unasked."""

from collections.abc import Sequence

from shardmill.metadata.head import Head
from shardmill.names import MAX_SHARDS, natural_order, short_hash
from shardmill.spec.periods import period_of

NONE = "none"  # the seed of the datasets that were made before there was any
_NUMBERS_AN_HOUR = 2 * MAX_SHARDS + 1  # new chunks pass over the numbers of those that they replace


def default_seed(heads: Sequence[Head], partition: str, spec: str) -> str:
    """Return the seed that the partition was made with, or else the dataset. A new dataset takes the spec's name."""
    for head in heads:
        if (own := head.state_of(partition).lineage).spec:
            return own.seed or NONE
        if seeds := {name: lineage.seed for name, lineage in head.lineages.items() if lineage.seed}:
            return seeds[max(seeds, key=natural_order)]
    return NONE if any(head.partitions or head.lineages for head in heads) else spec


def seed_basis(seed: str | None) -> dict[str, str]:
    return {"seed": short_hash(seed)} if seed and seed != NONE else {}


def chunk_seed(seed: str, partition: str, index: int) -> int:
    """Each chunk of each period has a number of its own, which the seed maps one to one into 32 bits."""
    if seed == NONE:
        return (int(short_hash(partition)[:8], 16) + index * 0x9E3779B1) % 2**32
    period = period_of(partition)
    if period and period.name == partition:
        number = (period.start.toordinal() * 24 + period.start.hour) * _NUMBERS_AN_HOUR + index
    elif period:  # the hour that comes again when the clocks go back counts down from the next
        number = (period.start.toordinal() * 24 + period.start.hour + 1) * _NUMBERS_AN_HOUR - 1 - index
    else:
        number = int(short_hash(partition)[:8], 16) + index
    key = short_hash(seed)
    return (int(key[:8], 16) + number * (int(key[8:16], 16) | 1)) % 2**32
