"""WebDataset tars, in which neighbouring files that share a name up to its first dot make one row."""

import io
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from shardmill.convert.batches import tables_of
from shardmill.inputs.file_names import media_of
from shardmill.inputs.formats.base import InputFormat
from shardmill.metadata.features import MEDIA, with_feature
from shardmill.names import MAX_ROW_BYTES

TarSample = dict[str, bytes]  # by what follows the first dot in each file's name

_KEY = "__key__"
_BATCH_BYTES = 32_000_000
_BATCH_ROWS = 8192
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript", "json")


class WebDatasetFormat(InputFormat):
    parse_errors = (tarfile.TarError,)

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[Any]:
        keys: list[str] = []
        samples: list[TarSample] = []
        size = 0
        for key, sample in _samples(stream):
            keys.append(key)
            samples.append(sample)
            size += sum(map(len, sample.values()))
            if size >= _BATCH_BYTES or len(samples) >= _BATCH_ROWS:
                yield self._table(keys, samples)
                keys, samples, size = [], [], 0
        if samples:
            yield self._table(keys, samples)

    def _table(self, keys: list[str], samples: list[TarSample]) -> pa.Table:
        table = pa.table({_KEY: keys})
        for column in dict.fromkeys(column for sample in samples for column in sample):
            values = [sample.get(column) for sample in samples]
            try:
                array = self._decoded(column, keys, values)
            except ValueError as error:
                raise ValueError(f"one of its .{column} files is not what that ending promises ({error})") from None
            media = media_of(f"file.{column}")
            field = pa.field(column, array.type)
            table = table.append_column(with_feature(field, {"dtype": media}) if media else field, array)
        return table

    def _decoded(self, column: str, keys: list[str], values: list[bytes | None]) -> pa.Array | pa.ChunkedArray:
        """As in the WebDataset library, the last part of a file's name says how it is read. Any other stays bytes."""
        ending = column.rpartition(".")[2].lower()
        if media_of(f"file.{ending}"):
            names = (f"{key.rpartition('/')[2]}.{column}" for key in keys)
            files = zip(names, values, strict=True)
            return pa.array([None if data is None else {"bytes": data, "path": name} for name, data in files], MEDIA)
        if ending in _INTEGERS:
            return pa.array([None if data is None else int(data) for data in values], pa.int64())
        if ending == "npy":
            arrays = [None if data is None else np.load(io.BytesIO(data), allow_pickle=False) for data in values]
            return pa.concat_tables(tables_of({column: arrays}, self.columns))[column]
        array = pa.array(values, pa.binary())
        return array.cast(pa.string()) if ending in _TEXTS else array


def _samples(stream: BinaryIO) -> Iterator[tuple[str, TarSample]]:
    current, sample = "", TarSample()
    finished: set[str] = set()
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        for member in archive:
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            stem, _, column = name.partition(".")
            if member.islnk() or member.issym():
                raise ValueError(f"{member.name} is a link. Make the tar again with --dereference --hard-dereference.")
            content = archive.extractfile(member)
            if content is None or not stem or not column:  # a folder, a hidden file, or one such as LICENSE
                continue
            key = folder + slash + stem
            if key != current and sample:
                yield current, sample
                finished.add(current)
                sample = {}
            if key in finished or column in sample:
                raise ValueError(
                    f"the files of {key} are repeated, or not next to each other. Make the tar again with --sort=name."
                )
            if member.size + sum(map(len, sample.values())) > MAX_ROW_BYTES:
                raise ValueError(f"the files of {key} take more than 1 GB, which is the limit for a row.")
            current, sample[column] = key, content.read()
    if sample:
        yield current, sample


class _StrictHeader(tarfile.TarInfo):
    """Left to itself, `tarfile` takes a header that is cut short or damaged for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]  # the true end
            raise
        except tarfile.HeaderError as error:
            raise ValueError(f"it is cut short or damaged ({error}).") from None
