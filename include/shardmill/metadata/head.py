"""The head: the one file that says which manifests make up the dataset now."""

from collections.abc import Container, Iterable, Mapping
from typing import Self

import pyarrow as pa
from pydantic import model_validator

from shardmill.arrow import schemas
from shardmill.metadata.column_history import ColumnHistory
from shardmill.metadata.deletions import Deletion
from shardmill.metadata.manifest import (
    Loss,
    Manifest,
    Origin,
    PartitionName,
    SplitName,
    TokenCount,
    UpstreamRows,
    summed_tokens,
)
from shardmill.metadata.paths import CommitId
from shardmill.metadata.records import Name, Natural, Record, StoredRecord
from shardmill.names import short_hash
from shardmill.runtime.caching import cached_property
from shardmill.runtime.units import counted, human_count

FORMAT = 2  # that a release must know in order to read what this one writes
WRITER = 4  # that it must know in order to change it: later formats only add fields, which a reader of format 2 skips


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
    origin: Origin | None = None
    inputs: tuple[Name, ...] = ()  # as in `Part`
    nulls: tuple[str, ...] = ()  # the columns that have some


class Summary(Record):
    """Enough about a partition that appending another, or writing the card, reads no manifest."""

    manifest: Name
    files: Name  # a digest of its shards' paths, to compare with a listing
    schemas: tuple[Name, ...]
    splits: dict[SplitName, SplitSummary]
    losses: dict[str, Loss] = {}
    derived_from: UpstreamRows | None = None
    ledger: tuple[Name, ...] = ()  # as in `Manifest`

    @property
    def as_upstream(self) -> UpstreamRows:
        """What a partition that is made from this one records of it."""
        rows = {split: summary.rows for split, summary in self.splits.items()}
        return UpstreamRows(content=short_hash(self.contents), rows=rows)

    @property
    def contents(self) -> dict[str, str]:
        return {split: summary.content for split, summary in self.splits.items()}

    @property
    def origins(self) -> list[Origin]:
        """Those that are known."""
        return [split.origin for split in self.splits.values() if split.origin]

    @property
    def totals(self) -> Totals:
        return Totals.of(self.splits.values())

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        splits = {}
        losses: dict[str, Loss] = {}
        for split, part in manifest.splits.items():
            splits[split] = SplitSummary(
                rows=part.rows,
                shards=len(part.shards),
                raw=sum(column.raw for column in part.columns.values()),
                stored=sum(shard.size for shard in part.shards),
                tokens=part.tokens,
                content=part.content,
                origin=part.origin,
                inputs=part.inputs,
                nulls=tuple(name for name, stats in part.columns.items() if stats.has_nulls),
            )
            losses |= {name: stats.loss | losses.get(name) for name, stats in part.columns.items() if stats.loss}
        return cls(
            manifest=manifest.name,
            files=files_name(shard.path for shard in manifest.shards),
            schemas=tuple(short_hash(schema) for schema in manifest.schemas),
            splits=splits,
            losses=losses,
            derived_from=manifest.derived_from,
            ledger=manifest.ledger,
        )


def files_name(paths: Iterable[str]) -> str:
    return short_hash(sorted(paths))


class Lineage(Record):
    """Where a partition's state stands among its others. The primary sets it, and replicas copy it."""

    counter: Natural = 0  # higher than in any predecessor; 0 in format 1
    predecessors: tuple[Name, ...] = ()  # the ids of the states that it replaced
    spec: str | None = None  # the name of the one that wrote it
    seed: str | None = None  # that its generator's chunks were drawn from, unless that was `none`
    is_accepted: bool = False  # its owner has accepted that it is absent or, in format 3, whatever is unusual in it
    accepts: tuple[Name, ...] = ()  # the names of what `status` had found when its owner accepted that
    columns: ColumnHistory = ColumnHistory()  # as of the last `alter` that the partition has been through
    alteration: Name | None = None  # the name of that one, until the partition's rows are replaced
    claims: tuple[Name, ...] = ()  # after a drop: the parts of the ledger that the partition had

    def has_accepted(self, oddity: str) -> bool:
        return self.is_accepted or oddity in self.accepts

    def altered_like(self, other: "Lineage") -> "Lineage":
        return self.model_copy(update={"columns": other.columns, "alteration": other.alteration})

    def is_altered_like(self, other: "Lineage") -> bool:
        return self == self.altered_like(other)


class PartitionState(Record):
    """A partition as a head has it. One that was dropped has a lineage and no summary."""

    summary: Summary | None = None
    lineage: Lineage = Lineage()

    @property
    def manifest(self) -> str | None:
        return self.summary.manifest if self.summary else None

    @property
    def contents(self) -> dict[str, str]:
        return self.summary.contents if self.summary else {}

    @property
    def rows(self) -> int:
        return self.summary.totals.rows if self.summary else 0

    @property
    def ledger_parts(self) -> set[str]:
        if self.summary is None:
            return set(self.lineage.claims)
        return {*(origin.inputs for origin in self.summary.origins if origin.inputs), *self.summary.ledger}

    @property
    def is_blank(self) -> bool:
        """Whether the head knows nothing of such a partition."""
        return self.summary is None and self.lineage.counter == 0

    @property
    def id(self) -> str:
        return short_hash(self.manifest, self.lineage.counter, self.lineage.predecessors)


