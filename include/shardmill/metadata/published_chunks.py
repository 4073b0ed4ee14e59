"""The receipts that an incremental spec leaves in its manifest, without what the manifest says already."""

from collections import defaultdict
from collections.abc import Iterable

from shardmill.metadata import paths
from shardmill.metadata.manifest import Manifest, Part, Receipt, Shard
from shardmill.names import short_hash


def with_receipts(manifest: Manifest, receipts: Iterable[Receipt]) -> Manifest:
    """Return the manifest with the receipts of its chunks. They leave their shards out, and only name their schemas."""

    def abridged(part: Part) -> Part:
        return part.model_copy(update={"shards": (), "schemas": tuple(map(short_hash, part.schemas))})

    chunks = [
        receipt.model_copy(update={"splits": {split: abridged(part) for split, part in receipt.splits.items()}})
        for receipt in receipts
    ]
    return Manifest(partition=manifest.partition, splits=manifest.splits, chunks=tuple(chunks))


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
        receipt.model_copy(
            update={"splits": {split: whole(receipt.chunk, split, part) for split, part in receipt.splits.items()}}
        )
        for receipt in manifest.chunks
    ]
