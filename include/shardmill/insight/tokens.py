"""Estimating a dataset's tokens, with a 95% range, from a two-stage sample: row groups, then texts within them.

Each sampled group's tokens are set against its size, which is known for the whole dataset: its text's bytes where a
manifest records their total, and otherwise its column's size by the footer. The total is that ratio times the whole
size. Its variance has a part between groups, which vanishes once all have been read, and a part within them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, inf, sqrt
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.arrow.canonical import canonical_table
from shardmill.arrow.selecting import drop_nulls
from shardmill.errors import SpecError
from shardmill.metadata.records import Record
from shardmill.metadata.token_counts import Counter, TokenSample, check_text_column, load_counter
from shardmill.parquet.decoding import BATCH_BYTES, leaves_of
from shardmill.reader.cache import Cache
from shardmill.reader.data_files import DataFile, footer_cost
from shardmill.reader.index import Index, RowGroup, View
from shardmill.reader.opening import open_index
from shardmill.repo.log import Reference
from shardmill.runtime.progress import Listener, Progress, log_progress
from shardmill.runtime.threads import ordered_map, parallel_map
from shardmill.runtime.units import counted, human_size

_FIRST_GROUPS = 32  # fewer would judge the spread between groups too loosely
_FIRST_DRAWS = 4000
_FOOTER_SHARE = 0.2  # of the byte budget, at most
_MARGIN = 0.9  # sampling stops a little inside the asked precision, since stopping when lucky flatters the range


class TokenEstimate(Record):
    location: str
    rows: int
    tokens: int
    low: int
    high: int
    tokens_per_row: float
    sampled_rows: int
    bytes_read: int
    stopped_by: str  # exact, precision, max_rows or max_bytes


@dataclass(frozen=True)
class Limits:
    precision: float = 0.01
    max_rows: int = 100_000
    max_bytes: int = 2_000_000_000


class _TokenTotal(NamedTuple):
    tokens: float
    margin: float  # half of the 95% range
    sampled_rows: int
    stopped_by: str


def count_tokens(
    location: str,
    tokenizer: str,
    column: str = "text",
    split: str = "train",
    config: str | None = None,
    limits: Limits | None = None,
    seed: int = 0,
    progress: Listener = log_progress,
    snapshot: Reference | None = None,
) -> TokenEstimate:
    """Without `limits`, every row is counted."""
    counter = load_counter(tokenizer)
    with TemporaryDirectory(prefix="shardmill-tokens-") as folder:
        cache = Cache(Path(folder), 2 * limits.max_bytes) if limits else None  # a group is drawn from several times
        index = open_index(location, View(split, config, cache=cache), snapshot)
        population = _Population(index, column, limits.max_bytes if limits else inf, np.random.default_rng(seed))
        if limits:
            count = _Sampling(population, counter, limits, progress).run()
        else:
            count = _count_all(population, counter, progress)
    tokens, margin, sampled, stopped_by = count
    return TokenEstimate(
        location=location,
        rows=population.rows,
        tokens=round(tokens),
        low=round(max(0, tokens - margin)),
        high=round(tokens + margin),
        tokens_per_row=tokens / max(1, population.rows),
        sampled_rows=sampled,
        bytes_read=population.bytes_read,
        stopped_by=stopped_by,
    )


def total_of(estimates: Sequence[TokenEstimate]) -> dict[str, int]:
    """The errors of separate samples are independent, so their squares add."""
    total = {key: sum(getattr(one, key) for one in estimates) for key in ("rows", "tokens", "sampled_rows")}
    margin = round(sqrt(sum((one.high - one.tokens) ** 2 for one in estimates)))
    return {**total, "low": max(0, total["tokens"] - margin), "high": total["tokens"] + margin}


class _Population:
    """The row groups that may be drawn, in random order, and the budget for reading them."""

    def __init__(self, index: Index, column: str, budget: float, random: np.random.Generator) -> None:
        self._index, self._column, self._budget, self.random = index, column, budget, random
        self._charged: set[DataFile] = set()
        self.bytes_read = 0
        self.size_variance = 0.0  # relative, where the whole size is itself estimated from some of the files
        files = index.files()
        raw_bytes = index.raw_bytes(column)
        self._measures_text = raw_bytes is not None  # or else sizes are those that the footers give
        if raw_bytes is not None:
            check_text_column(index.schema, column)
            self.size = float(raw_bytes)
            self.rows = index.num_rows
            known = files
        else:
            known = self._affordable([files[at] for at in random.permutation(len(files))])
            self._size_by_footers(known, files)
        self.complete = len(known) == len(files)
        groups = [group for file in known for group in index.groups(file) if group.rows]
        self.groups = [groups[at] for at in random.permutation(len(groups))]

    def _affordable(self, files: list[DataFile]) -> list[DataFile]:
        known: list[DataFile] = []
        while files[len(known) :]:
            typical = self.bytes_read / len(known) if known else inf
            room = 1 if not known else int(min(16, (_FOOTER_SHARE * self._budget - self.bytes_read) / typical))
            if room < 1:
                break
            batch = files[len(known) : len(known) + room]
            self.bytes_read += sum(
                parallel_map(lambda file: footer_cost(file, self._index.fetcher.footer_bytes(file)), batch)
            )
            known += batch
        self._charged.update(known)
        return known

    def _size_by_footers(self, known: list[DataFile], files: list[DataFile]) -> None:
        stored = [self._index.fetcher.footer(file).schema_arrow for file in known]
        check_text_column(next((schema for schema in stored if self._column in schema.names), stored[0]), self._column)
        groups = [self._index.groups(file) for file in known]
        sizes = np.array([sum(self._chunk_bytes(group)[0] for group in found) for found in groups], float)
        weights = np.array([file.size for file in known], float)
        scale = sum(file.size for file in files) / weights.sum()
        self.size, self.rows = float(sizes.sum() * scale), round(sum(g.rows for found in groups for g in found) * scale)
        if len(known) < len(files) and sizes.any():
            residuals = sizes - sizes.sum() / weights.sum() * weights
            self.size_variance = float(residuals.var(ddof=1) / len(known) / sizes.mean() ** 2) if known[1:] else 1.0

    def _chunk_bytes(self, group: RowGroup) -> tuple[int, int]:
        """The text column's size in a row group: uncompressed, and stored."""
        footer = self._index.fetcher.footer(group.file)
        leaves = leaves_of(footer.schema_arrow).get(self._column, ())
        chunks = [footer.metadata.row_group(group.number).column(leaf) for leaf in leaves]
        return sum(one.total_uncompressed_size for one in chunks), sum(one.total_compressed_size for one in chunks)

    def size_of(self, group: RowGroup, sample: TokenSample) -> int:
        return sample.bytes if self._measures_text else self._chunk_bytes(group)[0]

    def afford(self, group: RowGroup) -> bool:
        """Charge the budget for a group, unless that would overdraw it."""
        if group.file.footer_length and group.file not in self._charged:
            if self.bytes_read + group.file.footer_length > self._budget:
                return False
            self.bytes_read += group.file.footer_length
            self._charged.add(group.file)
        if self.bytes_read + (cost := self._chunk_bytes(group)[1]) > self._budget:
            return False
        self.bytes_read += cost
        return True

    def texts(self, group: RowGroup) -> Iterator[pa.Array]:
        for table in self._index.fetcher.tables(group.file, group.number, [self._column], BATCH_BYTES):
            if table.num_columns:
                check_text_column((table := canonical_table(table)).schema, self._column)
                yield from table[0].cast(pa.large_string()).chunks


