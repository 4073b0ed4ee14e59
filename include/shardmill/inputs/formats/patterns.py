"""Regular expressions over blocks of bytes, by Arrow's RE2, which takes linear time and lets other threads run."""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Data: TypeAlias = bytes | memoryview | pa.Buffer


def contains(data: Data, pattern: str) -> bool:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    as_one_value = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])
    return bool(pc.match_substring_regex(as_one_value, pattern).true_count)


def matches_whole(data: Data, pattern: str) -> bool:
    return contains(data, f"^(?:{pattern})$")
