"""`show --html`: some rows of one night beside some of the night before."""

import mimetypes
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.nesting import InnerPath
from shardmill.arrow.schemas import is_any_list, tensor_parts
from shardmill.convert.hf_datasets import SavedFeatures
from shardmill.errors import SpecError
from shardmill.insight.latest import latest_partitions
from shardmill.insight.pages import cells
from shardmill.insight.pages.cells import Cell, Numbers, Scale
from shardmill.insight.preview import stored_schema, summary_of
from shardmill.metadata.features import Feature, kind_and_settings, leaves
from shardmill.names import unknown_name
from shardmill.reader.index import Index, View
from shardmill.reader.plain_index import PlainDataset, PlainIndex
from shardmill.reader.sampling import sample_rows
from shardmill.reader.shard_index import ShardIndex
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import counted

MOST_ROWS = 50  # of each night
# These keep the page under 5 MB, even if every character of its text has to be escaped.
_MOST_CELLS, _MOST_CHARACTERS, _MOST_MEDIA_BYTES = 1000, 250_000, 2_500_000
_LONGEST_TEXT = 2000
_BYTES_READ = 16_000_000  # for each night, decoded; but at least one piece
_ITEMS_SHOWN = 4  # of a list of texts, structs or media
_FEW_NUMBERS, _IDS_SHOWN = 8, 48  # are written out


class NightRows(NamedTuple):
    title: str
    split: str
    total: int
    rows: list[list[tuple[str, Cell]]]


@dataclass(frozen=True)
class RowsPage:
    nights: Sequence[NightRows] = ()
    scales: Sequence[Scale] = ()
    remark: str = ""
    colours = cells.COLOURS


class _Value(NamedTuple):
    """What becomes one cell: a column's value, or a part of that."""

    name: str
    scalar: pa.Scalar
    kind: str  # of its feature, such as "audio"
    labels: Sequence[str]
    tensor: Numbers | None  # if it is to be drawn
    file: tuple[bytes, str] | None  # its bytes and its path

    @property
    def sound_type(self) -> str | None:
        guessed = (self.file and mimetypes.guess_type(f"/{self.file[1]}")[0]) or ""
        return guessed if guessed.startswith("audio/") else "audio/wav" if self.file and self.kind == "audio" else None

    @property
    def shares(self) -> int:
        """Of the page's bytes for media. A picture can be made small, but a sound only short."""
        return 8 if self.sound_type else int(self.tensor is not None or self.file is not None)


