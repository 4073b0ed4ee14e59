"""A stream of batches brought to one schema that only ever grows."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.errors import DataError, RowError
from shardmill.metadata.features import feature_of, imported_feature, with_feature
from shardmill.metadata.manifest import Loss
from shardmill.sources import media
from shardmill.sources.batches import cuts, tables_of, with_exact_types
from shardmill.sources.columns import fits_float32, typed
from shardmill.sources.corrections import Corrections
from shardmill.spec import Column
from shardmill.tables import schemas
from shardmill.tables.plain import plain
from shardmill.tables.schemas import quoted
from shardmill.tables.shapes import shaped
from shardmill.tables.values import table_row_sizes

_MEDIA = ("image", "audio")


def unrounded(columns: Mapping[str, Column]) -> dict[str, Column]:
    """An input keeps its name however it is rounded, or pushing it again with other settings would double it."""
    return {name: column.model_copy(update={"keep_bits": None}) for name, column in columns.items()}


class Shaper:
    """Applies a spec's `columns` to batches, and remembers their schema and what rounding has cost."""

    def __init__(self, columns: Mapping[str, Column], grow: bool, corrections: Corrections) -> None:
        self.schema: pa.Schema | None = None
        self.losses: dict[str, Loss] = {}
        self.columns = columns
        self.grow = grow
        self.corrections = corrections
        self._fits_float32: dict[str, bool] = {}

    @property
    def fits_float32(self) -> tuple[str, ...]:
        """The undeclared float64 columns that would so far have lost nothing as float32."""
        return tuple(name for name, fits in self._fits_float32.items() if fits)

    def shape(
        self, batches: Iterable[Any], where: str, folder: Path, copy: bool, first_row: int = 0
    ) -> Iterator[pa.Table]:
        """`copy` is for a source that may refill its arrays while earlier rows are still being encoded."""
        rows = first_row
        for batch in batches:
            try:
                for piece in tables_of(batch, self.columns, self.corrections):
                    for part in self._cut_for_media(piece, folder):
                        yield self._shaped(part, folder, copy)
                        rows += len(part)
            except DataError as error:
                row = rows + error.row if isinstance(error, RowError) else rows
                raise DataError(f"{where}, row {row}: {error}") from None

    def finish(self, where: str) -> None:
        if self.schema is not None and (absent := self.columns.keys() - set(self.schema.names)):
            raise DataError(
                f"{where}: column {quoted(min(absent))} is declared under `columns`, but the rows have only "
                f"{', '.join(map(quoted, self.schema.names))}."
            )

    def _is_media(self, name: str) -> bool:
        return name in self.columns and self.columns[name].dtype in _MEDIA

    def _cut_for_media(self, table: pa.Table, folder: Path) -> Iterator[pa.Table]:
        for name, count in Counter(table.column_names).items():
            if count > 1 or not name:
                raise DataError(f"column {quoted(name)} appears twice." if name else "a column has no name.")
        extra = [media.file_sizes(name, table[name], folder) for name in table.column_names if self._is_media(name)]
        spans = cuts(sum(extra, table_row_sizes(table))) if extra else [(0, len(table))]
        return (table.slice(start, stop - start) for start, stop in spans)

    def _shaped(self, table: pa.Table, folder: Path, copy: bool) -> pa.Table:
        features = _saved_features(table.schema)
        table = with_exact_types(table, self.corrections)
        fields, arrays = [], []
        for source, column in zip(table.schema, table.columns, strict=True):
            name, array = source.name, plain(source, column, copy)
            declared = self.columns.get(name, Column())
            feature = None if declared.dtype else feature_of(source) or imported_feature(features.get(name))
            if self._is_media(name):
                array, feature = media.embedded(name, array, folder), {"dtype": declared.dtype}
            else:
                array, loss = typed(name, shaped(name, array, declared), declared)
                if loss:
                    self.losses[name] = loss | self.losses.get(name)
            if not declared.dtype and self._fits_float32.get(name, True) and array.null_count < len(array):
                self._fits_float32[name] = fits_float32(array)
            field = with_feature(pa.field(name, array.type), feature) if feature else pa.field(name, array.type)
            fields.append(field if declared.dtype else schemas.with_dtype_of(source, field))
            arrays.append(array)
        known = [] if self.schema is None else [self.schema]
        self.schema = schemas.unified([*known, pa.schema(fields)], "in this batch", self.grow)
        return schemas.conformed(pa.Table.from_arrays(arrays, schema=pa.schema(fields)), self.schema)


def _saved_features(schema: pa.Schema) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}
