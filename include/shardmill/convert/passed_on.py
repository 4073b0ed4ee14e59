"""The features of the columns that a generator passes on from the dataset that it reads.

A feature is metadata of a field, which an array, a list or a frame does not carry. Nor does a name show that the values
are still the same. So what the generator yields is compared with what it has just read.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.canonical import canonical_column
from shardmill.arrow.narrow_floats import NarrowFloat
from shardmill.arrow.row_sums import hash_rows
from shardmill.arrow.run_hashes import Hashes
from shardmill.arrow.schemas import DTYPE, FEATURE, is_any_list, quoted, tensor_parts
from shardmill.arrow.selecting import drop_nulls
from shardmill.arrow.values import as_array, list_items
from shardmill.convert.media import has_media
from shardmill.convert.normalizer import Normalizer
from shardmill.errors import DataError
from shardmill.metadata.features import Feature, feature_of, label_names, struct_fields, with_feature
from shardmill.metadata.manifest import Loss
from shardmill.runtime.caching import cached_property
from shardmill.runtime.units import list_some

StructPath = tuple[str, ...]  # a column's name, and then those of the fields of structs
Memory = tuple[object, ...]


@dataclass(frozen=True)
class _ColumnPart:
    """A column, or a field of a struct, since a generator may take structs apart and put them together."""

    path: StructPath
    values: pa.Array
    feature: Feature
    narrow: NarrowFloat | None = None  # that its field is marked as

    @cached_property
    def is_label(self) -> bool:
        return bool(label_names(self.feature))

    @cached_property
    def hashes(self) -> Hashes:
        return hash_rows(self.values)


class _Verdict(Enum):
    PASSED_ON = auto()
    CHANGED = auto()
    UNCLEAR = auto()


class _Read:
    """The latest rows that a generator has read of one part. Of their values, only those of labels are kept."""

    def __init__(self, part: _ColumnPart) -> None:
        self.path, self.kind, self.feature = part.path, part.values.type, part.feature
        self.is_label, self.narrow = part.is_label, part.narrow
        self.names = next(iter(label_names(part.feature).values()), [])
        self.first_row = 0
        self._hashes: list[Hashes] = []
        self._labels: list[pa.Array] = []  # while they are held, no other array can have their memory

    def add(self, part: _ColumnPart, forget: int) -> None:
        """Add a batch, and forget the oldest few."""
        self.first_row += sum(map(len, self._hashes[:forget]))
        self._hashes = [*self._hashes[forget:], part.hashes]
        self._labels = [*self._labels[forget:], part.values] if self.is_label else []
        vars(self).pop("rows", None)

    @cached_property
    def rows(self) -> "_HashedRows":
        return _HashedRows(np.concatenate(self._hashes))

    def shares_memory(self, values: pa.Array) -> bool:
        return _memory(values) in map(_memory, self._labels)

    def hash_as_read(self, values: pa.Array) -> Hashes | None:
        """Return the hashes that these values have in the part's type, unless they cannot be its values."""
        own, theirs = tensor_parts(values.type)[0], tensor_parts(self.kind)[0]
        if not (own == theirs or any(test(own) and test(theirs) for test in (types.is_integer, types.is_struct))):
            return None
        try:
            return hash_rows(values.cast(self.kind))
        except pa.ArrowException:
            return None


class _HashedRows:
    """The hashes of some rows, to look others up in."""

    def __init__(self, hashes: Hashes) -> None:
        self.hashes = hashes

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.hashes)

    def find(self, wanted: Hashes) -> tuple[np.ndarray, np.ndarray] | None:
        """Return a row that has each hash, and whether it is the only one; or None if some hash is in no row."""
        first = np.searchsorted(self.hashes, wanted, "left", self._order)
        end = np.searchsorted(self.hashes, wanted, "right", self._order)
        return (self._order[first], end - first == 1) if (end > first).all() else None


