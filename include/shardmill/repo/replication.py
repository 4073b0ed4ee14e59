"""Copying partitions from one destination to another, without re-encoding."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardmill.errors import ConflictError, ExpiredError, NotFoundError, SpecError, TransientError
from shardmill.metadata.manifest import Shard
from shardmill.metadata.paths import Note
from shardmill.names import short_hash, unique_id
from shardmill.repo.change import Result
from shardmill.repo.commit import commit
from shardmill.repo.destination import Destination
from shardmill.repo.guards import check_proposal
from shardmill.repo.log import Log
from shardmill.repo.proposal import Proposal, StoreLedgerPart
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.staging import Staging
from shardmill.repo.stored_shards import download
from shardmill.runtime.progress import Listener, Progress
from shardmill.runtime.threads import ordered_map
from shardmill.runtime.units import human_size, list_some
from shardmill.storage.interface import Storage

Choose = Callable[[Snapshot, Snapshot], Proposal]  # from the target's snapshot and the source's

_ROUNDS = 20  # each further one means that the source has changed the very partitions that are being copied
_OVERSHOOT = 1.07  # a shard ends on a row group, so it may pass its `shard_size`; a scheme's limit leaves this room


@dataclass
class Copier:
    """Gives a staging the shards that it lacks, by way of a local folder."""

    target: Staging
    folder: Path
    transfers: int
    progress: Listener
    announce: bool = False  # leave a note before the first shard, so that `gc` leaves the staging alone
    copied: list[Shard] = field(default_factory=list)
    has_begun: bool = False

    def begin(self) -> None:
        if self.announce and not self.has_begun:
            self.target.write_note(Note(f"copy-{unique_id()}", "plan", int(time.time())))
        self.has_begun = True

    def copy_missing(self, shards: Sequence[Shard], sources: Sequence[Storage], log: Log | None = None) -> None:
        """Each shard comes from the first source that has it. `log` is the target's, if it may once have had them."""
        faults = self.target.faults(shards, log)
        missing = [shard for shard in shards if shard.path in faults]
        if not missing:
            return
        self._check_sizes(missing)
        self.has_begun = False  # each round leaves a note, since `gc` may have removed the last
        self.begin()
        done, total = 0, sum(shard.size for shard in missing)
        for shard in ordered_map(lambda one: self._copy(one, sources), missing, self.transfers, 8 * self.transfers):
            self.copied.append(shard)
            done += shard.size
            message = f"Copied {human_size(done)} of {human_size(total)} to {self.target.storage.location}."
            self.progress(Progress(message, done, total))
        self.target.flush()

    def _check_sizes(self, shards: Sequence[Shard]) -> None:
        location, largest = self.target.storage.location, max(shards, key=lambda shard: shard.size)
        limit = location.scheme.largest_shard
        if limit and largest.size > _OVERSHOOT * limit:
            raise SpecError(
                f"{location} takes shards of up to {human_size(limit)}, and {largest.path} has "
                f"{human_size(largest.size)}. Nothing was copied.",
                "Publish that partition again with a smaller `shard_size`.",
            )

    def _copy(self, shard: Shard, sources: Sequence[Storage]) -> Shard:
        file = self.folder / f"{short_hash(shard.path)}.part"
        for source in sources:
            try:
                download(source, shard, file)
                break
            except NotFoundError:
                if source is sources[-1]:
                    raise
        self.target.put(shard, file)
        file.unlink()
        return shard


def replicate(
    target: Destination,
    read_source: Callable[[], Snapshot],
    partitions: Collection[str],
    choose: Choose,
    copier: Copier,
) -> list[Result]:
    """Commit at `target` what `choose` takes from the source, and again for as long as the source changes meanwhile."""

    def decide(base: Snapshot) -> Proposal:
        # The source is read after the target's head, so a commit that lands never undoes a later decision.
        source = read_source()
        try:
            proposal = replace(choose(base, source), source=source)
            proposal = proposal.with_more(map(StoreLedgerPart, proposal.gather_ledger_parts(base).values()))
            check_proposal(base, proposal)  # before anything is sent
            manifests = [manifest for manifest in proposal.manifests.values() if manifest]
            shards = [shard for manifest in manifests for shard in manifest.shards]
            copier.copy_missing(shards, [source.storage], Log(base) if proposal.restored else None)
        except (NotFoundError, ExpiredError):
            if _has_changed(source, read_source(), partitions):
                raise ConflictError(f"{source.location} changed while it was being copied.") from None
            if target.snapshot_for_writing().version != base.version:  # and has replaced a split that was to stay
                raise ConflictError(f"{base.location}: another writer committed first.") from None
            raise
        return proposal

    results = []
    for _ in range(_ROUNDS):
        results.append(commit(target, copier.target, decide))
        if not _has_changed(results[-1].proposal.source, read_source(), partitions):
            return results
    raise TransientError(
        f"partition {list_some(sorted(partitions))} changed each time it was copied to {target.location}."
    )


def _has_changed(before: Snapshot | None, after: Snapshot, partitions: Collection[str]) -> bool:
    return before is None or any(before.head.state_of(name) != after.head.state_of(name) for name in partitions)
