"""Asking whether a value is of a library's kind, without the cost of importing a library that nobody uses."""

import sys
from importlib import import_module
from typing import Any


def if_imported(name: str) -> Any:
    """Return a module, or None. pyarrow may be importing pandas on another thread, and this waits for that."""
    return import_module(name) if name in sys.modules else None
