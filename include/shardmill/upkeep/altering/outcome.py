"""What `alter` says afterwards."""

import json
from typing import Any

from shardmill.metadata.records import Record
from shardmill.runtime.units import counted, human_size


class Altered(Record):
    """What an `alter` did, or in a dry run would do."""

    snapshot: str | None  # None in a dry run
    changed: bool
    columns: dict[str, str]  # the type of each, afterwards
    partitions: int  # that it rewrites
    shards: int
    reused_shards: int = 0  # that an earlier attempt had finished
    bytes_read: int
    bytes_written: int  # in a dry run, an estimate
    left_out: int = 0  # rows that a deletion rule keeps out by the values that they were given
    lost_inputs: tuple[str, ...] = ()  # the columns that the function was given, and which are gone
    generator: tuple[str, ...] = ()  # what a generator must now give
    spec: dict[str, Any] = {}  # the keys of a spec that must change, each with its new value
    has_spec: bool = False  # or else those are for a spec of files
    undo: str | None = None  # a command
    timings: dict[str, float] = {}

    def __str__(self) -> str:
        if not self.shards:
            return (
                "Nothing to rewrite: the dataset has been altered so already. To compute a column anew, name it with "
                "--drop; to do that once more, change the function's file."
            )
        verb = "Altered" if self.snapshot else "Would alter"
        read, written = human_size(self.bytes_read), human_size(self.bytes_written)
        reused = f" {self.reused_shards:,} had been finished earlier." if self.reused_shards else ""
        lines = [
            f"{verb} {counted(self.shards, 'shard')} in {counted(self.partitions, 'partition')}: {read} read, "
            f"{'' if self.snapshot else 'about '}{written} written.{reused}",
            f"Columns: {', '.join(f'{name} {kind}' for name, kind in self.columns.items())}.",
        ]
        if self.left_out:
            lines.append(f"Left out {counted(self.left_out, 'row')} that the dataset has deleted.")
        if self.generator:
            lines.append(
                f"From then on, {'the' if self.has_spec else 'a'} generator must give {'; '.join(self.generator)}."
            )
        if self.spec:
            lines.append("Set these keys in the spec:" if self.has_spec else "Set these keys in a spec of files:")
            lines += [f"  {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in self.spec.items()]
        if self.lost_inputs:
            lines.append(
                f"If the function reads {', '.join(self.lost_inputs)}, later nights from files cannot be filled in. "
                "For that, keep it under another name, by --rename in place of --drop."
            )
        if self.spec.get("split_by", True) is None:
            lines.append(
                "The splits have lost their key. Name another in `split_by`, and run the next night with --replace."
            )
        return "\n".join(lines + ([f"To undo: `{self.undo}`"] if self.undo else []))