def rows_page(source: Snapshot | PlainDataset, view: View, partition: str | None, count: int) -> RowsPage:
    if count > MOST_ROWS:
        raise SpecError(f"a page shows at most {MOST_ROWS} rows of each night, and --rows asks for {count:,}.")
    indexes = _indexes(source, view, partition)
    if not indexes:
        return RowsPage(remark="There are no rows.")
    in_a_row = _MOST_CELLS // (count * len(indexes))
    sampled = parallel_map(lambda index: _sample(index, count, in_a_row), indexes.values())
    values = [value for rows in sampled for row in rows for value in row]
    scales = _scales(values)
    shares = sum(value.shares for value in values)
    share_bytes = _MOST_MEDIA_BYTES // max(1, shares)
    longest = min(_LONGEST_TEXT, _MOST_CHARACTERS // max(1, len(values)))
    with np.errstate(all="ignore"):
        nights = [
            NightRows(
                title,
                view.split,
                index.num_rows,
                [[(one.name, _cell(one, scales, one.shares * share_bytes, longest)) for one in row] for row in rows],
            )
            for (title, index), rows in zip(indexes.items(), sampled, strict=True)
        ]
    is_cut = any(len(row) == in_a_row for rows in sampled for row in rows)
    remark = f"Each row shows its first {counted(in_a_row, 'value')}. With fewer --rows, it shows more." * is_cut
    return RowsPage(nights, list(scales.values()), remark)


def _indexes(source: Snapshot | PlainDataset, view: View, partition: str | None) -> dict[str, Index]:
    """Return them by their titles, the earlier night first."""
    if isinstance(source, PlainDataset):
        return {partition or "A sample": PlainIndex(source, replace(view, first=partition, last=partition))}
    if partition and partition not in source.head.partitions:
        raise SpecError(f"{source.location}: partition {unknown_name(partition, source.head.partitions)}")
    names = latest_partitions(Log(source), partition)[::-1]
    return {name: ShardIndex(source, replace(view, first=name, last=name)) for name in names}


def _sample(index: Index, count: int, in_a_row: int) -> list[list[_Value]]:
    if not index.num_rows:
        return []
    schema = index.select(index.schema.names[:in_a_row])
    pieces = min(count, max(1, int(_BYTES_READ / (index.mean_piece_rows * index.row_bytes))))
    table = sample_rows(index, schema, count, seed=0, fewest_pieces=pieces, rows_read=1)
    stored = stored_schema(index)
    saved = SavedFeatures(stored)
    features = {field.name: dict(leaves(saved.of(field, field.type))) for field in stored}

    def values_of(row: int) -> Iterator[_Value]:
        for name in table.column_names:
            yield from _values(name, table[name][row], features.get(name, {}), ())

    return [list(islice(values_of(row), in_a_row)) for row in range(len(table))]


def _values(name: str, scalar: pa.Scalar, features: Mapping[InnerPath, Feature], path: InnerPath) -> Iterator[_Value]:
    """Take structs and lists apart, down to files, tensors and single values."""
    leaf, shape = tensor_parts(scalar.type)
    kind, settings = kind_and_settings(features.get((*path, *[None] * len(shape)), {}))
    labels = [str(label) for label in settings.get("names", ())] if kind == "class_label" else []
    is_numeric = (types.is_integer(leaf) or types.is_floating(leaf)) and not labels
    if scalar.is_valid and types.is_struct(scalar.type) and _file_of(scalar) is None:
        for field, child in scalar.items():
            yield from _values(f"{name}.{field}", child, features, (*path, field))
    elif scalar.is_valid and shape and (types.is_struct(leaf) or types.is_binary(leaf)) and len(scalar):
        for number, item in enumerate(scalar.values[:_ITEMS_SHOWN]):
            yield from _values(f"{name}[{number} of {len(scalar)}]", item, features, (*path, None))
    else:
        yield _Value(name, scalar, kind, labels, _tensor_of(scalar) if is_numeric and shape else None, _file_of(scalar))


def _tensor_of(scalar: pa.Scalar) -> Numbers | None:
    """Return None for a ragged one, and for numbers that say more when written out, such as a few or token ids."""
    if not scalar.is_valid:
        return None
    numbers, shape = scalar.values, [len(scalar)]
    while is_any_list(numbers.type) and len(numbers):
        if numbers.null_count or len(numbers.value_lengths().unique()) > 1:
            return None
        shape.append(len(numbers[0]))
        numbers = numbers.flatten()
    are_ids = len(shape) == 1 and types.is_integer(numbers.type) and numbers.type != pa.int16()  # which is sound
    return None if are_ids or len(numbers) <= _FEW_NUMBERS else np.asarray(numbers).reshape(shape)


def _file_of(scalar: pa.Scalar) -> tuple[bytes, str] | None:
    """Return the bytes and the path of a file that a value holds."""
    if scalar.is_valid and types.is_binary(scalar.type):
        return scalar.as_py(), ""
    if scalar.is_valid and types.is_struct(scalar.type) and set(scalar) == {"bytes", "path"}:
        file = scalar.as_py()
        return (file["bytes"], str(file["path"] or "")) if isinstance(file["bytes"], bytes) else None
    return None


def _scales(values: Sequence[_Value]) -> dict[str, Scale]:
    tensors: dict[str, list[Numbers]] = defaultdict(list)
    for value in values:
        if value.tensor is not None and not cells.is_picture(value.tensor):
            tensors[value.name].append(value.tensor)
    scales = {}
    for name, own in tensors.items():
        finite = [numbers for one in own if len(numbers := one[np.isfinite(one)])]
        ends = [float(end) for numbers in finite for end in (numbers.min(), numbers.max())] or [0]
        scales[name] = Scale(name, min(ends), max(ends), any(one.squeeze().ndim > 1 for one in own))
    return scales


def _cell(value: _Value, scales: Mapping[str, Scale], most_bytes: int, longest: int) -> Cell:
    if (tensor := value.tensor) is not None:
        caption = str(summary_of(value.scalar)).strip("<>")
        if cells.is_picture(tensor):
            return cells.tensor_picture(tensor, caption, most_bytes)
        draw = cells.heat_map if tensor.squeeze().ndim > 1 else cells.curve
        return draw(tensor, scales[value.name], caption, most_bytes)
    if value.file:
        data, path = value.file
        if value.sound_type:
            return cells.sound(data, value.sound_type, most_bytes)
        caption = f"{counted(len(data), 'byte')}{', which are no picture that can be shown' * (value.kind == 'image')}"
        return cells.picture(data, most_bytes) or Cell("text", path[:longest], caption)
    text, caption = _text(value.scalar, value.labels)
    if len(text) > longest:
        return Cell("text", f"{text[:longest]}…", caption or counted(len(text), "character"))
    return Cell("text", text, caption)


def _text(scalar: pa.Scalar, labels: Sequence[str]) -> tuple[str, str]:
    """Return a value's text and its caption. So an empty text is never taken for a null, nor the word for one."""
    if not scalar.is_valid:
        return "", "null"
    if types.is_string(scalar.type):
        return scalar.as_py(), "" if scalar.as_py().strip() else "blank" if scalar.as_py() else "empty"
    if is_any_list(scalar.type):
        items = [_text(item, labels)[0] if item.is_valid else "null" for item in scalar.values[:_IDS_SHOWN]]
        rest = ["…"] * (len(scalar) > _IDS_SHOWN)
        return f"[{', '.join([*items, *rest])}]", counted(len(scalar), "item")
    summary = summary_of(scalar)
    if isinstance(summary, int) and 0 <= summary < len(labels):
        return labels[summary], ""
    return str(scalar.cast(pa.string()) if scalar.type == pa.float32() else summary), ""
