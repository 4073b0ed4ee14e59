"""A stream of batches brought to one schema that only ever grows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.arrow.canonical import canonical_column
from shardmill.arrow.schemas import quoted
from shardmill.arrow.shapes import cast_to_shape
from shardmill.arrow.sizes import table_row_sizes
from shardmill.arrow.values import as_array
from shardmill.convert.batches import cuts, tables_of
from shardmill.convert.casts import cast_to_dtype, fits_float32, with_exact_types
from shardmill.convert.hf_datasets import (
    SavedFeatures,
    batches_in,
    check_whole_seconds,
    feature_to_store,
    known_feature,
)
from shardmill.convert.labels import check_same_labels, label_names, number_labels
from shardmill.convert.media import EmbeddedFiles, MediaColumn, has_media
from shardmill.convert.media_paths import MediaPaths
from shardmill.convert.pictures import with_pictures_encoded
from shardmill.convert.zones import in_stored_zones
from shardmill.errors import DataError, RowError
from shardmill.metadata.features import Feature, for_every_item, leaves, reduce_feature, with_feature
from shardmill.metadata.manifest import Loss
from shardmill.names import MAX_COLUMNS
from shardmill.parquet.decoding import count_leaves
from shardmill.runtime.allocation import reuse_freed_memory
from shardmill.spec import Column

_MEDIA = ("image", "audio")
_UNDECLARED = Column()


def without_rounding(columns: Mapping[str, Column]) -> dict[str, Column]:
    """An input keeps its name however it is rounded, or pushing it again with other settings would double it."""
    return {name: column.model_copy(update={"keep_bits": None}) for name, column in columns.items()}


class Normalizer:
    """Applies a spec's `columns` to batches, and remembers their schema and what rounding has cost."""

    def __init__(self, columns: Mapping[str, Column], grow: bool, dataset_schema: pa.Schema | None = None) -> None:
        """`dataset_schema` has the columns of the dataset's other partitions, whose features the rows share."""
        reuse_freed_memory()
        self.schema: pa.Schema | None = None
        self.losses: dict[str, Loss] = {}
        self.columns = columns
        self.grow = grow
        self.dataset_schema = dataset_schema
        self.url_columns: set[str] = set()  # that name media by URL
        self.embedded_files = EmbeddedFiles()
        self.mark: Callable[[pa.Table], pa.Table] = lambda table: table  # adds the features that a source knows of
        self._fits_float32: dict[str, bool] = {}
        # Labels come as names or as numbers, so they are read as whatever they are.
        self._columns_to_read = {
            name: Column(shape=column.shape) if column.dtype == "label" else column for name, column in columns.items()
        }

    @property
    def fits_float32(self) -> tuple[str, ...]:
        """The undeclared float64 columns that would so far have lost nothing as float32."""
        return tuple(name for name, fits in self._fits_float32.items() if fits)

    def normalize(
        self, batches: Iterable[Any], where: str, paths: MediaPaths, copy: bool, first_row: int = 0
    ) -> Iterator[pa.Table]:
        """`copy` is for a source that may refill its arrays while earlier rows are still being encoded."""
        rows = first_row
        for batch in batches:
            try:
                for table_slice, pictures in self._slices(batch):
                    table, media = self._convert(table_slice, pictures, paths, copy)
                    for part in _embed_media(table, media):
                        yield self._conform(part)
                        rows += len(part)
                    self.url_columns |= {column.name for column in media.values() if column.has_urls}
            except DataError as error:
                row = rows + error.row if isinstance(error, RowError) else rows
                raise DataError(f"{where}, row {row}: {error}") from None

    def finish(self, where: str) -> None:
        if self.schema is not None and (absent := self.columns.keys() - set(self.schema.names)):
            raise DataError(
                f"{where}: column {quoted(min(absent))} is declared under `columns`, but the rows have only "
                f"{', '.join(map(quoted, self.schema.names))}."
            )

    def _slices(self, batch: Any) -> Iterator[tuple[pa.Table, Mapping[str, Feature]]]:
        """Yield a batch as tables, each with the features of the columns that held PIL images."""
        for part in batches_in(batch):
            _check_width(_width(part))
            encoded, pictures = with_pictures_encoded(part, self.columns)
            for table_slice in tables_of(encoded, self._columns_to_read):
                yield table_slice, pictures

    def _convert(
        self, table: pa.Table, pictures: Mapping[str, Feature], paths: MediaPaths, copy: bool
    ) -> tuple[pa.Table, dict[int, MediaColumn]]:
        """Return the table as it is declared, and by position the columns whose files are yet to be embedded."""
        _check_width(count_leaves(table.schema))
        _check_names(table.column_names)
        table = self.mark(table)
        saved = SavedFeatures(table.schema)
        table = with_exact_types(table)
        fields, arrays, media = [], [], {}
        for position, (source, column) in enumerate(zip(table.schema, table.columns, strict=True)):
            name = source.name
            declared = self.columns.get(name, _UNDECLARED)
            array = cast_to_shape(
                name, canonical_column(source, column, copy), self._columns_to_read.get(name, _UNDECLARED)
            )
            feature: Feature | None
            if declared.names:
                array, feature = number_labels(name, array, declared.names, saved.label_names(source))
            elif declared.dtype in _MEDIA:
                feature = for_every_item({"dtype": declared.dtype}, array.type)
            elif not saved.label_names(source) and (names := self._names_in_dataset(name)):
                array, feature = number_labels(name, array, names, {})
            elif name in pictures:
                feature = reduce_feature(pictures[name], array.type)
            else:
                known = known_feature(name, self.dataset_schema, self.schema)
                check_same_labels(name, saved.label_names(source), known)
                array = in_stored_zones(self._cast(name, array, declared), self._earlier_type(name))
                feature = None if declared.dtype else self._own_feature(source, array.type, saved)
                check_whole_seconds(name, array, feature or known)
            if feature and has_media(feature):
                is_declared = bool(declared.dtype) or name in pictures
                media[position] = MediaColumn(name, feature, is_declared, paths, self.embedded_files)
            field = with_feature(pa.field(name, array.type), feature) if feature else pa.field(name, array.type)
            fields.append(field if declared.dtype else schemas.with_dtype_of(source, field))
            arrays.append(array)
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields)), media

    def _cast(self, name: str, array: pa.Array, declared: Column) -> pa.Array:
        array, loss = cast_to_dtype(name, array, declared)
        if loss:
            self.losses[name] = loss | self.losses.get(name)
        if not declared.dtype and self._fits_float32.get(name, True) and array.null_count < len(array):
            self._fits_float32[name] = fits_float32(array)
        return array

    def _names_in_dataset(self, name: str) -> list[str]:
        """Return the classes of a column that is a label in the dataset, or a list of labels."""
        found = label_names(known_feature(name, self.dataset_schema))
        return next((names for path, names in found.items() if not any(path)), [])

    def _earlier_type(self, name: str) -> pa.DataType | None:
        """Return the type that a column has in the dataset or, if that has no value there, in the rows so far."""
        kinds = (schemas.column_type(schema, name) for schema in (self.dataset_schema, self.schema))
        return next((kind for kind in kinds if kind and not pa.types.is_null(schemas.tensor_parts(kind)[0])), None)

    def _own_feature(self, source: pa.Field, kind: pa.DataType, saved: SavedFeatures) -> Feature | None:
        """Return the feature to store for a column that has no declared dtype."""
        feature = saved.of(source, kind)
        if feature is None:
            return None
        if self.columns.get(source.name, _UNDECLARED).shape and not any(leaves(feature)):
            return None  # it speaks only of lists, and the declared shape has the last word on those
        return feature_to_store(source.name, feature, self.dataset_schema, self.schema)

    def _conform(self, table: pa.Table) -> pa.Table:
        known = [] if self.schema is None else [self.schema]
        schema = schemas.unify([*known, table.schema], "in this batch", self.grow)
        if schema is not self.schema:
            _check_width(count_leaves(schema))
        self.schema = schema
        return table if table.schema.equals(schema, check_metadata=True) else schemas.conform(table, schema)


