"""bfloat16 and the kinds of float8, which Parquet lacks. They are stored as float32, under a mark that names them."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.arrow.schemas import DTYPE
from shardmill.arrow.selecting import look_up
from shardmill.runtime.caching import cached_property

Bits = NDArray[np.unsignedinteger[Any]]
_NAN_PAYLOAD = 0x3F


@dataclass(frozen=True)
class NarrowFloat:
    """Each of its values is a float32 whose lower half is zero."""

    name: str

    @staticmethod
    def named(dtype: object) -> "NarrowFloat | None":
        name = str(dtype).removeprefix("torch.")
        is_float8 = name.startswith("float8_") and hasattr(import_module("ml_dtypes"), name)
        return _one_of_each(name) if is_float8 or name == "bfloat16" else None

    @classmethod
    def marked_on(cls, field: pa.Field) -> "NarrowFloat | None":
        return cls.named((field.metadata or {}).get(DTYPE, b"").decode(errors="replace"))

    @property
    def mark(self) -> dict[bytes, bytes]:
        return {DTYPE: self.name.encode()}

    @property
    def is_float8(self) -> bool:
        return self.name != "bfloat16"

    @property
    def bits_dtype(self) -> str:
        return "uint8" if self.is_float8 else "uint16"

    def widen(self, bits: Bits, out: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        upper_halves = look_up(self._upper_halves, bits) if self.is_float8 else bits
        return np.asarray(np.left_shift(upper_halves, 16, out=out, dtype=np.uint32)).view(np.float32)

    def narrow(self, values: NDArray[np.float32]) -> Bits | None:
        """Undo `widen`. Return None if a value is not of this type, as after another program has changed it."""
        upper_halves = (values.view(np.uint32) >> 16).astype(np.uint16)
        bits: Bits = look_up(self._bits_of_upper_half, upper_halves) if self.is_float8 else upper_halves
        return bits if np.array_equal(self.widen(bits).view(np.uint32), values.view(np.uint32)) else None

    @cached_property
    def _upper_halves(self) -> NDArray[np.uint16]:
        """Of all 256 values of a float8. A cast makes its NaNs alike, so a payload tells which each was."""
        bits = np.arange(256, dtype=np.uint8)
        values = bits.view(getattr(import_module("ml_dtypes"), self.name)).astype(np.float32)
        return np.asarray(values.view(np.uint32) >> 16 | np.isnan(values) * (bits & _NAN_PAYLOAD), np.uint16)

    @cached_property
    def _bits_of_upper_half(self) -> NDArray[np.uint8]:
        bits = np.zeros(1 << 16, np.uint8)
        bits[self._upper_halves] = np.arange(256)
        return bits


_one_of_each = cache(NarrowFloat)  # so that its tables are made once