class Head(StoredRecord):
    format: int
    writer: int = FORMAT  # the format that a release must know in order to change the dataset
    commit: CommitId | None = None  # the one that led here
    tags: dict[str, Name] = {}  # each with its snapshot
    deletions: dict[Name, Deletion] = {}  # by id. No shard of this head has a row that one of them keeps out
    schemas: dict[Name, str] = {}
    partitions: dict[PartitionName, Summary] = {}
    lineages: dict[PartitionName, Lineage] = {}  # of dropped partitions too

    @model_validator(mode="after")
    def _schemas_are_whole(self) -> Self:
        named = {name for summary in self.partitions.values() for name in summary.schemas}
        if any(short_hash(self.schemas.get(name)) != name for name in named):
            raise ValueError("a schema does not match its name")
        return self

    @cached_property
    def snapshot(self) -> str:
        """The same name at every destination that holds the same manifests."""
        return short_hash({partition: summary.manifest for partition, summary in self.partitions.items()})

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        return schemas.unify(map(schemas.load, self.schemas.values()), "the dataset", grow=True)

    @cached_property
    def column_history(self) -> ColumnHistory:
        dropped_first = sorted(self.lineages, key=self.partitions.__contains__)
        return ColumnHistory.union(self.lineages[name].columns for name in dropped_first)

    def schema_without(self, partitions: Container[str]) -> pa.Schema | None:
        """Return the schema of the other partitions, or None if they hold no rows."""
        others = (summary for partition, summary in self.partitions.items() if partition not in partitions)
        names = dict.fromkeys(name for summary in others for name in summary.schemas)
        if not names:
            return None
        return schemas.unify((schemas.load(self.schemas[name]) for name in names), "the dataset", grow=True)

    def partial_token_counts(self, split: str | None = None) -> list[str]:
        """Describe the token counts that some partitions have, for when they make no total."""
        by_method: dict[tuple[str, str], list[tuple[str, TokenCount]]] = {}
        for partition, summary in self.partitions.items():
            for name, totals in summary.splits.items():
                if totals.tokens and split in (None, name):
                    by_method.setdefault((totals.tokens.column, totals.tokens.tokenizer), []).append(
                        (partition, totals.tokens)
                    )
        return [
            f"Column {column} holds {human_count(sum(tokens.count for _, tokens in found))} tokens by the tokenizer "
            f"{tokenizer} in the {len({partition for partition, _ in found}):,} of "
            f"{counted(len(self.partitions), 'partition')} that were counted so."
            for (column, tokenizer), found in by_method.items()
        ]

    def split_rules(self) -> list[tuple[str, Origin]]:
        """Return each partition that a spec is known to have made, with that spec and its split rule."""
        return [(name, one) for name, summary in self.partitions.items() for one in summary.origins if one.spec]

    def state_of(self, partition: str) -> PartitionState:
        return PartitionState(summary=self.partitions.get(partition), lineage=self.lineages.get(partition, Lineage()))

    def states(self) -> dict[str, PartitionState]:
        """Return the state of each partition, the dropped ones too."""
        return {name: self.state_of(name) for name in sorted({*self.partitions, *self.lineages})}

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

    @cached_property
    def losses(self) -> dict[str, Loss]:
        """The largest errors of each column that is rounded in any partition."""
        losses: dict[str, Loss] = {}
        for summary in self.partitions.values():
            losses |= {name: loss | losses.get(name) for name, loss in summary.losses.items()}
        return losses

    def changed(
        self,
        states: Mapping[str, PartitionState],
        schemas: Mapping[str, str] | None = None,
        tags: Mapping[str, str | None] | None = None,
        deletions: Mapping[str, Deletion | None] | None = None,
    ) -> "Head":
        """Return this head with some partitions, tags and rules changed. `schemas` has any that the new states need.

        The order of changes leaves no trace.
        """
        summaries = self.partitions | {name: state.summary for name, state in states.items()}
        lineages = self.lineages | {name: state.lineage for name, state in states.items()}
        partitions = {name: summary for name, summary in sorted(summaries.items()) if summary}
        known = {**self.schemas, **(schemas or {})}
        return Head.model_construct(
            format=FORMAT,
            writer=WRITER,
            commit=self.commit,
            tags={name: snapshot for name, snapshot in sorted({**self.tags, **(tags or {})}.items()) if snapshot},
            deletions={name: rule for name, rule in sorted({**self.deletions, **(deletions or {})}.items()) if rule},
            schemas={name: known[name] for summary in partitions.values() for name in summary.schemas},
            partitions=partitions,
            lineages={name: lineage for name, lineage in sorted(lineages.items()) if lineage.counter},
        )

    def at_commit(self, commit: CommitId | None) -> "Head":
        """Return this head in the current format, as the result of a commit."""
        return Head.model_construct(
            format=FORMAT,
            writer=WRITER,
            commit=commit,
            tags=self.tags,
            deletions=self.deletions,
            schemas=self.schemas,
            partitions=self.partitions,
            lineages=self.lineages,
        )


EMPTY = Head(format=FORMAT)


def schemas_of(manifests: Iterable[Manifest]) -> dict[str, str]:
    """Return the schemas of these manifests, by their names in a head."""
    return {short_hash(schema): schema for manifest in manifests for schema in manifest.schemas}
