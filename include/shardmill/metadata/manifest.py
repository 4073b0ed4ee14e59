"""The shards of one partition, and the receipts from which they are gathered."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, computed_field, model_validator

from shardmill.arrow.schemas import load, unify
from shardmill.errors import DamagedError, StoreError
from shardmill.metadata import paths
from shardmill.metadata.profile import FieldProfile, Profile, field_profiles
from shardmill.metadata.records import Name, Natural, Record, StoredRecord
from shardmill.names import check_partition, check_split, short_hash

PartitionName = Annotated[str, AfterValidator(check_partition)]
SplitName = Annotated[str, AfterValidator(check_split)]


class Shard(Record):
    path: str
    size: Natural
    sha256: Name
    crc32c: Name
    groups: tuple[Natural, ...]  # the rows of each row group
    footer: tuple[Natural, Name]  # the length of the file's metadata and trailer, and their XXH3-64
    pieces: tuple[tuple[Natural, ...], ...] = ()  # the rows of each piece of each group, if any group has several

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if paths.place_of(self.path) is None:
            raise ValueError(f"{self.path!r} is not the path of a shard")
        if self.pieces and tuple(map(sum, self.pieces)) != self.groups:
            raise ValueError(f"the pieces of {self.path} do not add up to its row groups")
        return self

    @property
    def rows(self) -> int:
        return sum(self.groups)


class Loss(Record):
    """The largest errors that rounding a column caused, and their bounds."""

    absolute: float
    relative: float
    bound: float  # on the relative error
    max_error: float | None = None  # the bound on the absolute error, if every rounding had one

    def then(self, later: "Loss | None") -> "Loss":
        """Return the most that this rounding and a later one can have cost together."""
        if later is None:
            return self
        return Loss(
            absolute=self.absolute + later.absolute,
            relative=(1 + self.relative) * (1 + later.relative) - 1,
            bound=(1 + self.bound) * (1 + later.bound) - 1,
            max_error=self.max_error and later.max_error and self.max_error + later.max_error,
        )

    def __or__(self, other: "Loss | None") -> "Loss":
        other = other or self
        return Loss(**{key: _larger_if_known(value, getattr(other, key)) for key, value in self})

    def __str__(self) -> str:
        if self.max_error:
            return f"{self.absolute:.3g} absolute, against a bound of {self.max_error:g}"
        errors = f"{self.absolute:.3g} absolute and {self.relative:.3g} relative"
        return f"{errors}, against a bound of {self.bound:.3g} relative"


def _larger_if_known(first: Any, second: Any) -> Any:
    return None if first is None or second is None else max(first, second)


class ColumnStats(Record):
    raw: Natural
    stored: Natural
    encodings: tuple[str, ...]
    loss: Loss | None = None
    has_nulls: bool = False  # as whole values, or within a tensor; format 1 does not say
    profile: Profile | None = None  # unknown if some of the rows were stored before format 3

    @model_validator(mode="before")
    @classmethod
    def _without_ratio(cls, fields: Any) -> Any:
        """It is stored for people to read, and worked out anew."""
        return {key: value for key, value in fields.items() if key != "ratio"} if isinstance(fields, dict) else fields

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratio(self) -> float | None:
        return round(self.stored / self.raw, 4) if self.raw else None

    def __add__(self, other: "ColumnStats") -> "ColumnStats":
        return ColumnStats(
            raw=self.raw + other.raw,
            stored=self.stored + other.stored,
            encodings=tuple(sorted({*self.encodings, *other.encodings})),
            loss=self.loss | other.loss if self.loss else other.loss,
            has_nulls=self.has_nulls or other.has_nulls,
            profile=self.profile + other.profile if self.profile and other.profile else None,
        )


def merged_columns(groups: Iterable[dict[str, ColumnStats]]) -> dict[str, ColumnStats]:
    merged: dict[str, ColumnStats] = {}
    for columns in groups:
        for name, stats in columns.items():
            merged[name] = merged[name] + stats if name in merged else stats
    return merged


class TokenCount(Record):
    tokenizer: str
    column: str
    count: float
    variance: float  # of the estimate; 0 when every row was counted

    @property
    def margin(self) -> float:
        """Half of the 95% range."""
        return float(1.96 * self.variance**0.5)


def summed_tokens(counts: Sequence[TokenCount | None]) -> TokenCount | None:
    """The total, if every one was counted, and in the same way."""
    found = [count for count in counts if count]
    if len(found) < len(counts) or len({(count.tokenizer, count.column) for count in found}) != 1:
        return None
    totals = {"count": sum(count.count for count in found), "variance": sum(count.variance for count in found)}
    return found[0].model_copy(update=totals)


class SplitRule(Record):
    """How a spec divides its rows."""

    fractions: dict[str, float] = {"train": 1.0}
    by: str | None = None

    @property
    def is_by_position(self) -> bool:
        return len(self.fractions) > 1 and self.by is None

    def __str__(self) -> str:
        fractions = ", ".join(f"{split} {fraction:g}" for split, fraction in self.fractions.items())
        return f"{fractions} by {self.by or 'position'}" if len(self.fractions) > 1 else fractions


class Origin(Record):
    """Where the rows of a split came from."""

    spec: str | None = None  # None for a push
    split_rule: SplitRule = SplitRule()
    inputs: Name | None = None  # the name of their `LedgerPart`

    def is_at_odds_with(self, later: "Origin") -> bool:
        """Whether a later run splits otherwise. That is another spec's own affair, unless these rows go by a key."""
        is_related = self.spec == later.spec or self.split_rule.by is not None
        return is_related and self.split_rule != later.split_rule


