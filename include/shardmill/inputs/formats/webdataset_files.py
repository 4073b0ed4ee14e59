"""WebDataset tars, in which neighbouring files that share a name up to its first dot make one row."""

import io
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.convert.batches import tables_of
from shardmill.inputs.file_names import is_bookkeeping, matcher, media_of
from shardmill.inputs.formats.base import InputFormat
from shardmill.metadata.features import MEDIA, with_feature
from shardmill.names import MAX_ROW_BYTES
from shardmill.runtime.units import list_some
from shardmill.spec import Column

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
        seen: set[str] = set()
        for key, sample in _samples(stream, matcher(self.options.exclude)):
            if all(is_bookkeeping(f"{key.rpartition('/')[2]}.{column}") for column in sample):
                continue
            self._check_key(key, sample, seen)
            keys.append(key)
            samples.append(sample)
            size += sum(map(len, sample.values()))
            if size >= _BATCH_BYTES or len(samples) >= _BATCH_ROWS:
                yield self._table(keys, samples)
                keys, samples, size = [], [], 0
        if samples:
            yield self._table(keys, samples)

    def _check_key(self, key: str, sample: TarSample, seen: set[str]) -> None:
        """Files such as "take 2.0.wav" and "take 2.1.wav" would make one row, with columns that no other row has."""
        is_apart = seen and seen.isdisjoint(sample) and self.columns.keys().isdisjoint(sample)
        if is_apart and any("." in column for column in (*seen, *sample)):
            raise ValueError(
                f"a row's key ends at the first dot, so {key} has the columns {list_some(list(sample))}, and earlier "
                f"rows have {list_some(sorted(seen))}. Rename the files or, if that is meant, declare those columns."
            )
        seen.update(sample)

    def _table(self, keys: list[str], samples: list[TarSample]) -> pa.Table:
        table = pa.table({_KEY: keys})
        for column in dict.fromkeys(column for sample in samples for column in sample):
            values = [sample.get(column) for sample in samples]
            try:
                array = self._decoded(column, keys, values)
            except ValueError as error:
                raise ValueError(
                    f"one of its .{column} files is not what that ending promises ({error}). Correct it, or declare "
                    "the column as `string` or `binary`."
                ) from None
            media = array.type == MEDIA and media_of(f"file.{column}")
            field = pa.field(column, array.type)
            table = table.append_column(with_feature(field, {"dtype": media}) if media else field, array)
        return table

    def _decoded(self, column: str, keys: list[str], values: list[bytes | None]) -> pa.Array | pa.ChunkedArray:
        """Unless its type is declared, the last part of a file's name says how it is read, as in WebDataset."""
        ending = column.rpartition(".")[2]
        declared = self.columns.get(column, Column()).dtype
        if declared == "binary":
            return pa.array(values, pa.binary())
        if declared in ("image", "audio") or media_of(f"file.{ending}"):
            names = (f"{key.rpartition('/')[2]}.{column}" for key in keys)
            files = zip(names, values, strict=True)
            return pa.array([None if data is None else {"bytes": data, "path": name} for name, data in files], MEDIA)
        if ending == "npy":
            arrays = [None if data is None else np.load(io.BytesIO(data), allow_pickle=False) for data in values]
            return pa.concat_tables(tables_of({column: arrays}, self.columns))[column]
        if not (declared or ending in _INTEGERS or ending in _TEXTS):
            return pa.array(values, pa.binary())
        texts = pa.array(values, pa.binary()).cast(pa.string())
        if declared == "string" or not (declared or ending in _INTEGERS):
            return texts
        texts = pc.utf8_trim_whitespace(texts)  # any other declared type is parsed from these later
        return texts if declared else texts.cast(pa.int64())


def _samples(stream: BinaryIO, is_excluded: Callable[[str], bool]) -> Iterator[tuple[str, TarSample]]:
    current, sample = "", TarSample()
    finished: set[str] = set()
    with tarfile.open(fileobj=stream, mode="r|*", tarinfo=_StrictHeader) as archive:
        for member in archive:
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            stem, _, column = name.partition(".")
            if member.islnk() or member.issym():
                raise ValueError(f"{member.name} is a link. Make the tar again with --dereference --hard-dereference.")
            content = archive.extractfile(member)
            if content is None or not stem:  # a folder, or a hidden file
                continue
            if not column and (is_bookkeeping(name) or is_excluded(folder + slash + name)):
                continue
            if not column:
                raise ValueError(f"{member.name} has no ending to name its column. Leave it out with `exclude`.")
            key, column = folder + slash + stem, column.lower()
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
    while stream.read(_BATCH_BYTES):  # a compressed file ends in its checksum
        pass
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
