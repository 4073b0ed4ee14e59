"""Fetching just the byte ranges that a read needs, checking them, and decoding them."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.names import short_hash
from shardmill.parquet.decoding import Span, column_span, joined, leaves_of, refuse_if_null_tensor, rows_without_columns
from shardmill.parquet.page_ranges import NotByPagesError, PageRange, can_read_by_pages, decode_column
from shardmill.parquet.wire.splice import read_footer
from shardmill.reader.cache import Cache
from shardmill.reader.data_files import DataFile, Digests
from shardmill.runtime.caching import cached_property

_WORTH_PAGING = 1_000_000  # values or bytes of a column in one group; fewer are likely to be one page
_KEPT_PAGE_INDEXES = 1024
_FOOTER_MEMORY = 400_000_000


class PageIndex:
    """A shard's footer, parsed once for all its pieces, and the offset indexes of its columns."""

    def __init__(self, footer: bytes, read: Callable[[Span], pa.Buffer]) -> None:
        schema = pq.ParquetFile(pa.BufferReader(footer)).schema_arrow
        self.fields = {field.name: field for field in schema}
        self._leaves = leaves_of(schema)
        self._groups = read_footer(footer).row_groups
        self._read = read

    def pages(self, group: int, column: str, rows: range) -> list[PageRange]:
        """Return, for each leaf of a column, the pages that hold some rows of a group."""
        group_rows = self._groups[group].num_rows
        chunks = [self._groups[group].columns[leaf] for leaf in self._leaves[column]]
        size = sum(max(chunk.meta_data.num_values, chunk.meta_data.total_uncompressed_size) for chunk in chunks)
        if size < _WORTH_PAGING or not can_read_by_pages(
            self.fields[column], group_rows, chunks[0].meta_data.num_values
        ):
            raise NotByPagesError("the column is small, or of a type whose pages cannot be checked alone")
        ranges = []
        for chunk in chunks:
            if not chunk.offset_index_offset or not chunk.offset_index_length:
                raise NotByPagesError("the column has no page index")
            first, indexes = self._offset_indexes
            index = indexes[chunk.offset_index_offset - first :][: chunk.offset_index_length]
            ranges.append(PageRange.holding(rows, chunk, index, group_rows))
        return ranges

    @cached_property
    def _offset_indexes(self) -> tuple[int, bytes]:
        """Where the first starts, and the bytes of all. They lie together, and so take one request."""
        chunks = [chunk for group in self._groups for chunk in group.columns]
        start = min(filter(None, (chunk.offset_index_offset for chunk in chunks)))
        return start, bytes(self._read((start, sum(chunk.offset_index_length or 0 for chunk in chunks))))