def _count_all(population: _Population, counter: Counter, progress: Listener) -> _TokenTotal:
    tokens = 0
    groups = [group for group in population.groups if population.afford(group)]
    for number, arrays in enumerate(ordered_map(lambda group: list(population.texts(group)), groups, 2, 2), 1):
        tokens += sum(int(counter(drop_nulls(texts)).sum()) for texts in arrays)
        progress(Progress(f"Counted {number:,} of {counted(len(groups), 'row group')}.", number, len(groups)))
    return _TokenTotal(tokens, 0, population.rows, "exact")


class _Sampling:
    def __init__(self, population: _Population, counter: Counter, limits: Limits, progress: Listener) -> None:
        self._progress = progress
        self._population, self._counter, self._limits = population, counter, limits
        self._samples: list[TokenSample] = []
        self._sizes: list[int] = []
        self._out_of_bytes = False

    def run(self) -> _TokenTotal:
        groups, cap = self._population.groups, self._limits.max_rows
        if not groups or not self._population.size:
            return _TokenTotal(0, 0, 0, "exact")
        count, draws = min(_FIRST_GROUPS, len(groups), cap // 2), min(_FIRST_DRAWS, cap)
        while True:
            self._draw(count, draws)
            tokens, between, within, quantile = self._estimate()
            margin, rows = quantile * sqrt(between + within), sum(sample.rows for sample in self._samples)
            self._progress(Progress(f"Sampled {counted(rows, 'row')} from {counted(len(self._samples), 'row group')}."))
            goal = (_MARGIN * self._limits.precision * tokens / quantile) ** 2
            if between + within <= goal and (tokens or len(self._samples) == len(groups)):
                return _TokenTotal(tokens, margin, rows, "precision" if margin else "exact")
            count = len(self._samples)
            can_spread = not self._out_of_bytes and count < min(len(groups), cap // 2)
            can_deepen = draws < cap and within > max(goal - between, 0.1 * between)
            if can_spread and (between > within or not can_deepen) and rows + 2 <= cap:
                more = min(len(groups), cap // 2, ceil(1.5 * count), count + (cap - rows) // 2)
                count, draws = more, min(cap, draws * more // count)
            elif can_deepen:
                draws = min(cap, ceil(draws * min(4, max(1.3, 1.1 * within / max(goal - between, goal / 4, 1)))))
            else:
                by_bytes = self._out_of_bytes or (not self._population.complete and draws < cap)
                return _TokenTotal(tokens, margin, rows, "max_bytes" if by_bytes else "max_rows")

    def _draw(self, count: int, draws: int) -> None:
        """Read groups up to `count`, and bring each up to its part of `draws`, within the cap on rows."""
        population, samples = self._population, self._samples
        while len(samples) < count and not self._out_of_bytes:
            if population.afford(population.groups[len(samples)]):
                samples.append(TokenSample(self._counter, population.random))
            else:
                self._out_of_bytes = True  # passing on to a smaller group would bias the sample
        if not samples:
            raise SpecError(
                f"one row group is more than the budget of {human_size(self._limits.max_bytes)}. Raise --max-bytes."
            )
        room = self._limits.max_rows - sum(sample.rows or 2 for sample in samples)
        share, groups = max(2, draws // len(samples)), population.groups[: len(samples)]
        due = [
            (group, sample)
            for group, sample in zip(groups, samples, strict=True)
            if not sample.draws or (sample.variance and sample.draws < share)
        ]
        for (_, sample), arrays in zip(
            due, ordered_map(lambda item: list(population.texts(item[0])), due, 4, 4), strict=True
        ):
            had = sample.rows or 2
            sample.draw(
                pa.concat_arrays([pa.array([], pa.large_string()), *arrays]),
                max(2, sample.draws, min(share, had + room)),
            )
            room -= max(2, sample.rows) - had
        self._sizes += [
            population.size_of(*pair) for pair in list(zip(groups, samples, strict=True))[len(self._sizes) :]
        ]

    def _estimate(self) -> tuple[float, float, float, float]:
        """The total, its variance between and within groups, and the quantile for a 95% range."""
        population, count = self._population, len(self._samples)
        tokens, sizes = np.array([sample.tokens for sample in self._samples]), np.array(self._sizes, float)
        if not sizes.any():  # no text seen yet: anything from none to a token a byte
            return 0, population.size**2, 0, 1
        scale = population.size / sizes.sum()
        total, within = float(tokens.sum() * scale), float(scale**2 * sum(sample.variance for sample in self._samples))
        unread = 1 - count / len(population.groups) if population.complete else 1
        if not unread:
            return total, 0, within, 1.96
        if count == 1:  # one group says nothing of the others
            return total, total**2, within, 1
        # The jackknife, which is sounder than the linear formula when groups are few or unlike. Its spread includes the
        # noise within groups, so that is taken off, but the variance is never put below that noise.
        rest = (tokens.sum() - tokens) / np.maximum(sizes.sum() - sizes, 1) * population.size
        between = unread * max(0.0, float((count - 1) * rest.var()) - within) + population.size_variance * total**2
        return total, between, within, _student(count - 1)


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t: from tables up to 2 degrees of freedom, then within 1% by its series."""
    return {1: 12.71, 2: 4.30}.get(freedom) or 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
