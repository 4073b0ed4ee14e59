"""The runs in which Parquet stores levels and dictionary indices: one number repeated, or many in a few bits each."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

ByteArray = NDArray[np.uint8]
_GROUP = 8  # packed numbers come in groups of so many, which take as many bytes as each number takes bits
_LENGTH_BYTES = 4


def repeated_run(number: int, count: int) -> bytes:
    """Encode a number below 256 that comes `count` times."""
    return _varint(count << 1) + bytes([number])


def packed_header(count: int) -> bytes:
    """Return what stands before the `pack_bits` bits of so many numbers."""
    return _varint(math.ceil(count / _GROUP) << 1 | 1)


def packed_run(numbers: NDArray[np.unsignedinteger[Any]], width: int) -> bytes:
    """Encode numbers in `width` bits each, and leave any regularity to the page's compression."""
    return packed_header(len(numbers)) + pack_bits(numbers, width).tobytes()


def pack_bits(numbers: NDArray[np.unsignedinteger[Any]], width: int) -> ByteArray:
    """Return numbers in `width` bits each, the lowest bit first, with zeros to fill the last group."""
    if len(numbers) % _GROUP:
        numbers = np.concatenate([numbers, np.zeros(-len(numbers) % _GROUP, numbers.dtype)])
    if width == 1:
        return np.packbits(numbers, bitorder="little")
    if width == 8 * numbers.itemsize:
        return numbers.view(np.uint8)
    words = np.zeros((len(numbers) // _GROUP, math.ceil(_GROUP * width / 64)), np.uint64)
    for place in range(_GROUP):
        word, shift = divmod(place * width, 64)
        bits = numbers[place::_GROUP].astype(np.uint64)
        words[:, word] |= bits << shift
        if shift + width > 64:
            words[:, word + 1] |= bits >> (64 - shift)
    return words.view(np.uint8)[:, :width].ravel()


def unpack_run(run: memoryview, count: int, width: int) -> ByteArray | None:
    """Undo `packed_run` for at most 8 bits. Return None if these bytes are anything else."""
    if (packed := packed_bytes(run, count, width)) is None:
        return None
    bits = np.unpackbits(packed, count=count * width, bitorder="little")
    numbers = bits[::width]
    for bit in range(1, width):
        numbers = numbers | bits[bit::width] << np.uint8(bit)
    return numbers


def zeros_in_run(run: memoryview, count: int, width: int) -> NDArray[np.intp] | None:
    """Return where `unpack_run` would give a 0. Of single bits, only the bytes that have one are unpacked."""
    if width > 1:
        numbers = unpack_run(run, count, width)
        return None if numbers is None else np.flatnonzero(numbers == 0)
    if (packed := packed_bytes(run, count, width)) is None:
        return None
    with_zeros = np.flatnonzero(packed != 0xFF)
    which, bit = np.divmod(np.flatnonzero(np.unpackbits(packed[with_zeros], bitorder="little") == 0), _GROUP)
    zeros = with_zeros[which] * _GROUP + bit
    return zeros[zeros < count]


def packed_bytes(run: memoryview, count: int, width: int) -> ByteArray | None:
    """Return the bits of a `packed_run`, or None if these bytes are anything else."""
    header = packed_header(count)
    if run[: len(header)] != header or len(run) != len(header) + math.ceil(count / _GROUP) * width:
        return None
    return np.frombuffer(run[len(header) :], np.uint8)


def with_lengths(*runs: bytes) -> bytes:
    """Join runs, each after its length, as a page starts with its repetition and its definition levels."""
    return b"".join(len(run).to_bytes(_LENGTH_BYTES, "little") + run for run in runs)


def split_levels(content: memoryview) -> tuple[memoryview, memoryview, memoryview]:
    """Return the repetition levels, the definition levels and the values of a nested column's page."""
    parts = []
    for _ in ("repetition", "definition"):
        end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        parts.append(content[_LENGTH_BYTES:end])
        content = content[end:]
    return parts[0], parts[1], content


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
