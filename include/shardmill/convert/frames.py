"""The columns of pandas and Polars DataFrames. Neither library is imported unless the user has."""

import sys
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.schemas import quoted
from shardmill.arrow.shapes import REFUSALS
from shardmill.convert.ndarrays import if_imported
from shardmill.convert.python_values import from_array, from_list
from shardmill.errors import DataError, RowError
from shardmill.spec import Column


def is_frame(data: object) -> bool:
    return any(kind.__name__ == "DataFrame" for kind in type(data).__mro__)


def is_pandas(data: object) -> bool:
    """Whether this is a frame or a series with pandas' interface, or one of pandas' own arrays or indexes."""
    pandas = if_imported("pandas")
    arrays = (pandas.Index, pandas.api.extensions.ExtensionArray) if pandas else ()
    return hasattr(data, "iloc") or isinstance(data, arrays)


def is_polars(data: object) -> bool:
    polars = if_imported("polars")
    return polars is not None and isinstance(data, polars.DataFrame | polars.Series)


def pandas_columns(frame: Any) -> dict[str, Any]:
    """Return the levels of the index that carry information, and then the columns."""
    columns = [(str(name), series) for name, series in frame.items()]
    named = [*_index_columns(frame, dict(columns)), *columns]
    for name, count in Counter(name for name, _ in named).items():
        if count > 1:
            raise DataError(f"column {quoted(name)} appears twice.")
    return dict(named)


def _index_columns(frame: Any, columns: dict[str, Any]) -> list[tuple[str, Any]]:
    kept = []
    for number, label in enumerate(frame.index.names):
        level = frame.index.get_level_values(number)
        if label is None:
            if level.inferred_type in ("integer", "empty"):  # row numbers, perhaps left by a filter or a shuffle
                continue
            name = "index" if frame.index.nlevels == 1 else f"level_{number}"
        elif str(label) not in columns:
            padded = (label, *[""] * (frame.columns.nlevels - 1))  # as `reset_index` names it under several headers
            kept.append((str(padded if len(padded) > 1 else label), _as_series(level)))
            continue
        elif level.equals(sys.modules["pandas"].Index(columns[str(label)])):  # as `set_index(drop=False)` leaves it
            continue
        else:
            name = str(label)
        while name in columns:
            name += "_index"
        kept.append((name, _as_series(level)))
    return kept


def pandas_values(name: str, series: Any) -> Any:
    """Return a series, an index or an extension array as an Arrow or a numpy array."""
    pandas = sys.modules["pandas"]
    if not hasattr(series, "iloc"):
        return _bare_values(name, series)
    if isinstance(series.dtype, pandas.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, pandas.CategoricalDtype):
        return _categorical(name, series.array)
    if series.dtype == object:
        # In a float column NaN is a value; among objects it is pandas' mark for a missing one.
        return np.where(series.isna(), None, series)
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    try:
        return pa.array(series)
    except REFUSALS as error:
        raise DataError(
            f"column {quoted(name)} is {series.dtype}, which Arrow cannot hold: {error}. Convert it with `astype`."
        ) from None


def _bare_values(name: str, values: Any) -> Any:
    """Return an index or an extension array through numpy, unless that would turn missing values into NaN."""
    if isinstance(values.dtype, np.dtype) or not values.isna().any():
        return np.asarray(values)
    return pandas_values(name, _as_series(values))


def _as_series(values: Any) -> Any:
    return sys.modules["pandas"].Series(values, dtype=values.dtype)


def _categorical(name: str, values: Any) -> pa.Array:
    if values.categories.dtype != object:
        categories = pandas_values(name, _as_series(values.categories))
        if isinstance(categories, np.ndarray):
            categories = from_array(name, categories)
    else:
        try:
            categories = from_list(name, list(values.categories), Column())
        except RowError as error:  # it counts categories, not rows
            raise DataError(str(error)) from None
    if isinstance(categories, pa.ChunkedArray):
        categories = categories.combine_chunks()
    return pa.DictionaryArray.from_arrays(pa.array(values.codes, mask=values.codes < 0), categories)


def polars_values(name: str, series: Any) -> Any:
    """Return a series as an Arrow array, or as a list if it holds Python objects."""
    polars = sys.modules["polars"]
    if series.dtype == polars.Object:  # Arrow would be given their addresses
        return series.to_list()
    exportable = _exportable(series.dtype)
    try:
        series = series if exportable == series.dtype else series.cast(exportable)
    except polars.exceptions.PolarsError:
        raise DataError(f"column {quoted(name)} holds an integer of over 38 digits. Cast it to `pl.String`.") from None
    try:
        return pa.chunked_array(series)
    except REFUSALS as error:
        raise DataError(
            f"column {quoted(name)} is {series.dtype}, which Arrow cannot hold: {error}. Convert it with `cast`."
        ) from None


def polars_metadata(series: Any) -> dict[bytes, bytes] | None:
    """Return the field metadata that names a series' extension type, which pyarrow may not know."""
    if not hasattr(series.dtype, "ext_name"):
        return None
    settings = series.dtype.ext_metadata() or ""
    return {b"ARROW:extension:name": series.dtype.ext_name().encode(), b"ARROW:extension:metadata": settings.encode()}


def _exportable(dtype: Any) -> Any:
    """Return a Polars dtype with decimals in place of 128-bit integers, which Arrow lacks."""
    polars = sys.modules["polars"]
    if str(dtype) in ("Int128", "UInt128"):
        return polars.Decimal(38, 0)
    if isinstance(dtype, polars.List):
        return polars.List(_exportable(dtype.inner))
    if isinstance(dtype, polars.Array):
        return polars.Array(_exportable(dtype.inner), dtype.size)
    if isinstance(dtype, polars.Struct):
        return polars.Struct({field.name: _exportable(field.dtype) for field in dtype.fields})
    return dtype
