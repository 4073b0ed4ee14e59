"""The numbers of a column, encoded and compressed by shardmill itself. See `tensors` and `dictionaries` for why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard
from numpy.typing import NDArray

from shardmill.metadata.profile import Histogram
from shardmill.parquet.choice import (
    ALIGNED_DICTIONARY,
    DICTIONARY,
    Choice,
    allowed_encodings,
    at_best_level,
    sample_runs,
    smallest,
)
from shardmill.parquet.lists.dictionaries import Dictionary
from shardmill.parquet.wire.bit_packing import ByteArray, pack_bits, packed_header
from shardmill.parquet.wire.flat_pages import bare_pages, flat_table, plain_dtype
from shardmill.parquet.wire.splice import Page, view
from shardmill.parquet.wire.structs import ENCODINGS
from shardmill.runtime.caching import cached_property
from shardmill.spec import Settings

PAGE_VALUES = 1 << 20
# In the bytes of floats, short matches are chance, and cost more than coding each byte by its frequency would.
_FEW_MATCHES = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)
_SAMPLE_BYTES = 256_000


@dataclass(frozen=True)
class PagePlan:
    """What one page is to hold."""

    levels: bytes
    level_count: int  # one for each value, and one for each row without any
    values: slice
    first_row: int | None  # None where a row is spread over pages


class FlatValues:
    """All the numbers of one column in one row group, none of them null."""

    def __init__(self, values: pa.Array) -> None:
        self._type = values.type
        self._values: NDArray[Any] = np.asarray(values)
        self._runs = sample_runs(len(values), self._values.nbytes, _SAMPLE_BYTES)

    def choose(self, settings: Settings) -> Choice:
        """Take the encoding that is smallest at level 1, and then the compression that earns its time."""
        allowed = allowed_encodings(self._type, settings.compatibility)
        encodings = [*(encoding for encoding in allowed if encoding != DICTIONARY), *self._dictionaries]
        best, size = smallest([Choice(encoding) for encoding in encodings], self._sizes)
        quicker, quicker_size = smallest([replace(best, few_matches=True)], self._sizes)
        if quicker_size <= size:
            best, size = quicker, quicker_size
        return at_best_level(best, size, self._sizes, settings.effort)

    @property
    def histogram(self) -> Histogram | None:
        """The distinct values with their counts, if there are few enough for a dictionary."""
        packed = self._dictionaries.get(DICTIONARY)
        return Histogram(packed.entries, packed.counts) if packed else None

    def _sizes(self, choices: Sequence[Choice]) -> list[float]:
        """Estimate from a sample what the values would take under each choice."""
        scale = len(self._values) / sum(run.stop - run.start for run in self._runs)
        sizes = []
        for choice in choices:
            compress = _compressor(choice).compress
            # Each stream is compressed alone, as in effect it is in a page, where streams are far longer.
            sample_size = sum(len(compress(stream.tobytes())) for stream in self._streams(choice.encoding, self._runs))
            sizes.append(scale * sample_size + sum(len(page.body) for page in self.dictionary_pages(choice)))
        return sizes

    def page(self, choice: Choice, plan: PagePlan) -> Page:
        """Return a data page. Several threads may call this at once."""
        levels = np.frombuffer(plan.levels, np.uint8)
        if choice.encoding == "BYTE_STREAM_SPLIT":
            values = self._values[plan.values]
            content = _fresh_bytes(len(levels) + values.nbytes)
            content[: len(levels)] = levels
            _split_bytes(values, content[len(levels) :])
        else:
            streams = [levels, *self._streams(choice.encoding, [plan.values])]
            content = np.concatenate(streams, out=_fresh_bytes(sum(map(len, streams))))
        encoding = ENCODINGS["RLE_DICTIONARY" if choice.has_dictionary else choice.encoding]
        return Page.of_data(plan.level_count, encoding, len(content), _compressor(choice).compress(content.data))

    @cached_property
    def _dictionaries(self) -> dict[str, Dictionary]:
        """By encoding. There are none if the values are too varied."""
        sample = _joined([self._values[run] for run in self._runs])
        packed = None if self._values.dtype == bool else Dictionary.of(self._values, sample)
        if packed is None:
            return {}
        return {DICTIONARY: packed} | ({} if packed.width == 8 else {ALIGNED_DICTIONARY: packed.aligned()})

    def dictionary_pages(self, choice: Choice) -> list[Page]:
        if not choice.has_dictionary:
            return []
        entries = self._dictionaries[choice.encoding].entries
        content = _plain(entries)
        return [Page.of_dictionary(len(entries), len(content), _compressor(choice).compress(content.data))]

    def _streams(self, encoding: str, runs: Sequence[slice]) -> list[ByteArray]:
        """Encode some of the values, as pieces that follow one another in a page."""
        if encoding in (DICTIONARY, ALIGNED_DICTIONARY):
            dictionary = self._dictionaries[encoding]
            indices = _joined([dictionary.indices(run) for run in runs])
            header = bytes([dictionary.width]) + packed_header(len(indices))
            return [np.frombuffer(header, np.uint8), pack_bits(indices, dictionary.width)]
        values = _joined([self._values[run] for run in runs])
        if encoding == "PLAIN":
            return [_plain(values)]
        if encoding == "BYTE_STREAM_SPLIT":
            return list(values.view(np.uint8).reshape(-1, values.itemsize).T)
        options = {"use_dictionary": False, "column_encoding": encoding, "max_rows_per_page": len(values)}
        (page,) = bare_pages(flat_table(pa.array(values)), **options)
        return [np.frombuffer(page.body, np.uint8)]


def _fresh_bytes(size: int) -> ByteArray:
    return np.asarray(view(pa.allocate_buffer(size)))  # Arrow's pool saves the page faults


def _split_bytes(values: NDArray[Any], out: ByteArray) -> None:
    """Write the first byte of each value, then the second of each, and so on.

    numpy narrows integers three times as fast as it copies every fourth byte. So each stream is the lowest bytes
    of the integers that start at its own offset. The last of those would reach beyond the values.
    """
    width, data = values.itemsize, values.view(np.uint8)
    streams = out.reshape(width, len(values))
    for offset, stream in enumerate(streams if len(values) else ()):
        np.copyto(stream[:-1], data[offset : offset - width].view(f"<u{width}"), casting="unsafe")
        stream[-1] = data[offset - width]


def _plain(values: NDArray[Any]) -> ByteArray:
    if values.dtype == bool:
        return np.packbits(values, bitorder="little")
    return values.astype(plain_dtype(values.dtype), copy=False).view(np.uint8)


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _compressor(choice: Choice) -> zstandard.ZstdCompressor:
    if choice.few_matches:
        return zstandard.ZstdCompressor(compression_params=_FEW_MATCHES)
    return zstandard.ZstdCompressor(choice.level or 1)