class Fetcher:
    """Reads files through a cache, and remembers their footers."""

    def __init__(self, cache: Cache | None = None) -> None:
        self._cache = cache
        self._footers: dict[str, bytes] = {}
        self._remembered = 0
        self._page_indexes: dict[str, PageIndex] = {}

    def footer_bytes(self, file: DataFile) -> bytes:
        """Return the end of the file from its metadata on, as what pyarrow takes for a file without pages."""
        footer = self._footers.get(file.path)
        if footer is None:
            footer = file.fetch_footer(partial(_fetch, file))
            if self._remembered < _FOOTER_MEMORY:
                self._footers[file.path] = footer
                self._remembered += len(footer)
        return b"PAR1" + footer

    def footer(self, file: DataFile) -> pq.ParquetFile:
        with _blaming(file):
            return pq.ParquetFile(pa.BufferReader(self.footer_bytes(file)))

    def tables(
        self,
        file: DataFile,
        group: int,
        columns: Sequence[str],
        batch_bytes: int,
        decode_as: pq.FileMetaData | None = None,
    ) -> Iterator[pa.Table]:
        """Fetch a row group's columns, and decode them as they are stored. Absent columns are left out.

        `decode_as` is a footer that gives the same pages other types.
        """
        footer = self.footer(file)
        metadata = footer.metadata.row_group(group)
        leaves = leaves_of(footer.schema_arrow)
        present = [name for name in columns if name in leaves]
        if not present:
            yield rows_without_columns(metadata.num_rows)
            return
        spans = _column_spans(metadata, [leaf for name in present for leaf in leaves[name]])
        cache = None if file.storage.location.is_local else self._cache
        cached = {span: cache.get(short_hash(file.identity, span)) if cache else None for span in spans}
        digests = file.digests(metadata)
        fresh = {span: _fetch(file, span, digests) for span, data in cached.items() if data is None}

        with _blaming(file):
            source = _SparseFile(file.size, cached | fresh)
            parquet = pq.ParquetFile(
                source,
                metadata=footer.metadata if decode_as is None else decode_as,
                pre_buffer=False,
                page_checksum_verification=not file.has_digests,
            )
            yield from file.decode(parquet, source.range, group, present, batch_bytes)
        if cache:
            for span, data in fresh.items():  # only what has decoded is worth keeping
                cache.put(short_hash(file.identity, span), data)

    def by_pages(self, file: DataFile, group: int, columns: Sequence[str], rows: range) -> dict[str, pa.Array]:
        """Return some rows of those of a shard's columns that are large, and can be read from just their pages."""
        index = self._page_index(file)
        found = {}
        for name in filter(index.fields.__contains__, columns):
            with suppress(NotByPagesError):  # the caller reads it whole
                found[name] = self._decode_pages(file, index.fields[name], index.pages(group, name, rows), rows)
        return found

    def _decode_pages(self, file: DataFile, field: pa.Field, leaves: Sequence[PageRange], rows: range) -> pa.Array:
        cache = None if file.storage.location.is_local else self._cache
        fresh: dict[Span, pa.Buffer] = {}

        def read(span: Span) -> pa.Buffer:
            # Pages have keys of their own, since a whole column in the cache counts as checked by its digest.
            data = cache.get(short_hash(file.identity, "pages", span)) if cache else None
            if data is None:
                data = fresh[span] = _fetch(file, span, {})
            return data

        column = decode_column(field, leaves, read, rows)
        if cache:
            for span, data in fresh.items():
                cache.put(short_hash(file.identity, "pages", span), data)
        return column

    def _page_index(self, file: DataFile) -> PageIndex:
        index = self._page_indexes.get(file.path)
        if index is None:
            index = PageIndex(self.footer_bytes(file), partial(_fetch, file, digests={}))
            if len(self._page_indexes) >= _KEPT_PAGE_INDEXES:
                self._page_indexes = {}
            self._page_indexes[file.path] = index
        return index


def _column_spans(group: pq.RowGroupMetaData, leaves: Sequence[int]) -> list[Span]:
    """Return the ranges that hold these leaf columns, with near neighbours joined."""
    return joined(column_span(group.column(leaf)) for leaf in leaves)


def _fetch(file: DataFile, span: Span, digests: Digests) -> pa.Buffer:
    """All that lies in the span is checked, wanted or not: another read may find it in the cache."""
    first, size = span
    if not size:
        return pa.py_buffer(b"")
    inside = {
        (start - first, length): digest for (start, length), digest in digests.items() if 0 <= start - first < size
    }
    for _ in range(2):  # once more, in case it was the transfer and not the file
        data = file.read(span)
        if len(data) == size and all(xxhash.xxh3_64_hexdigest(data.slice(*part)) == inside[part] for part in inside):
            return data
    raise file.damaged(f"the {size:,} bytes at {first:,} do not match their checksum")


@contextmanager
def _blaming(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        refuse_if_null_tensor(error)
        raise file.damaged(str(error).rstrip(".\n")) from None


class _SparseFile(io.RawIOBase):
    """A file of which only some ranges are at hand."""

    def __init__(self, size: int, ranges: dict[Span, pa.Buffer]) -> None:
        self._size, self._ranges, self._position = size, ranges, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> pa.Buffer:
        self._position += size
        return self.range(self._position - size, size)

    def range(self, start: int, size: int) -> pa.Buffer:
        for (first, length), data in self._ranges.items():
            if first <= start < first + length:
                found = data.slice(start - first, min(size, first + length - start))
                # For files from old writers pyarrow asks for a little more than a column, and does not use it.
                return found if len(found) == size else found.to_pybytes().ljust(size, b"\0")
        raise OSError(f"its footer points at byte {start:,}, outside its columns")
