"""What the sources of input files and of media files share: files in groups that each make a chunk."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from shardmill.inputs.discovery import Input
from shardmill.metadata.records import Record
from shardmill.names import MAX_SHARDS
from shardmill.runtime.caching import cached_property
from shardmill.sources.grouping import Finished, input_key, pack_keys, regroup

_SHARDS_A_CHUNK = 8  # in input bytes; every chunk ends in one shard that is not full


class FileGroups(Record):
    """Files as they were listed, by the number of their chunk."""

    groups: dict[int, tuple[Input, ...]]
    shard_size: int

    @property
    def chunks(self) -> Sequence[int]:
        return list(self.groups)

    @property
    def files(self) -> list[Input]:
        return [file for group in self.groups.values() for file in group]

    @cached_property
    def roots(self) -> Sequence[Path]:
        local = {(file.root_number, file.root) for file in self.files if file.stamp}
        return [Path(root) for _, root in sorted(local)]

    def inputs(self, chunk: int) -> str:
        return pack_keys(map(file_key, self.groups[chunk]))

    def weight(self, chunk: int) -> int:
        return sum(file.size for file in self.groups[chunk])

    def regrouped(self, finished: Finished) -> Self:
        files = {file_key(file): file for file in self.files}
        groups = regroup(files, finished, partial(_by_size, shard_size=self.shard_size))
        return self.model_copy(update={"groups": groups})


def file_key(file: Input) -> int:
    """A repo's revision is left out, since it changes with every other file too."""
    return input_key(repr((file.known_as, file.size, file.version, file.split, file.keys, file.label)))


def grouped(files: Sequence[Input], shard_size: int) -> dict[int, tuple[Input, ...]]:
    return dict(enumerate(map(tuple, _by_size(files, shard_size))))


def _by_size(files: Sequence[Input], shard_size: int) -> Iterator[list[Input]]:
    target = max(_SHARDS_A_CHUNK * shard_size, 2 * sum(file.size for file in files) // MAX_SHARDS)
    group: list[Input] = []
    size = 0
    for file in files:
        group.append(file)
        size += file.size
        if size >= target:
            yield group
            group, size = [], 0
    if group:
        yield group