def summed_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sorted(sum(map(Counter, counts), Counter[str]()).items()))


class Part(Record):
    """The rows of one split, in a chunk or in a whole partition. It has no shards if all its rows were left out."""

    content: Name  # a digest of the values: the same whatever their encoding, and whichever rows were left out
    schemas: tuple[str, ...]  # those that its shards have, serialized
    shards: tuple[Shard, ...]
    columns: dict[str, ColumnStats]
    tokens: TokenCount | None = None
    left_out: dict[Name, Natural] = {}  # by the id of a rule, how many rows it has kept out
    origin: Origin | None = None  # unknown before format 3, and left out of receipts
    inputs: tuple[Name, ...] = ()  # before format 3: digests of the values in each pushed file

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @classmethod
    def join(cls, parts: Sequence["Part"]) -> "Part":
        return cls(
            content=short_hash([part.content for part in parts]),
            schemas=tuple(dict.fromkeys(schema for part in parts for schema in part.schemas)),
            shards=tuple(shard for part in parts for shard in part.shards),
            columns=merged_columns(part.columns for part in parts),
            tokens=summed_tokens([part.tokens for part in parts if part.shards]),
            left_out=summed_counts(part.left_out for part in parts),
        )


def profiles_of(parts: Iterable[Part]) -> dict[str, FieldProfile]:
    """Return the profile of each column and field of these rows together, as far as it is known."""
    parts = list(parts)
    rows = sum(part.rows for part in parts)
    schema = unify(map(load, {text: None for part in parts for text in part.schemas}), "the rows", grow=True)
    types = dict(zip(schema.names, schema.types, strict=True))
    profiles = {}
    for name, stats in merged_columns(part.columns for part in parts).items():
        if stats.profile and name in types:
            for field in field_profiles(name, types[name], stats.profile.among(rows)):
                has_a_columns_name = field.name != name and field.name in types
                label = f"{field.name} (in {name})" if has_a_columns_name else field.name
                profiles[label] = field._replace(name=label)
    return profiles


class _WithSplits(Record):
    splits: dict[SplitName, Part]

    @property
    def shards(self) -> list[Shard]:
        return [shard for part in self.splits.values() for shard in part.shards]

    @property
    def contents(self) -> dict[str, str]:
        return {split: part.content for split, part in self.splits.items()}

    @property
    def schemas(self) -> list[str]:
        return list(dict.fromkeys(schema for part in self.splits.values() for schema in part.schemas))

    @property
    def left_out(self) -> dict[str, int]:
        return summed_counts(part.left_out for part in self.splits.values())


