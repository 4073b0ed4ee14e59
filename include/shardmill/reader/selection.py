"""The rows that match a filter, found before an epoch begins so that its shares and its states stay arithmetic."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.parquet.decoding import BATCH_BYTES
from shardmill.reader.filters import Filter
from shardmill.reader.index import Index, RowGroup
from shardmill.reader.training.positions import Indices
from shardmill.runtime.threads import each, ordered_map

_THREADS = 8


class Selection:
    """One bit for each row of every group that has a match."""

    def __init__(self, index: Index, matcher: Filter) -> None:
        candidates = each(lambda file: matcher.groups_of(file, index), index.files(matcher.may_match))
        groups = [group for found in candidates for group in found if group.rows]
        matches = ordered_map(lambda group: _matches(index, group, matcher), groups, _THREADS)
        self._bits = {group: bits for group, bits in zip(groups, matches, strict=True) if bits.any()}
        self.groups = list(self._bits)
        self.num_rows = sum(self.count(group, range(group.rows)) for group in self.groups)
        digest = xxhash.xxh3_64()
        for group, bits in self._bits.items():
            digest.update(f"{group.file.path}:{group.number}".encode() + bits.tobytes())
        self.digest = digest.hexdigest()  # by which a state knows that it is resumed with the same rows

    def count(self, group: RowGroup, span: range) -> int:
        return int(np.count_nonzero(self._mask(group, span)))

    def rows(self, group: RowGroup, span: range) -> Indices:
        return np.flatnonzero(self._mask(group, span)) + span.start

    def _mask(self, group: RowGroup, span: range) -> NDArray[np.uint8]:
        first_byte, bits_before = divmod(span.start, 8)
        return np.unpackbits(self._bits[group][first_byte:], count=bits_before + len(span))[bits_before:]


def _matches(index: Index, group: RowGroup, matcher: Filter) -> NDArray[np.uint8]:
    tables = index.tables(group, index.select(matcher.columns), BATCH_BYTES)
    return np.packbits(np.concatenate([matcher.matches(table) for table in tables]))
