"""Images, audio and other media, at any depth: paths become the files' bytes, in the form that `datasets` loads."""

import base64
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.arrow.nesting import RowOf
from shardmill.arrow.schemas import describe, quoted
from shardmill.arrow.selecting import take_rows
from shardmill.arrow.values import Sizes, null_mask
from shardmill.convert.media_paths import MediaPaths, extensions_of_content
from shardmill.errors import DataError, RowError
from shardmill.input_formats import MEDIA_EXTENSIONS, refuse_pointer
from shardmill.metadata.features import MEDIA, MEDIA_KINDS, Feature, kind_and_settings, leaves, map_marked
from shardmill.metadata.manifest import Embedded
from shardmill.names import MAX_ROW_BYTES, short_hash
from shardmill.storage.local_files import (
    FileVersion,
    LocalNames,
    absolute,
    file_clock,
    file_versions,
    remember_versions,
    seconds_until_settled,
    stamp_of,
    version_of_bytes,
)

_FOLDERS = r"(?s)^.*[/\\]"
_LOCAL_URL = re.compile(r"(?i)(^|::)(file|local)://|::(?!\w+://)")  # such as zip://a.png::/data/all.zip


class EmbeddedFiles:
    """Reads the files that one chunk embeds, and keeps the version of what it has read."""

    def __init__(self) -> None:
        self._versions: dict[Path, str] = {}
        self._settled: dict[str, FileVersion] = {}  # those that the next run need not read
        self._items: set[Path] = set()
        self._generator_began: int | None = None

    def begin_generator(self, items: Iterable[str]) -> None:
        """Leave out the chunk's items, which its recipe has, and files written from now on, which are its output."""
        self._items = set(map(absolute, items))
        self._generator_began = file_clock()

    def read(self, file: Path) -> bytes:
        path = absolute(file)
        with file.open("rb") as stream:
            before = os.fstat(stream.fileno())
            is_settled = not seconds_until_settled(before)
            content = stream.read()
            stamp = stamp_of(os.fstat(stream.fileno()))
        is_output = self._generator_began is not None and self._generator_began <= before.st_ctime_ns
        if is_output or path in self._items:
            return content
        version = version_of_bytes(content)
        self._versions.setdefault(path, version)
        if is_settled and stamp == stamp_of(before):
            self._settled[str(path)] = FileVersion(version, stamp)
        return content

    def record(self, names: LocalNames) -> Embedded | None:
        """Return what the chunk's receipt is to say of the files, if there were any."""
        if not self._versions:
            return None
        remember_versions(self._settled)
        packed = zlib.compress(json.dumps(list(map(names.name_of, self._versions))).encode())
        return Embedded(names=base64.b64encode(packed).decode(), digest=short_hash(list(self._versions.values())))


def are_unchanged(embedded: Embedded, names: LocalNames) -> bool:
    """Whether all the files are still there, with the content that was embedded."""
    files = [names.find(name) for name in json.loads(zlib.decompress(base64.b64decode(embedded.names)))]
    paths = [str(absolute(file)) for file in files if file]
    versions = file_versions(paths)
    return embedded.digest == short_hash([versions[path].version for path in paths if path in versions])


def has_media(feature: Feature | None) -> bool:
    """Whether a feature marks media at any depth."""
    return any(kind_and_settings(leaf)[0] in MEDIA_KINDS for _, leaf in leaves(feature))


