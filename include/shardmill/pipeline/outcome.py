"""What a run or a push did."""

from shardmill.metadata.records import Record
from shardmill.repo.replacements import Replacement
from shardmill.runtime.units import counted, human_size


class Outcome(Record):
    """What a run or a push did. The sizes are the partition's, at the primary."""

    partition: str
    changed: bool
    rows: int
    shards: int
    raw_bytes: int
    stored_bytes: int
    ratio: float | None
    destinations: dict[str, str]
    snapshot: str | None = None  # None after a trial
    links: dict[str, str] = {}
    reused_chunks: int = 0
    warnings: tuple[str, ...] = ()
    replaced: tuple[Replacement, ...] = ()

    def __str__(self) -> str:
        if self.snapshot is None:
            verb = "Trial, nothing published:"
        else:
            verb = "Published" if self.changed else "Already published:"
        ratio = "" if self.ratio is None else f", ratio {self.ratio:.3f}"
        summary = (
            f"{verb} partition {self.partition}, {counted(self.rows, 'row')} in {counted(self.shards, 'shard')}, "
            f"{human_size(self.raw_bytes)} raw, {human_size(self.stored_bytes)} stored{ratio}."
        )
        return "\n".join([summary, *map(str, self.replaced)])
