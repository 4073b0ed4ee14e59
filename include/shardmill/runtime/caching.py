"""A cached property that is safe across a fork."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    def cached_property(method: Callable[[Any], Any]) -> functools.cached_property:
        """Before Python 3.12 all instances share a lock, which a loader's worker may inherit while it is held."""
        descriptor = functools.cached_property(method)
        descriptor.lock = nullcontext()
        return descriptor
