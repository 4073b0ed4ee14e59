"""The types that all the chunks of a run share. Each chunk is made alone, so the plan settles them beforehand."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.arrow.nesting import child_fields
from shardmill.metadata.manifest import Receipt
from shardmill.pipeline.plan import Plan
from shardmill.sources.files import FileSource
from shardmill.sources.source import Worker

_WIDEST = (pa.string(), pa.uint64())  # no further file can turn these into another type


def with_known_schema(plan: Plan, schema: pa.Schema | None) -> Plan:
    return plan.model_copy(update={"known_schema": None if schema is None else schemas.dump(schema)})


def with_shared_types(plan: Plan, kept: Mapping[int, Receipt], worker: Worker) -> Plan:
    """Add to the dataset's types, which the plan knows, those of the chunks that it keeps and of its other files."""
    dataset = [] if plan.known_types is None else [plan.known_types]
    if len(plan.chunks) < 2 or (dataset and not plan.settings.allow_new_columns and _is_complete(dataset[0])):
        return plan
    found = [schemas.load(one) for one in dict.fromkeys(one for receipt in kept.values() for one in receipt.schemas)]
    if isinstance(plan.source, FileSource) and plan.source.is_untyped and plan.source.common_schema is None:
        new_chunks = [chunk for chunk in plan.chunks if chunk not in kept]
        found = [_types_of_files(plan, plan.source, new_chunks, found, dataset, worker)]
    if not (found and schemas.can_unify([*dataset, *found])):
        return plan  # the chunk that does not fit will say so
    return with_known_schema(plan, schemas.unify([*dataset, *found], "", grow=True))


def _types_of_files(
    plan: Plan,
    source: FileSource,
    new_chunks: Sequence[int],
    kept: Sequence[pa.Schema],
    dataset: Sequence[pa.Schema],
    worker: Worker,
) -> pa.Schema:
    """Integers may widen to floats. Only if new and kept chunks differ otherwise are the kept ones' files read too."""

    def infer(chunks: Sequence[int], *known: pa.Schema) -> pa.Schema:
        return source.infer(
            chunks, plan.settings.columns, _widened([*dataset, *known]), worker, plan.intake.most_skipped > 0
        )

    try:
        earlier = _widened(kept)
        settled = pa.schema(field for field in earlier if field.type in _WIDEST)
        return _widened([earlier, infer(new_chunks, settled)])
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return infer([chunk for chunk in plan.chunks if chunk not in plan.pinned])


def _widened(some: Sequence[pa.Schema]) -> pa.Schema:
    return pa.unify_schemas([pa.schema([]), *some], promote_options="permissive")


def _is_complete(fields: Sequence[pa.Field]) -> bool:
    """A column that has had only nulls is still open to any type."""
    return all(field.type != pa.null() and _is_complete(child_fields(field.type)) for field in fields)