class PassedOn:
    """Watches what one call of a generator reads, and gives the columns that it passes on their features."""

    def __init__(self, normalizer: Normalizer, losses: Mapping[str, Loss]) -> None:
        """`losses` are those of the dataset that it reads, which such columns keep too."""
        self._normalizer = normalizer
        self._losses: dict[StructPath, Loss] = {(name,): loss for name, loss in losses.items()}
        self._declared = {name: column for name, column in normalizer.columns.items() if column.dtype}
        self._stored = {field.name: field for field in normalizer.dataset_schema or () if _has_values(field)}
        self._read: dict[StructPath, _Read] = {}
        self._given: dict[StructPath, Feature] = {}  # the label that each part was first yielded with, or `{}`
        self._rows_yielded = 0

    def watch(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Note each table that the generator reads. What it yields comes from those since its last yield but one."""
        read: dict[StructPath, _Read] = {}
        older = newer = 0  # batches that were read before the last yield, and since
        rows_yielded = self._rows_yielded
        for table in tables:
            if any(field.metadata or (field.name,) in self._losses for field in table.schema):
                forget = 0
                if rows_yielded != self._rows_yielded:
                    forget, older, newer, rows_yielded = older, newer, 0, self._rows_yielded
                for field, column in zip(table.schema, table.columns, strict=True):
                    for part in _parts_of(field, as_array(column)):
                        read.setdefault(part.path, _Read(part)).add(part, forget)
                newer += 1
                self._read = read
            yield table

    def mark(self, table: pa.Table) -> pa.Table:
        """Return a table that the generator has yielded, with the features that are true of its values."""
        if self._read:
            columns = [
                list(_parts_of(field, canonical_column(field, column, copy=False)))
                for field, column in zip(table.schema, table.columns, strict=True)
            ]
            yielded = {part.path: part for parts in columns for part in parts}
            for first, *_ in columns:
                self._note_loss(first, yielded)
            fields = [self._field(field, parts, yielded) for field, parts in zip(table.schema, columns, strict=True)]
            table = pa.Table.from_arrays(table.columns, schema=pa.schema(fields, table.schema.metadata))
        self._rows_yielded += len(table)
        return table

    def _note_loss(self, part: _ColumnPart, yielded: dict[StructPath, _ColumnPart]) -> None:
        name, inherited = part.path[0], self._normalizer.inherited_losses
        for source in self._sources(part, yielded) if name not in inherited else ():
            if source.path in self._losses and _holds_values_of(part, source):
                inherited[name] = self._losses[source.path]

    def _field(self, field: pa.Field, parts: list[_ColumnPart], yielded: dict[StructPath, _ColumnPart]) -> pa.Field:
        if declared := self._declared.get(field.name):
            is_bare_label = declared.names and not feature_of(field) and _has_values(field)
            own = self._label_to_renumber(parts[0], declared.names or (), yielded) if is_bare_label else None
            return with_feature(field, own) if own else field
        metadata = dict(field.metadata or {})
        stored = self._stored.get(field.name)
        if stored is None or (feature_of(stored) and not feature_of(field)):  # or else the dataset has decided
            features = {part.path: self._feature(part, yielded) for part in parts}
            if features != {part.path: part.feature for part in parts}:
                metadata[FEATURE] = json.dumps(_joined(features, depth=1) or None).encode()
        if parts[0].narrow and not _fits(parts[0].values, parts[0].narrow):
            del metadata[DTYPE]
        elif stored is None or NarrowFloat.marked_on(stored):
            for source in self._sources(parts[0], yielded):
                if source.narrow and _holds_values_of(parts[0], source):
                    metadata |= source.narrow.mark
        return field.with_metadata(metadata)

    def _label_to_renumber(
        self, part: _ColumnPart, names: Sequence[str], yielded: dict[StructPath, _ColumnPart]
    ) -> Feature | None:
        """Return the label that a declared one passes on, if one of its classes is declared under another number."""
        for source in (source for source in self._sources(part, yielded) if source.is_label):
            if all(name not in names or names.index(name) == at for at, name in enumerate(source.names)):
                continue
            verdict = self._compare(part, source, yielded)
            if verdict is _Verdict.PASSED_ON and (
                source.shares_memory(part.values) or _is_no_coincidence(part, source)
            ):
                return source.feature
            if verdict is not _Verdict.CHANGED:
                raise DataError(
                    f"column {_name(part.path)} is declared with the classes of source.dataset in another order, and "
                    "it is unclear which order its numbers follow.",
                    "Yield the names of the classes in place of their numbers.",
                )
        return None

    def _sources(self, part: _ColumnPart, yielded: dict[StructPath, _ColumnPart]) -> list[_Read]:
        """Return what a part may be a selection of: its namesake, or anything that is not yielded under its name."""
        namesake = [self._read[part.path]] if part.path in self._read else []
        return namesake + [read for read in self._read.values() if read.path not in yielded]

    def _feature(self, part: _ColumnPart, yielded: dict[StructPath, _ColumnPart]) -> Feature:
        if part.feature and all(part.feature != read.feature for read in self._read.values() if read.is_label):
            return part.feature
        if label := self._label(part, yielded):
            return label
        sources = (source for source in self._sources(part, yielded) if source.feature and not source.is_label)
        return next((source.feature for source in sources if _holds_values_of(part, source)), {})

    def _label(self, part: _ColumnPart, yielded: dict[StructPath, _ColumnPart]) -> Feature:
        """Return the label that a part passes on. All its rows have the same names or none, so the first decide."""
        if not _has_values(part.values):
            return {}
        stored = self._stored.get(part.path[0])
        earlier = self._given.get(part.path) if stored is None else _feature_at(feature_of(stored), part.path[1:])
        labels = [read for read in self._read.values() if read.is_label]
        if earlier is None:
            shared = (read.feature for read in labels if read.shares_memory(part.values))
            self._given[part.path] = next(shared, {}) or self._label_by_values(part, yielded)
            return self._given[part.path]
        verdicts = {self._compare(part, read, yielded) for read in labels if read.feature == earlier}
        if verdicts == {_Verdict.CHANGED}:
            raise _mixed_labels(part.path, earlier)
        return earlier if verdicts else {}

    def _label_by_values(self, part: _ColumnPart, yielded: dict[StructPath, _ColumnPart]) -> Feature:
        for source in (source for source in self._sources(part, yielded) if source.is_label):
            verdict = self._compare(part, source, yielded)
            if verdict is _Verdict.PASSED_ON and _is_no_coincidence(part, source):
                return source.feature
            if verdict is _Verdict.UNCLEAR and source.path == part.path:
                raise DataError(
                    f"column {_name(part.path)} is a label in source.dataset, but the generator yields other rows "
                    "than it has read, and no column shows whether the labels are still theirs.",
                    f"Also pass on a column that identifies the rows. {_how_to_declare(part.path, source.feature)}",
                )
        return {}

    def _compare(self, part: _ColumnPart, label: _Read, yielded: dict[StructPath, _ColumnPart]) -> _Verdict:
        """Find each yielded row among those that were read, by its position or by another column."""
        if label.shares_memory(part.values) or part.values.null_count == len(part.values):
            return _Verdict.PASSED_ON
        hashes, read = label.hash_as_read(part.values), label.rows.hashes
        if hashes is None:
            return _Verdict.CHANGED
        in_place = read[self._rows_yielded - label.first_row :] if self._rows_yielded >= label.first_row else read[:0]
        if np.array_equal(hashes, in_place[: len(hashes)]):
            return _Verdict.PASSED_ON
        if label.rows.find(hashes) is None:
            return _Verdict.CHANGED
        verdict = _Verdict.CHANGED if len(hashes) == len(in_place) else _Verdict.UNCLEAR
        for key in (key for key in self._read.values() if key.path in yielded and not key.is_label):
            keys = key.hash_as_read(yielded[key.path].values)
            found = None if keys is None else key.rows.find(keys)
            if found is not None and found[1].mean() > 0.5:  # a few rows may have the same key
                rows, is_only_row = found
                if np.array_equal(hashes[is_only_row], read[rows[is_only_row]]):
                    return _Verdict.PASSED_ON
                verdict = _Verdict.CHANGED
        return _Verdict.PASSED_ON if (read == read[0]).all() else verdict


def check_labels_agree(chunks: Sequence[pa.Schema], dataset: pa.Schema | None) -> None:
    """Refuse a new column that is a label in only some chunks, since their names would then count for all."""
    settled = {field.name for field in dataset or () if _has_values(field)}
    seen: dict[StructPath, Feature] = {}
    for field in (field for schema in chunks for field in schema if field.name not in settled):
        for part in _parts_of(field, pa.nulls(0, field.type)):
            label = part.feature if part.is_label else {}
            if _has_values(part.values) and seen.setdefault(part.path, label) != label:
                raise _mixed_labels(part.path, label or seen[part.path])


def _parts_of(field: pa.Field, values: pa.Array) -> Iterator[_ColumnPart]:
    def parts(path: StructPath, values: pa.Array, feature: Feature) -> Iterator[_ColumnPart]:
        is_media = types.is_struct(values.type) and {child.name for child in values.type} == {"bytes", "path"}
        if not types.is_struct(values.type) or is_media or "dtype" in feature:
            yield _ColumnPart(path, values, feature, NarrowFloat.marked_on(field))
            return
        features = struct_fields(feature)
        for child, child_values in zip(values.type, values.flatten(), strict=True):
            yield from parts((*path, child.name), child_values, features.get(child.name, {}))

    return parts((field.name,), values, feature_of(field) or {})


def _joined(features: dict[StructPath, Feature], depth: int) -> Feature:
    """Return the feature of the column or struct that has these parts, whose paths agree up to `depth`."""
    fields: dict[str, dict[StructPath, Feature]] = {}
    for path, feature in features.items():
        if len(path) == depth:
            return feature
        if feature:
            fields.setdefault(path[depth], {})[path] = feature
    entries = [{"name": name, **_joined(parts, depth + 1)} for name, parts in fields.items()]
    return {"struct": entries} if entries else {}


def _feature_at(feature: Feature, fields: StructPath) -> Feature:
    for name in fields:
        feature = struct_fields(feature).get(name, {})
    return feature


def _has_values(typed: pa.Field | pa.Array) -> bool:
    return not types.is_null(tensor_parts(typed.type)[0])


def _memory(values: pa.Array) -> Memory:
    """Return what an array has in common with its slices, and with no other array."""
    return values.type, *(buffer.address for buffer in values.buffers() if buffer is not None)


def _holds_values_of(part: _ColumnPart, source: _Read) -> bool:
    hashes = source.hash_as_read(part.values)
    return hashes is not None and source.rows.find(hashes) is not None and _is_no_coincidence(part, source)


def _is_no_coincidence(part: _ColumnPart, source: _Read) -> bool:
    """Whether equal values show where a part comes from. On a night of two classes, `kind > 0` is no label."""
    if part.path == source.path:
        return True
    if has_media(source.feature):
        return bool(part.values.null_count < len(part.values))
    return len(np.unique(part.hashes)) >= (min(3, len(source.names)) if source.is_label else 2)


def _fits(values: pa.Array, narrow: NarrowFloat) -> bool:
    while is_any_list(values.type):
        values = list_items(values)
    return values.type == pa.float32() and narrow.narrow(np.asarray(drop_nulls(values))) is not None


def _name(path: StructPath) -> str:
    return quoted(".".join(path))


def _mixed_labels(path: StructPath, label: Feature) -> DataError:
    return DataError(
        f"column {_name(path)} has the labels of source.dataset in some rows, but in others the generator's "
        "numbers cannot be seen to be those labels, so the class names could be wrong.",
        _how_to_declare(path, label),
    )


def _how_to_declare(path: StructPath, label: Feature) -> str:
    (inner_path, names), *_ = label_names(label).items()
    declaration = f"{{dtype: label, names: [{list_some([quoted(name) for name in names], 20)}]}}"
    within = "yield them as a column of their own, and " if path[1:] or any(inner_path) else ""
    return (
        f"If the numbers still stand for these classes, {within}declare that under `columns` as {declaration}. "
        "If not, declare it as int64, and under a new name if the dataset has class names for it."
    )
