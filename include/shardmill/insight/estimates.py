"""What a few evenly spread row groups say about a whole dataset: its size in memory, and how it could be smaller."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from shardmill.arrow.canonical import canonical_table
from shardmill.arrow.schemas import quoted
from shardmill.arrow.sizes import raw_size
from shardmill.arrow.values import as_array
from shardmill.convert.casts import fits_float32
from shardmill.insight.savings import RoundingSaving, float_columns, rounding_savings
from shardmill.metadata.manifest import ColumnStats, merged_columns
from shardmill.parquet.decoding import leaves_of
from shardmill.parquet.writing.cutting import GROUP_BYTES
from shardmill.parquet.writing.groups import encode_group
from shardmill.reader.data_files import DataFile
from shardmill.reader.fetch import Fetcher
from shardmill.runtime.cores import cores
from shardmill.runtime.threads import ThreadPool, parallel_map
from shardmill.runtime.units import human_size
from shardmill.spec import DestinationSettings, Settings

T = TypeVar("T")
_SAMPLES = 8
_ROUNDED_SAMPLES = 3  # of those, since each is kept in memory and encoded five times
_DEFAULTS = Settings(destinations={"none": DestinationSettings(url=".")})


@dataclass(frozen=True)
class Estimates:
    schemas: list[pa.Schema]
    columns: dict[str, ColumnStats]
    memory_bytes: int
    widest_row: float  # mean bytes of a row in memory, in the sample where that is most
    repacked_bytes: int
    savings: list[RoundingSaving]
    advice: list[str]


@dataclass(frozen=True)
class _GroupSample:
    schema: pa.Schema
    columns: dict[str, ColumnStats]
    rows: int
    memory: int
    repacked: float
    narrow: dict[str, bool]  # for each float64 column, whether it fits float32
    floats: dict[str, pa.Array]  # if it is among those that are to be rounded


def _spread(items: Sequence[T], sizes: Sequence[int], count: int) -> Counter[T]:
    """The items at `count` evenly spaced bytes, and how many of those fall in each."""
    points = (np.arange(count) + 0.5) / count * sum(sizes)
    return Counter(items[index] for index in np.searchsorted(np.cumsum(sizes), points))


def estimate(files: Sequence[DataFile]) -> Estimates | None:
    """None if the samples hold no rows."""
    fetcher = Fetcher()
    picks: list[tuple[DataFile, int, float]] = []  # a row group, and how many like it the dataset is taken to hold
    total = sum(file.size for file in files)
    for file, count in _spread(files, [file.size for file in files], _SAMPLES).items():
        metadata = fetcher.footer(file).metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        sizes = [
            sum(one.column(leaf).total_compressed_size for leaf in range(one.num_columns)) * bool(one.num_rows)
            for one in groups
        ]
        for index, times in _spread(range(len(sizes)), sizes, count).items() if any(sizes) else ():
            picks.append((file, index, times / _SAMPLES * total / file.size * sum(sizes) / sizes[index]))
    if not picks:
        return None
    to_round = picks[:: math.ceil(len(picks) / _ROUNDED_SAMPLES)]
    samples = parallel_map(lambda pick: _sample(fetcher, pick[0], pick[1], pick in to_round), picks, workers=2)
    weighted = [(sample, weight) for sample, (_, _, weight) in zip(samples, picks, strict=True)]
    columns = merged_columns(
        {
            name: stats.model_copy(update={"raw": round(stats.raw * weight), "stored": round(stats.stored * weight)})
            for name, stats in sample.columns.items()
        }
        for sample, weight in weighted
    )
    advice = [
        f"Column {quoted(name)} is float64 that fits float32 in every sample; "
        f"storing it so would halve its {human_size(stats.raw)} raw."
        for name, stats in columns.items()
        if all(sample.narrow.get(name) for sample in samples)
    ]
    saving = sum(stats.stored for stats in columns.values()) - sum(
        sample.repacked * weight for sample, weight in weighted
    )
    return Estimates(
        schemas=[sample.schema for sample in samples],
        columns=columns,
        memory_bytes=round(sum(sample.memory * weight for sample, weight in weighted)),
        widest_row=max(sample.memory / sample.rows for sample in samples),
        repacked_bytes=round(total - max(0, saving)),
        savings=rounding_savings([sample.floats for sample in samples], columns, _DEFAULTS),
        advice=advice,
    )


def _sample(fetcher: Fetcher, file: DataFile, index: int, keeps_floats: bool) -> _GroupSample:
    footer = fetcher.footer(file)
    group, leaves = footer.metadata.row_group(index), leaves_of(footer.schema_arrow)
    raw, memory, kept = Counter[str](), 0, []
    for table in map(canonical_table, fetcher.tables(file, index, list(leaves), GROUP_BYTES)):
        kept += [table] if memory < GROUP_BYTES else []
        memory += table.nbytes
        raw.update({name: raw_size(table[name]) for name in leaves})
    first = pa.concat_tables(kept)
    columns = {}
    for name, positions in leaves.items():
        chunks = [group.column(leaf) for leaf in positions]
        encodings = {
            f"{_main_encoding(chunk.encodings)}+{chunk.compression}".lower().removesuffix("+uncompressed")
            for chunk in chunks
        }
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        columns[name] = ColumnStats(raw=raw[name], stored=stored, encodings=tuple(sorted(encodings)))
    with ThreadPool(cores()) as pool:
        again = encode_group(first, _DEFAULTS, pool, given=first).columns
    repacked = sum(stats.stored * (raw[name] / stats.raw if stats.raw else 1) for name, stats in again.items())
    narrow = {name: fits_float32(as_array(first[name])) for name in leaves}
    return _GroupSample(
        first.schema, columns, group.num_rows, memory, repacked, narrow, float_columns(first) if keeps_floats else {}
    )


def _main_encoding(encodings: Sequence[str]) -> str:
    """Levels are always RLE, and a dictionary's own page is plain."""
    if any("DICTIONARY" in encoding for encoding in encodings):
        return "dictionary"
    return next((encoding for encoding in encodings if encoding not in ("RLE", "BIT_PACKED")), "rle")
