"""How many cores this process may use. `OMP_NUM_THREADS` does not say: torchrun and many clusters set it to 1."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardmill.errors import SpecError

VARIABLE = "SHARDMILL_CORES"
_MOST = 16  # when encoding, each holds about four row groups' worth of memory


def cores(processes: int = 1) -> int:
    """Return how many threads each of so many processes should give to work that keeps a processor busy."""
    return max(1, min(_available() // processes, _MOST))


def _available() -> int:
    if given := os.environ.get(VARIABLE):
        if not given.isdecimal() or not int(given):
            raise SpecError(f"{VARIABLE} is a number of cores, at least 1, found {given!r}.")
        return int(given)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()  # noqa: TID251
    return min([allowed or 1, *cgroup_quotas(Path("/"))])


@cache
def cgroup_quotas(root: Path) -> list[int]:
    """Return the processor time, in cores, to which this process's control groups and those above them are limited."""
    quotas = []
    for folder in _cgroup_folders(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # of versions 2 and 1
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota.isdecimal():  # no limit is "max" or "-1"
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _cgroup_folders(root: Path) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            if not controllers or "cpu" in controllers.split(","):
                yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))