class MediaColumn:
    """Embeds the files that one column names.

    Where the user has said that the column holds media, every path must be a file. Where only the input's own features
    say so, they are trusted less: a file that is plainly not media is never read, and a URL stays a URL.
    """

    def __init__(self, name: str, feature: Feature, is_declared: bool, paths: MediaPaths, files: EmbeddedFiles) -> None:
        self.name = name
        self._feature = feature
        self._is_declared = is_declared
        self._paths = paths
        self._embedded_files = files
        self.has_urls = False  # among the values so far

    def file_sizes(self, array: pa.Array) -> Sizes:
        """Return the bytes that embedding will add to each row."""
        sizes = np.zeros(len(array), np.int64)

        def measure(leaf: Feature, values: pa.Array, row_of: RowOf) -> pa.Array:
            if self._holds_media(values, leaf):
                for index, file in self._files(self._as_media(values, row_of), row_of):
                    sizes[row_of(index)] += file.stat().st_size
            return values

        map_marked(array, self._feature, measure)
        if sizes.max(initial=0) > MAX_ROW_BYTES:
            raise RowError(
                int(sizes.argmax()),
                f"column {quoted(self.name)} names {sizes.max():,} bytes of files, but a row holds at most 1 GB. "
                "Cut them into parts, or declare the column as `string` to store only paths.",
            )
        return sizes

    def embed(self, array: pa.Array) -> pa.Array:
        """Return the column with each file's bytes, and only its own name: where it lay is nobody else's business."""
        return map_marked(array, self._feature, self._embed)

    def _embed(self, leaf: Feature, values: pa.Array, row_of: RowOf) -> pa.Array:
        if not self._holds_media(values, leaf):
            return values
        media = self._as_media(values, row_of)
        files = dict(self._files(media, row_of))
        data, paths = media.flatten()
        is_file = np.zeros(len(media), bool)
        is_file[list(files)] = True
        if files:
            contents = [self._read(file, row_of(index)) for index, file in files.items()]
            data = pc.replace_with_mask(data, is_file, pa.array(contents, pa.binary()))
        names = pc.replace_substring_regex(paths, _FOLDERS, "")
        if self._is_declared:
            return pa.StructArray.from_arrays([data, names], fields=list(MEDIA), mask=null_mask(data))
        paths = pc.if_else(data.is_valid(), names, paths)
        return pa.StructArray.from_arrays([data, paths], fields=list(MEDIA), mask=null_mask(media))

    def _holds_media(self, values: pa.Array, leaf: Feature) -> bool:
        if kind_and_settings(leaf)[0] not in MEDIA_KINDS:
            return False
        has_both_fields = types.is_struct(values.type) and values.type.num_fields == 2
        return self._is_declared or (has_both_fields and _is_media_struct(values.type))

    def _as_media(self, values: pa.Array, row_of: RowOf) -> pa.StructArray:
        """Return paths, bytes, or structs with either, as structs with both."""
        if values.type == MEDIA:
            return values
        if values.null_count == len(values):
            return pa.nulls(len(values), MEDIA)
        if _is_media_struct(values.type):
            given = dict(zip((field.name for field in values.type), values.flatten(), strict=True))
        elif types.is_string(values.type):
            given = {"path": values}
        elif types.is_binary(values.type) or types.is_fixed_size_binary(values.type):
            given = {"bytes": values}
        else:
            row = row_of(pc.index(values.is_valid(), True).as_py())
            found = describe(values.type)
            raise RowError(row, f"column {quoted(self.name)} takes paths or encoded bytes, found {found}.")
        children = [given.get(field.name, pa.nulls(len(values))).cast(field.type) for field in MEDIA]
        return pa.StructArray.from_arrays(children, fields=list(MEDIA), mask=null_mask(values))

    def _files(self, media: pa.StructArray, row_of: RowOf) -> Iterator[tuple[int, Path]]:
        """Yield the place and the file of each value that is to be embedded."""
        data, paths = media.flatten()
        places = pc.indices_nonzero(pc.and_(data.is_null(), paths.is_valid()))
        for index, path in zip(places.to_pylist(), take_rows(paths, places).to_pylist(), strict=True):
            if not self._is_declared and "://" in path and not _LOCAL_URL.search(path):
                self.has_urls = True
            else:
                yield index, self._file(path, row_of(index))

    def _file(self, path: str, row: int) -> Path:
        column = f"column {quoted(self.name)}"
        try:
            file = self._paths.file_at(path)
        except (DataError, OSError, ValueError) as error:
            raise RowError(row, f"{column} names {error}") from None
        if not _is_file(file):
            advice = "" if self._is_declared else " Put the file there, or save the input with its media embedded."
            raise RowError(row, f"{column} names {file}, which is not a file.{advice}")
        suffix = file.name.lower().removesuffix(".gz").rpartition(".")[2]
        if not (self._is_declared or suffix in MEDIA_EXTENSIONS or extensions_of_content(file)):
            advice = "To publish it, give it the suffix of its format."
            raise RowError(row, f"{column} names {file}, which does not look like media. {advice}")
        return file

    def _read(self, file: Path, row: int) -> bytes:
        try:
            content = self._embedded_files.read(file)
            refuse_pointer(file, content)
            return content
        except DataError as error:
            raise RowError(row, f"column {quoted(self.name)}: {error}") from None
        except OSError as error:
            message = f"column {quoted(self.name)} names {file}, which cannot be read: {error.strerror}."
            raise RowError(row, message) from None


def _is_media_struct(kind: pa.DataType) -> bool:
    allowed = {"bytes": (pa.binary(), pa.string(), pa.null()), "path": (pa.string(), pa.null())}
    return bool(types.is_struct(kind)) and all(field.type in allowed.get(field.name, ()) for field in kind)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name that is too long
        return False
