"""Saving the page faults of numpy's temporary arrays."""

from functools import cache

_LARGEST_TEMPORARY = 8_000_000


@cache
def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks of a few MB for the next array, in place of returning each to the kernel.

    It raises its threshold for that to the largest block that the process has freed: see M_MMAP_THRESHOLD in
    mallopt(3). So this does no more than any freed array of this size would.
    """
    bytes(_LARGEST_TEMPORARY)
