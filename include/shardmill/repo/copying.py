"""Copying shards from one destination to another, without re-encoding."""

from collections.abc import Sequence
from pathlib import Path

from shardmill.errors import NotFoundError
from shardmill.metadata.manifest import Shard
from shardmill.names import short_hash
from shardmill.progress import Listener, Progress
from shardmill.repo.shards import download
from shardmill.repo.staging import Staging
from shardmill.storage.base import Storage
from shardmill.threads import ordered_map
from shardmill.units import human_size


def copy_shards(
    shards: Sequence[Shard],
    sources: Sequence[Storage],
    target: Staging,
    folder: Path,
    transfers: int,
    progress: Listener,
) -> None:
    """Stage shards at `target`, each from the first source that has it, by way of a local folder."""

    def copy(shard: Shard) -> int:
        file = folder / f"{short_hash(shard.path)}.part"
        for source in sources:
            try:
                download(source, shard, file)
                break
            except NotFoundError:
                if source is sources[-1]:
                    raise
        target.put(shard, file)
        file.unlink()
        return shard.size

    done, total = 0, sum(shard.size for shard in shards)
    for size in ordered_map(copy, shards, transfers, ahead=8 * transfers):
        done += size
        progress(
            Progress(f"Copied {human_size(done)} of {human_size(total)} to {target.storage.location}.", done, total)
        )
    if shards:
        target.flush()
