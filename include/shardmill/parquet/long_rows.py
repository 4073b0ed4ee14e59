"""Dense tensors whose rows are each too long for a page.

pyarrow holds a whole row's levels and widened values at once, many times the size of a row of bytes. But a version 1
page may end in the middle of a row, as long as its column has no page index. So such rows are cut into pages of equal
length, whose levels are worked out here.
"""

import math

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
_MAX_ROW_VALUES = 1 << 24  # pyarrow ends a flat row group at 2**26 values, which a group and one more row must fit
_GROUP = 8  # bit-packed levels come in groups of so many


def has_long_rows(shape: Shape) -> bool:
    """Whether rows of this shape are spread over several pages."""
    return math.prod(shape) > _MAX_ROW_VALUES


def levels_from(shape: Shape, start: int, count: int) -> bytes:
    """Return the levels of a page with `count` values from position `start` of a column, each kind after its length."""
    depth = len(shape)
    repetition = np.full(count, depth, np.uint8)
    for level in reversed(range(depth)):  # a value that starts an item of an outer list has that list's level
        item_values = math.prod(shape[level:])
        repetition[-start % item_values :: item_values] = level
    fully_defined = 2 * depth + 1  # each list could be null or empty, and the value null
    kinds = [_bit_packed(repetition, depth.bit_length()), _varint(count << 1) + bytes([fully_defined])]
    return b"".join(len(encoded).to_bytes(4, "little") + encoded for encoded in kinds)


def _bit_packed(levels: NDArray[np.uint8], width: int) -> bytes:
    """Encode levels as one bit-packed run, and leave their regularity to the page's compression."""
    groups = math.ceil(len(levels) / _GROUP)
    bits = np.zeros((groups * _GROUP, width), np.uint8)
    for bit in range(width):
        bits[: len(levels), bit] = (levels >> bit) & 1
    return _varint(groups << 1 | 1) + np.packbits(bits, bitorder="little").tobytes()


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
