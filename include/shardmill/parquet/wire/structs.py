"""The parts of Parquet's footer, page index and page headers that shardmill reads or changes.

Field names and ids are those of parquet.thrift, the format's definition.
"""

from dataclasses import dataclass
from typing import Annotated

from shardmill.parquet.wire.thrift import BINARY, I32, I64, Field, ListOf, Struct

RLE = 3  # the encoding of repetition and definition levels
ENCODINGS = {"PLAIN": 0, "DELTA_BINARY_PACKED": 5, "RLE_DICTIONARY": 8, "BYTE_STREAM_SPLIT": 9}
DATA_PAGE = 0  # types of page
DICTIONARY_PAGE = 2
INT96 = 3  # physical types
FIXED_LEN_BYTE_ARRAY = 7


@dataclass(kw_only=True)
class ValuesHeader(Struct):
    """What a DataPageHeader and a DictionaryPageHeader both start with."""

    num_values: Annotated[int, Field(1, I32)]
    encoding: Annotated[int, Field(2, I32)]


@dataclass(kw_only=True)
class DataPageHeader(ValuesHeader):
    """That of a version 1 data page."""

    definition_level_encoding: Annotated[int, Field(3, I32)] = RLE
    repetition_level_encoding: Annotated[int, Field(4, I32)] = RLE


@dataclass(kw_only=True)
class PageHeader(Struct):
    """What stands before each page. The sizes leave out the header itself."""

    type: Annotated[int, Field(1, I32)]
    uncompressed_page_size: Annotated[int, Field(2, I32)]
    compressed_page_size: Annotated[int, Field(3, I32)]
    crc: Annotated[int | None, Field(4, I32)] = None
    data_page_header: Annotated[DataPageHeader | None, Field(5, DataPageHeader)] = None
    dictionary_page_header: Annotated[ValuesHeader | None, Field(7, ValuesHeader)] = None


@dataclass(kw_only=True)
class PageLocation(Struct):
    """Where a data page lies in the file. The size includes its header."""

    offset: Annotated[int, Field(1, I64)]
    compressed_page_size: Annotated[int, Field(2, I32)]
    first_row_index: Annotated[int, Field(3, I64)]


@dataclass(kw_only=True)
class OffsetIndex(Struct):
    """The half of a column's page index that locates its pages. The other half, with their bounds, has no offsets."""

    page_locations: Annotated[list[PageLocation], Field(1, ListOf(PageLocation))]


@dataclass(kw_only=True)
class KeyValue(Struct):
    """One entry of the metadata that a writer may add."""

    key: Annotated[bytes, Field(1, BINARY)]
    value: Annotated[bytes | None, Field(2, BINARY)] = None


@dataclass(kw_only=True)
class Statistics(Struct):
    """A column's bounds, which pass through, and its nulls."""

    null_count: Annotated[int | None, Field(3, I64)] = None


@dataclass(kw_only=True)
class ColumnMetaData(Struct):
    """The description of one leaf column in one row group. The sizes include the page headers."""

    type: Annotated[int, Field(1, I32)]
    encodings: Annotated[list[int], Field(2, ListOf(I32))]
    path_in_schema: Annotated[list[bytes], Field(3, ListOf(BINARY))]
    codec: Annotated[int, Field(4, I32)]
    num_values: Annotated[int, Field(5, I64)]
    total_uncompressed_size: Annotated[int, Field(6, I64)]
    total_compressed_size: Annotated[int, Field(7, I64)]
    key_value_metadata: Annotated[list[KeyValue] | None, Field(8, ListOf(KeyValue))] = None
    data_page_offset: Annotated[int, Field(9, I64)]
    dictionary_page_offset: Annotated[int | None, Field(11, I64)] = None
    statistics: Annotated[Statistics | None, Field(12, Statistics)] = None

    @property
    def span(self) -> tuple[int, int]:
        """Where its pages start, and their length."""
        start = self.data_page_offset if self.dictionary_page_offset is None else self.dictionary_page_offset
        return start, self.total_compressed_size


@dataclass(kw_only=True)
class ColumnChunk(Struct):
    """A leaf column's entry in a row group: its description, and where its page index lies."""

    file_offset: Annotated[int, Field(2, I64)] = 0  # required, but no longer used
    meta_data: Annotated[ColumnMetaData, Field(3, ColumnMetaData)]
    offset_index_offset: Annotated[int | None, Field(4, I64)] = None
    offset_index_length: Annotated[int | None, Field(5, I32)] = None
    column_index_offset: Annotated[int | None, Field(6, I64)] = None
    column_index_length: Annotated[int | None, Field(7, I32)] = None


@dataclass(kw_only=True)
class RowGroupMetaData(Struct):
    """A row group's entry in the footer, which parquet.thrift calls RowGroup."""

    columns: Annotated[list[ColumnChunk], Field(1, ListOf(ColumnChunk))]
    total_byte_size: Annotated[int, Field(2, I64)]  # uncompressed
    num_rows: Annotated[int, Field(3, I64)]
    file_offset: Annotated[int | None, Field(5, I64)] = None
    total_compressed_size: Annotated[int | None, Field(6, I64)] = None


@dataclass(kw_only=True)
class FileMetaData(Struct):
    """The footer. The schema is among the fields that pass through."""

    num_rows: Annotated[int, Field(3, I64)]
    row_groups: Annotated[list[RowGroupMetaData], Field(4, ListOf(RowGroupMetaData))]


@dataclass(kw_only=True)
class SchemaElement(Struct):
    """A node of the schema. Only a leaf has a physical type."""

    type: Annotated[int | None, Field(1, I32)] = None
    type_length: Annotated[int | None, Field(2, I32)] = None


@dataclass(kw_only=True)
class TypedFooter(FileMetaData):
    """The footer with its schema decoded too."""

    schema: Annotated[list[SchemaElement], Field(2, ListOf(SchemaElement))]
