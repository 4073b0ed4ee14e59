"""A stream of batches brought to one schema that only ever grows.

That has three steps, so that a generator waits for the first alone. `take_in` makes a batch into Arrow's arrays. `cast`
does what touches every value, on any thread. `join` does what depends on the earlier rows, in their order.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.arrow.canonical import canonical_column
from shardmill.arrow.narrow_floats import NarrowFloat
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
from shardmill.convert.labels import check_same_labels, number_labels
from shardmill.convert.media import EmbeddedFiles, MediaColumn, has_media
from shardmill.convert.media_paths import MediaPaths
from shardmill.convert.ndarrays import as_numpy, is_on_gpu, is_plain_array, narrow_float_of, widen_bits
from shardmill.convert.pictures import with_pictures_encoded
from shardmill.convert.zones import in_stored_zones
from shardmill.errors import DataError, RowError
from shardmill.metadata.features import Feature, for_every_item, label_names, leaves, reduce_feature, with_feature
from shardmill.metadata.manifest import Loss
from shardmill.names import MAX_COLUMNS
from shardmill.parquet.decoding import count_leaves
from shardmill.spec import Column

_COPY_BYTES = 40_000_000  # at a time, since each stage of a run holds one such copy
_MEDIA = ("image", "audio")
_UNDECLARED = Column()


def without_rounding(columns: Mapping[str, Column]) -> dict[str, Column]:
    """An input keeps its name however it is rounded, or pushing it again with other settings would double it."""
    return {name: column.model_copy(update=dict.fromkeys(column.rounding)) for name, column in columns.items()}


@dataclass(frozen=True)
class TakenColumn:
    source: pa.Field  # as it was given
    values: pa.Array
    bits_of: NarrowFloat | None = None  # if the values are yet to be widened
    picture: Feature | None = None  # if it held PIL images
    loss: Loss | None = None
    fits_float32: bool | None = None  # None if that says nothing


@dataclass(frozen=True)
class Taken:
    """Some rows of a batch, which the source is free to change from now on."""

    columns: list[TakenColumn]
    saved: SavedFeatures
    paths: MediaPaths
    may_name_files: bool  # which only `join` reads, so the source must leave them until then
    where: str
    first_row: int
    nbytes: int


class Normalizer:
    """Applies a spec's `columns` to batches, and remembers their schema and what rounding has cost."""

    def __init__(self, columns: Mapping[str, Column], grow: bool, dataset_schema: pa.Schema | None = None) -> None:
        """`dataset_schema` has the columns of the dataset's other partitions, whose features the rows share."""
        self.schema: pa.Schema | None = None
        self.losses: dict[str, Loss] = {}
        self.inherited_losses: dict[str, Loss] = {}  # of earlier rounding, as far as the source finds that out
        self.columns = columns
        self.grow = grow
        self.dataset_schema = dataset_schema
        self.url_columns: set[str] = set()  # that name media by URL
        self.embedded_files = EmbeddedFiles()
        self.mark: Callable[[pa.Table], pa.Table] | None = None  # adds the features that a source knows of
        self._fits_float32: dict[str, bool] = {}
        # Labels come as names or as numbers, so they are read as whatever they are.
        self._columns_to_read = {
            name: Column(shape=column.shape) if column.dtype == "label" else column for name, column in columns.items()
        }

    @property
    def fits_float32(self) -> tuple[str, ...]:
        """The undeclared float64 columns that would so far have lost nothing as float32."""
        return tuple(name for name, fits in self._fits_float32.items() if fits)

    def normalize(self, batches: Iterable[Any], where: str, paths: MediaPaths) -> Iterator[pa.Table]:
        """Take all three steps on this thread."""
        for taken in self.take_in(batches, where, paths, copy=False):
            yield from self.join(self.cast(taken))

    def take_in(self, batches: Iterable[Any], where: str, paths: MediaPaths, copy: bool) -> Iterator[Taken]:
        """`copy` is for a source that may refill its arrays while earlier rows are still being encoded."""
        rows = 0
        for batch in batches:
            try:
                for part in batches_in(batch):
                    for schema, columns in self._slices(part, copy):
                        may_name_files = self._may_name_files(schema, columns)
                        size = sum(column.values.nbytes for column in columns)
                        yield Taken(columns, SavedFeatures(schema), paths, may_name_files, where, rows, size)
                        rows += len(columns[0].values) if columns else 0
            except DataError as error:
                raise _located(error, where, rows) from None

    def cast(self, taken: Taken) -> Taken:
        try:
            return replace(taken, columns=list(map(partial(self._cast, taken.saved), taken.columns)))
        except DataError as error:
            raise _located(error, taken.where, taken.first_row) from None

    def join(self, taken: Taken) -> Iterator[pa.Table]:
        rows = taken.first_row
        try:
            table, media = self._with_features(taken)
            for part in _embed_media(table, media):
                yield self._conform(part)
                rows += len(part)
        except DataError as error:
            raise _located(error, taken.where, rows) from None
        self.url_columns |= {column.name for column in media.values() if column.has_urls}

    def finish(self, where: str) -> None:
        if self.schema is not None and (absent := self.columns.keys() - set(self.schema.names)):
            raise DataError(
                f"{where}: column {quoted(min(absent))} is declared under `columns`, but the rows have only "
                f"{', '.join(map(quoted, self.schema.names))}."
            )

    def _slices(self, batch: Any, copy: bool) -> Iterator[tuple[pa.Schema, list[TakenColumn]]]:
        """Yield slices of a batch, each as the schema that it came with and its columns in their canonical types."""
        _check_width(_width(batch))
        batch, pictures = with_pictures_encoded(batch, self.columns)
        given = batch.items() if isinstance(batch, Mapping) else ()
        copied = {name for name, column in given if is_on_gpu(column)}
        plain = [(name, column) for name, column in given if is_plain_array(column) and not self.mark]
        bits = {name: narrow for name, column in plain if (narrow := narrow_float_of(column))}
        if bits:
            batch = {name: as_numpy(name, one, widen=False) if name in bits else one for name, one in batch.items()}
        for table in tables_of(batch, self._columns_to_read):
            _check_width(count_leaves(table.schema))
            _check_names(table.column_names)
            table = self.mark(table) if self.mark else table
            exact = with_exact_types(table)
            step = math.ceil(len(exact) / math.ceil(max(1, exact.nbytes) / _COPY_BYTES)) if copy else len(exact)
            for start in range(0, len(exact), step or 1):
                columns = []
                for source, column in zip(exact.schema, exact.slice(start, step).columns, strict=True):
                    values = canonical_column(source, column, copy and source.name not in copied)
                    columns.append(TakenColumn(source, values, bits.get(source.name), pictures.get(source.name)))
                yield table.schema, columns

    def _may_name_files(self, schema: pa.Schema, columns: list[TakenColumn]) -> bool:
        is_declared = any(column.dtype in _MEDIA for column in self.columns.values())
        return is_declared or bool(schema.metadata) or any(one.source.metadata or one.picture for one in columns)

    def _cast(self, saved: SavedFeatures, column: TakenColumn) -> TakenColumn:
        source, values = column.source, column.values
        name, declared = source.name, self.columns.get(source.name, _UNDECLARED)
        if column.bits_of:
            values = widen_bits(values, column.bits_of)
            source = pa.field(name, values.type, metadata=column.bits_of.mark)
        values = cast_to_shape(name, values, self._columns_to_read.get(name, _UNDECLARED))
        if self._label_names(source, saved) or declared.dtype in _MEDIA or column.picture:
            return TakenColumn(source, values, picture=column.picture)
        values, loss = cast_to_dtype(name, values, declared)
        is_as_given = not declared.dtype and not declared.rounding
        is_in_question = is_as_given and self._fits_float32.get(name, True) and values.null_count < len(values)
        return TakenColumn(source, values, loss=loss, fits_float32=fits_float32(values) if is_in_question else None)

    def _with_features(self, taken: Taken) -> tuple[pa.Table, dict[int, MediaColumn]]:
        """Return the table as it is declared, and by position the columns whose files are yet to be embedded."""
        fields, arrays, media, saved = [], [], {}, taken.saved
        for position, column in enumerate(taken.columns):
            source, array, name = column.source, column.values, column.source.name
            declared = self.columns.get(name, _UNDECLARED)
            feature: Feature | None
            if names := self._label_names(source, saved):
                array, feature = number_labels(name, array, names, saved.label_names(source))
            elif declared.dtype in _MEDIA:
                feature = for_every_item({"dtype": declared.dtype}, array.type)
            elif column.picture:
                feature = reduce_feature(column.picture, array.type)
            else:
                known = known_feature(name, self.dataset_schema, self.schema)
                check_same_labels(name, saved.label_names(source), known)
                array = in_stored_zones(array, self._earlier_type(name))
                feature = None if declared.dtype else self._own_feature(source, array.type, saved)
                check_whole_seconds(name, array, feature or known)
            if column.loss:
                self.losses[name] = column.loss | self.losses.get(name)
            if column.fits_float32 is not None:
                self._fits_float32[name] = column.fits_float32 and self._fits_float32.get(name, True)
            if feature and has_media(feature):
                is_declared = bool(declared.dtype or column.picture)
                media[position] = MediaColumn(name, feature, is_declared, taken.paths, self.embedded_files)
            field = with_feature(pa.field(name, array.type), feature) if feature else pa.field(name, array.type)
            narrow = NarrowFloat.marked_on(source)
            may_outgrow = narrow and narrow.is_float8 and declared.rounding  # the largest e4m3, 448, may become 512
            fields.append(field if declared.dtype or may_outgrow else schemas.with_dtype_of(source, field))
            arrays.append(array)
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields)), media

    def _label_names(self, source: pa.Field, saved: SavedFeatures) -> Sequence[str]:
        """Return the classes by which a column is to be numbered: those that are declared, or else the dataset's."""
        declared = self.columns.get(source.name, _UNDECLARED)
        if declared.names or declared.dtype in _MEDIA or saved.label_names(source):
            return declared.names or ()
        return self._names_in_dataset(source.name)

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


def _located(error: DataError, where: str, first_row: int) -> DataError:
    return DataError(f"{where}, row {first_row + (error.row if isinstance(error, RowError) else 0)}: {error}")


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
