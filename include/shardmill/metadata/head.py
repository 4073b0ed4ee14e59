"""The head: the one file that says which manifests make up the dataset now."""

from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from typing import Self

import pyarrow as pa
from pydantic import model_validator

from shardmill.errors import StoreError
from shardmill.metadata.manifest import Loss, Manifest, PartitionName, SplitName, TokenCount, summed_tokens
from shardmill.metadata.records import Name, Natural, Record
from shardmill.names import short_hash
from shardmill.tables import schemas

FORMAT = 1


class Totals(Record):
    rows: Natural
    shards: Natural
    raw: Natural
    stored: Natural
    tokens: TokenCount | None = None

    @property
    def ratio(self) -> float | None:
        return self.stored / self.raw if self.raw else None

    @staticmethod
    def of(items: Iterable["Totals"]) -> "Totals":
        items = list(items)
        sums = {key: sum(getattr(item, key) for item in items) for key in ("rows", "shards", "raw", "stored")}
        return Totals(**sums, tokens=summed_tokens([item.tokens for item in items]))


class SplitSummary(Totals):
    content: Name
    inputs: tuple[Name, ...] = ()


class Summary(Record):
    """Enough about a partition that appending another, or writing the card, reads no manifest."""

    manifest: Name
    files: Name  # a digest of its shards' paths, to compare with a listing
    schemas: tuple[Name, ...]
    splits: dict[SplitName, SplitSummary]
    losses: dict[str, Loss] = {}

    @property
    def contents(self) -> dict[str, str]:
        return {split: summary.content for split, summary in self.splits.items()}

    @property
    def totals(self) -> Totals:
        return Totals.of(self.splits.values())

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        splits, losses = {}, dict[str, Loss]()
        for split, part in manifest.splits.items():
            splits[split] = SplitSummary(
                rows=part.rows,
                shards=len(part.shards),
                raw=sum(column.raw for column in part.columns.values()),
                stored=sum(shard.size for shard in part.shards),
                tokens=part.tokens,
                content=part.content,
                inputs=part.inputs,
            )
            losses |= {name: stats.loss | losses.get(name) for name, stats in part.columns.items() if stats.loss}
        return cls(
            manifest=manifest.name,
            files=files_name(shard.path for shard in manifest.shards),
            schemas=tuple(short_hash(schema) for schema in manifest.schemas),
            splits=splits,
            losses=losses,
        )


def files_name(paths: Iterable[str]) -> str:
    return short_hash(sorted(paths))


class _Versioned(Record):
    format: int


class Head(_Versioned):
    schemas: dict[Name, str] = {}
    partitions: dict[PartitionName, Summary] = {}

    @model_validator(mode="after")
    def _schemas_are_whole(self) -> Self:
        named = {name for summary in self.partitions.values() for name in summary.schemas}
        if any(short_hash(self.schemas.get(name)) != name for name in named):
            raise ValueError("a schema does not match its name")
        return self

    @classmethod
    def parse(cls, data: bytes, where: str) -> Self:
        if (found := _Versioned.parse(data, where).format) > FORMAT:
            raise StoreError(
                f"{where} is in format {found}, and this release of shardmill reads up to format {FORMAT}. "
                "Upgrade shardmill."
            )
        return super().parse(data, where)

    @cached_property
    def snapshot(self) -> str:
        """The same name at every destination that holds the same manifests."""
        return short_hash({partition: summary.manifest for partition, summary in self.partitions.items()})

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        return schemas.unified(map(schemas.load, self.schemas.values()), "the dataset", grow=True)

    def schema_without(self, partitions: Container[str]) -> pa.Schema | None:
        """Return the schema of the other partitions, or None if they hold no rows."""
        others = (summary for partition, summary in self.partitions.items() if partition not in partitions)
        names = dict.fromkeys(name for summary in others for name in summary.schemas)
        if not names:
            return None
        return schemas.unified((schemas.load(self.schemas[name]) for name in names), "the dataset", grow=True)

    def manifest_of(self, partition: str) -> str | None:
        """Return the name of a partition's manifest, or None if there is no such partition."""
        return self.partitions[partition].manifest if partition in self.partitions else None

    def contents_of(self, partition: str) -> dict[str, str]:
        """Return the digest of each split's values in a partition; nothing if there is no such partition."""
        return self.partitions[partition].contents if partition in self.partitions else {}

    @property
    def totals(self) -> Totals:
        return Totals.of(self.splits.values())

    @property
    def splits(self) -> dict[str, Totals]:
        found: dict[str, list[Totals]] = {}
        for summary in self.partitions.values():
            for split, totals in summary.splits.items():
                found.setdefault(split, []).append(totals)
        return {split: Totals.of(found[split]) for split in sorted(found, key=lambda name: (name != "train", name))}

    def changed(self, changes: Mapping[str, Manifest | None]) -> "Head":
        """This head with partitions added, replaced or (for None) dropped. The order of changes leaves no trace."""
        partitions, known = dict(self.partitions), dict(self.schemas)
        for partition, manifest in changes.items():
            partitions.pop(partition, None)
            if manifest:
                partitions[partition] = Summary.of(manifest)
                known |= {short_hash(schema): schema for schema in manifest.schemas}
        partitions = dict(sorted(partitions.items()))
        used = {name: known[name] for summary in partitions.values() for name in summary.schemas}
        return Head(format=FORMAT, schemas=used, partitions=partitions)


EMPTY = Head(format=FORMAT)


class Replaced(Record):
    """An earlier head, kept so that its readers can go on until `gc` removes it."""

    time: Natural
    head: Head