class Recipe(Record):
    """What a chunk is made from. One that is finished stands in for a planned one of the same number and recipe."""

    basis: dict[str, Name] = {}  # a digest of each thing that all the chunks depend on, such as "code" or "columns"
    inputs: str = ""  # the keys of its own items or files


class Embedded(Record):
    """The media files that a chunk's cells named by their paths."""

    names: str  # a JSON list of their local names, compressed with zlib, in base64
    digest: Name  # of their contents, as they were read


class Dependencies(Record):
    """What a chunk depends on besides its recipe, which only making it has shown."""

    modules: dict[str, Name] = {}  # by its local name, a digest of the source of each local module that ran
    read: dict[str, Name] = {}  # and of each other file that its process had read; not kept once it is published
    embedded: Embedded | None = None

    @property
    def name(self) -> str:
        return short_hash(self.model_dump())


class Replaced(Record):
    """The shard from which another was made."""

    path: str
    # Those that keep their values, by their new names: the bytes that each had, and the stats of the rows that went.
    columns: dict[str, ColumnStats]
    tokens: Natural | None = 0  # of those rows, unless they could not be counted


class Receipt(_WithSplits):
    """What one attempt at one chunk made, or at rewriting one shard."""

    chunk: Natural
    rows: Natural  # as counted at the source, less those that were left out
    obeys: tuple[Name, ...] = ()  # the ids of the rules that were applied to it
    fits_float32: tuple[str, ...] = ()  # undeclared float64 columns that would lose nothing as float32
    made_from: Recipe = Recipe()
    depends_on: Dependencies | None = None  # format 2 does not say
    skipped: str = ""  # the keys of those of its inputs that were left out
    without_rows: str = ""  # and of the files that had no rows
    row_sum: Name | None = None  # by which a twin is known, if it has rows and no inputs
    moot: tuple[str, ...] = ()  # keys of its basis that may change once, since `alter` has done their work
    replaces: Replaced | None = None

    @property
    def dependencies(self) -> Dependencies:
        """Those that are known."""
        return self.depends_on or Dependencies()


class UpstreamRows(Record):
    """The rows that a partition of another dataset held, when one of this dataset was made from them."""

    content: Name
    rows: dict[str, Natural] = {}  # by split


class SpecRecipe(Record):
    """What of a spec decided a partition's rows. If that changes, the partition is stale."""

    basis: dict[str, Name]  # a digest of each thing, such as "params"
    modules: dict[str, Name] = {}  # the local ones that ran, unless the spec has a version


