"""Which partition is last night's."""

from shardmill.repo.log import Log
from shardmill.spec.periods import period_of


def latest_partitions(log: Log, partition: str | None = None) -> list[str]:
    """Return a partition, by default the latest, and the one before it, as far as there are such.

    Periods go by their dates, and other names by when they first came. So a repair makes no partition the latest.
    """
    partitions = log.snapshot.head.partitions
    dated = sorted(filter(period_of, partitions))
    if dated and (partition is None or period_of(partition)):
        names = dated
    else:
        steps = list(log.steps(skip_damage=True))[::-1]
        arrived = dict.fromkeys([*(name for step in steps for name in step.partitions), *partitions])
        names = [name for name in arrived if name in partitions and not period_of(name)]
    end = names.index(partition) + 1 if partition else len(names)
    return names[:end][::-1][:2]
