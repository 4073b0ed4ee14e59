"""The receipts that an incremental spec leaves in its manifest, without what the manifest says already."""

from collections import defaultdict
from collections.abc import Iterable

from shardmill.metadata import paths
from shardmill.metadata.manifest import Manifest, Part, Receipt, Shard
from shardmill.names import short_hash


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
    return Manifest(
        partition=manifest.partition, splits=manifest.splits, chunks=tuple(chunks), modules=dict(sorted(common))
    )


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
    depends_on = receipt.depends_on and receipt.depends_on.model_copy(update={"modules": dict(sorted(modules.items()))})
    return receipt.model_copy(update={"splits": splits, "depends_on": depends_on})