def _embed_media(table: pa.Table, media: Mapping[int, MediaColumn]) -> Iterator[pa.Table]:
    """Yield the table with its files embedded, in parts of a bounded size."""
    if not media:
        yield table
        return
    sizes = table_row_sizes(table)
    for position, column in media.items():
        sizes += column.file_sizes(as_array(table.column(position)))
    for start, stop in cuts(sizes):
        fields = list(table.schema)
        arrays = table.slice(start, stop - start).columns
        for position, column in media.items():
            arrays[position] = column.embed(as_array(arrays[position]))
            fields[position] = fields[position].with_type(arrays[position].type)
        yield pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _width(batch: Any) -> int:
    """Return how many columns a batch has, where that is known without converting it, and otherwise 0."""
    if isinstance(batch, Mapping):
        return len(batch)
    if isinstance(batch, np.ndarray):
        return len(batch.dtype.names or ())
    shape = getattr(batch, "shape", None)  # of a DataFrame, or an Arrow table or batch
    is_table = hasattr(type(batch), "columns") and isinstance(shape, tuple) and len(shape) == 2
    return int(batch.shape[1]) if is_table else 0


def _check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(
            f"there are {columns:,} columns, but a dataset holds at most {MAX_COLUMNS:,}, counting the fields of "
            "structs. Put the values that belong together in one column, as an array for each row."
        )


def _check_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1 or not name:
            raise DataError(f"column {quoted(name)} appears twice." if name else "a column has no name.")
