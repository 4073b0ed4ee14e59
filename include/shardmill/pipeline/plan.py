"""The plan: the work of one run, frozen so that every worker and every retry does the same."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Self

import pyarrow as pa
from pydantic import Field

from shardmill.arrow import schemas
from shardmill.metadata import paths
from shardmill.metadata.card import About
from shardmill.metadata.column_history import ColumnHistory
from shardmill.metadata.deletions import Deletion
from shardmill.metadata.manifest import Dependencies, Origin, Receipt, Recipe, SplitRule
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.provenance.intake import Intake
from shardmill.provenance.upstream import UpstreamPartition
from shardmill.sources.files import FileSource
from shardmill.sources.generator import GeneratorSource
from shardmill.sources.media_folders import MediaSource
from shardmill.sources.memory import MemorySource
from shardmill.sources.seeds import seed_basis
from shardmill.sources.upstream_shards import DatasetSource
from shardmill.spec import Settings
from shardmill.spec.periods import PeriodUnit

CODE_KEYS = {"code", "version"}  # the part of a basis that a user can vouch for
_SHAPE_SHARDS = {
    "columns",
    "allow_new_columns",
    "splits",
    "split_by",
    "shard_size",
    "effort",
    "compatibility",
    "content_defined_chunking",
    "tokens",
}


class Plan(Record):
    """These rows, stored so, in this partition. It is drafted from what a user asks for, and completed by `begin`."""

    partition: str
    settings: Settings
    source: Annotated[
        GeneratorSource | FileSource | MediaSource | DatasetSource | MemorySource, Field(discriminator="kind")
    ]
    spec: str | None = None  # its name; a push has none
    spec_file: str | None = None  # for the commands that messages advise
    scheduled_by: PeriodUnit | None = None  # what names the partitions of a spec that runs by itself
    upstream: UpstreamPartition | None = None  # that the rows are derived from
    about: About | None = None  # for the card
    contents: dict[str, str] = {}  # by split, the digest of its values, where a push has read them already
    spec_basis: dict[str, str] = {}  # what a partition records of its spec, to be found stale by
    seed: str | None = None  # of a spec that has a generator; a draft has "" for the default
    intake: Intake = Intake()
    pinned: dict[int, str] = {}  # the inputs of published chunks that must stay, since the source cannot make them
    may_be_empty: bool = False  # that it has no rows is no sign of a fault
    replace: bool = False  # the user asks for whatever rows it replaces to go
    force: bool = False  # reuse neither receipts nor published shards
    incremental: bool = False  # keep the published chunks whose recipes are unchanged
    keep_finished: bool = False  # the user vouches that other code has made the same rows
    limit: int | None = None  # makes it a trial of this many chunks
    keeps_twins: bool = False  # two chunks that have no inputs may have the very same rows

    # What was found at the destinations when this attempt began:
    attempt: str = ""
    run: str = ""
    bases: dict[str, dict[str, str]] = {}  # by location: the partition's contents by split
    base_state: str = ""  # the id of the partition's state at the primary
    dataset_schemas: dict[str, str] = {}  # by location: the schema of the other partitions, if they hold rows
    known_schema: str | None = None  # the types that its chunks share with each other and the dataset
    primary_schema: str = schemas.dump(pa.schema([]))  # of all its partitions
    column_history: ColumnHistory = ColumnHistory()
    retired: tuple[str, ...] = ()  # attempts whose receipts are not to be reused
    deletions: dict[str, Deletion] = {}  # the rules of all the destinations
    warnings: tuple[str, ...] = ()
    kept: tuple[Receipt, ...] = ()  # published chunks, and those that the user has vouched for
    confirmed: tuple[str, ...] = ()  # the names of receipts' dependencies that were found to be unchanged

    def having(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    @property
    def is_trial(self) -> bool:
        return self.limit is not None

    @property
    def origin(self) -> Origin:
        if self.spec is None:
            return Origin()
        rule = SplitRule(fractions=dict(sorted(self.settings.splits.items())), by=self.settings.split_by)
        return Origin(spec=self.spec, split_rule=rule)

    @property
    def chunks(self) -> Sequence[int]:
        """The numbers of the chunks, in order."""
        return sorted([*self.source.chunks, *self.pinned]) if self.pinned else self.source.chunks[: self.limit]

    def inputs(self, chunk: int) -> str:
        return self.pinned.get(chunk) or self.source.inputs(chunk)

    def weight(self, chunk: int) -> int:
        return 0 if chunk in self.pinned else self.source.weight(chunk)

    @property
    def basis(self) -> dict[str, str]:
        """A digest of each thing that all the chunks depend on. A new setting's default does not disturb it."""
        settings = self.settings.model_dump(include=_SHAPE_SHARDS, exclude_defaults=True)
        if isinstance(self.source, GeneratorSource) and self.source.dataset:
            settings |= self.source.dataset.basis
        if self.upstream and not self.upstream.is_pinned:  # any chunk may have read any of its rows
            settings["upstream"] = self.upstream.rows.model_dump()
        digests = {key: short_hash(value) for key, value in settings.items()}
        return {**(self.source.basis or {}), **digests, **seed_basis(self.seed)}

    @property
    def modules(self) -> dict[str, str]:
        """The local modules that loading the generator imports, on which every chunk depends."""
        return self.source.modules if isinstance(self.source, GeneratorSource) else {}

    @property
    def known_types(self) -> pa.Schema | None:
        return None if self.known_schema is None else schemas.load(self.known_schema)

    def has_known_types(self, receipt: Receipt) -> bool:
        """False for a chunk of CSV or JSON that has guessed other types. Made again, it takes the known ones."""
        if self.known_schema is None or not (isinstance(self.source, FileSource) and self.source.is_untyped):
            return True
        return schemas.can_unify([self.known_types, *map(schemas.load, receipt.schemas)])

    def recipe(self, chunk: int) -> Recipe:
        return Recipe(basis=self.basis, inputs=self.inputs(chunk))

    def run_name(self, attempt: str) -> str:
        """Return the name under which attempts share their work. Work that cannot be repeated gets one of its own."""
        shared: object
        if self.is_trial or self.source.basis is None:
            shared = attempt
        elif self.spec is None:  # pushes of other files to one partition may go on side by side
            shared = [self.basis, list(map(self.source.inputs, self.chunks))]
        else:  # whatever the code and the inputs: each receipt says what its own were
            shared = {key: digest for key, digest in self.basis.items() if key not in CODE_KEYS}
        return paths.run(self.partition, short_hash(self.partition, shared))

    def accepts(self, receipt: Receipt) -> bool:
        """Whether another attempt's chunk may stand in for one of this attempt that has the same recipe."""
        dependencies = receipt.dependencies
        is_unchanged = dependencies == Dependencies(modules=self.modules) or dependencies.name in self.confirmed
        return is_unchanged and receipt.left_out.keys() <= self.deletions.keys() and self.has_known_types(receipt)

    def ranges(self, most: int) -> list[Sequence[int]]:
        """Divide the chunks into at most so many ranges, so that each has as many to make."""
        chunks = self.chunks
        kept = {receipt.chunk for receipt in self.kept}
        to_make = [position for position, chunk in enumerate(chunks) if chunk not in kept]
        tasks = min(most, len(to_make))
        cuts = [to_make[len(to_make) * task // tasks] for task in range(1, tasks)]
        return [chunks[start:stop] for start, stop in pairwise([0, *cuts, len(chunks)])]

    def share(self, task: int, tasks: int) -> list[int]:
        """Return the chunks of one of so many tasks. Another number of tasks deals anew, which spreads what is left."""
        kept = {receipt.chunk for receipt in self.kept}
        return sorted(sorted(self.chunks, key=lambda chunk: (chunk in kept, short_hash(chunk, tasks)))[task::tasks])

    def dump(self) -> bytes:
        """Defaults are written too: they include the `kind` by which a source is known again."""
        return json.dumps(self.model_dump(mode="json"), separators=(",", ":")).encode()