class Manifest(_WithSplits, StoredRecord):
    """The shards of one partition."""

    partition: PartitionName
    chunks: tuple[Receipt, ...] = ()  # only from an incremental spec; see `published_chunks`
    modules: dict[str, Name] = {}  # that all those chunks depend on
    derived_from: UpstreamRows | None = None
    ledger: tuple[Name, ...] = ()  # the parts of its ledger, besides those that its splits name
    recipe: SpecRecipe | None = None  # unknown before format 4, and for a push

    @model_validator(mode="after")
    def _own_shards_only(self) -> Self:
        for split, part in self.splits.items():
            for shard in part.shards:
                if paths.place_of(shard.path) != (split, self.partition):
                    raise ValueError(f"{shard.path} is not in split {split} of partition {self.partition}")
        return self

    @property
    def ledger_parts(self) -> set[str]:
        return {*self.ledger, *_parts_named_by(self.splits)}

    def with_splits(self, splits: Mapping[str, Part]) -> "Manifest":
        """Return a manifest of the same partition with other splits, some of which may be this one's."""
        if splits == self.splits:
            return self
        return self._changed(splits=dict(sorted(splits.items())), chunks=(), modules={}).claiming(self.ledger_parts)

    def without_empty_splits(self) -> "Manifest":
        """Return what is stored of it: a split whose rows have all been left out is no part of a dataset."""
        splits = {split: part for split, part in self.splits.items() if part.shards}
        return self if splits == self.splits else self._changed(splits=splits).claiming(self.ledger_parts)

    def claiming(self, parts: Iterable[str]) -> "Manifest":
        """Return it with these parts in its ledger too. The ledger is the partition's, and outlasts any split."""
        ledger = tuple(sorted({*self.ledger, *parts} - _parts_named_by(self.splits)))
        return self if ledger == self.ledger else self._changed(ledger=ledger)

    def with_only_ledger(self, parts: tuple[str, ...]) -> "Manifest":
        """Return it with no other parts than these, besides those that its splits name."""
        return self if parts == self.ledger else self._changed(ledger=parts)

    def _changed(self, **fields: object) -> "Manifest":
        self.check_understood()
        return Manifest(**{**dict(self), **fields})

    @classmethod
    def parse_if_sound(cls, data: bytes | None, partition: str, name: str | None) -> "Manifest | None":
        """Return the manifest in these bytes, unless it is absent, damaged, or not the one that is meant."""
        try:
            manifest = cls.parse(data or b"", partition)
        except DamagedError:
            return None
        return manifest if (manifest.partition, manifest.name) == (partition, name) else None

    def check_understood(self) -> None:
        """Refuse to take this manifest apart if it says more than this release could keep."""
        if self.unknown_fields:
            raise StoreError(
                f"the manifest of partition {self.partition} has the field {self.unknown_fields[0]!r}, which this "
                "release of shardmill does not know, and would lose by rewriting it. Upgrade shardmill."
            )


def _parts_named_by(splits: Mapping[str, Part]) -> set[str]:
    return {part.origin.inputs for part in splits.values() if part.origin and part.origin.inputs}


class Receipts(Record):
    """A note of finished chunks. One without `writer` does not parse, since no row sum has checked its chunks."""

    writer: Literal[3]
    receipts: tuple[Receipt, ...]


def with_receipts(manifest: Manifest, receipts: Iterable[Receipt]) -> Manifest:
    """Return the manifest with the receipts of its chunks.

    They leave out their shards and the modules that they all have, and only name their schemas.
    """
    receipts = list(receipts)
    listed = [set(receipt.dependencies.modules.items()) for receipt in receipts]
    common = set.intersection(*listed) if listed else set()

    def abridged(part: Part) -> Part:
        return part.model_copy(update={"shards": (), "schemas": tuple(map(short_hash, part.schemas))})

    chunks = [
        _with(receipt, {split: abridged(part) for split, part in receipt.splits.items()}, dict(modules - common))
        for receipt, modules in zip(receipts, listed, strict=True)
    ]
    return manifest._changed(chunks=tuple(chunks), modules=dict(sorted(common)))


def receipts_in(manifest: Manifest) -> list[Receipt]:
    """Return the receipts that `with_receipts` was given; none for any other manifest."""
    schemas = {short_hash(schema): schema for schema in manifest.schemas}
    shards: dict[tuple[int, str], list[Shard]] = defaultdict(list)
    for split, part in manifest.splits.items():
        for shard in part.shards:
            shards[paths.chunk_of_shard(shard.path), split].append(shard)

    def whole(chunk: int, split: str, part: Part) -> Part:
        own_schemas = tuple(schemas[name] for name in part.schemas)
        return part.model_copy(update={"shards": tuple(shards[chunk, split]), "schemas": own_schemas})

    return [
        _with(
            receipt,
            {split: whole(receipt.chunk, split, part) for split, part in receipt.splits.items()},
            manifest.modules | receipt.dependencies.modules,
        )
        for receipt in manifest.chunks
    ]


def _with(receipt: Receipt, splits: dict[str, Part], modules: dict[str, str]) -> Receipt:
    depends_on = receipt.depends_on and receipt.depends_on.model_copy(
        update={"modules": dict(sorted(modules.items())), "read": {}}
    )
    return receipt.model_copy(update={"splits": splits, "depends_on": depends_on})
