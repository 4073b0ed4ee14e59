"""What a new attempt takes over from earlier ones and from the published partition, and why it leaves the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardmill.errors import DamagedError, ExpiredError
from shardmill.metadata import paths
from shardmill.metadata.manifest import Receipt
from shardmill.metadata.published_chunks import receipts_in
from shardmill.pipeline.journal import Journal
from shardmill.pipeline.plan import CODE_KEYS, Job
from shardmill.repo.destination import Destination
from shardmill.repo.snapshot import Snapshot
from shardmill.sources.generators import GeneratorSource
from shardmill.sources.grouping import Finished
from shardmill.units import counted

_WORDS = {  # for the keys of a basis that are not the spec's own
    "code": "the generator's code",
    "version": "`source.version`",
    "params": "the params",
    "reading": "the way in which the files are read",
    "labels": "the labels",
    "metadata": "the metadata files",
}
_INPUTS_CHANGED = "their inputs have changed or gone"
_HOW_TO_VOUCH = (
    "If that does not affect their rows, stop this run now and start it with --keep-finished "
    '("Keep finished chunks" in Airflow)'
)


@dataclass(frozen=True)
class Reuse:
    """What the work that is there already means for a job."""

    job: Job  # with its inputs grouped around the finished chunks
    unusable: set[str]  # attempts whose receipts no longer count
    published: list[Receipt] = field(default_factory=list)  # chunks that are kept as they are
    vouched: list[Receipt] = field(default_factory=list)  # made by other code, and now marked as made by this
    warnings: list[str] = field(default_factory=list)


def find_reuse(job: Job, primary: Destination, snapshots: Sequence[Snapshot], journal: Journal) -> Reuse:
    """`snapshots` are those of all the destinations, the primary's first."""
    unusable, why_unusable = _unusable_attempts(job, snapshots, journal)
    if job.spec is None or job.is_trial:  # the name of such a run stands for all of its inputs
        return Reuse(job, unusable)
    unpublished = journal.receipts_of(journal.open_attempts - unusable)
    published, warnings = _published_receipts(job, snapshots[0])

    acceptable = [receipt for receipt in (*published, *unpublished) if _is_acceptable(job, receipt)]
    acceptable.sort(key=lambda receipt: receipt.made_from.basis != job.basis)  # those that need no vouching first
    # Without `incremental`, files are grouped as in a clean run, since splits may go by position.
    if acceptable and (job.incremental or isinstance(job.source, GeneratorSource)):
        reserved = frozenset(receipt.chunk for receipt in published if _is_acceptable(job, receipt))
        job = job.model_copy(update={"source": job.source.regrouped(Finished(acceptable, reserved))})
    kept = _best_of_each_chunk(job, acceptable)

    elsewhere = _receipts_of_other_plans(job, primary, snapshots[0], journal)
    warnings += _dropped("finished", {why_unusable: _not_among(kept, journal.receipts_of(unusable))})
    warnings += _dropped("finished", _by_reason(job, _not_among(kept, [*unpublished, *elsewhere])))
    outdated = _by_reason(job, _not_among(kept, published))
    outdated.pop(_INPUTS_CHANGED, None)  # which is what `incremental` is for
    warnings += _dropped("published", outdated)
    return Reuse(
        job,
        unusable,
        published=[one for one in published if kept.get(one.chunk) is one and one.made_from.basis == job.basis],
        vouched=[
            receipt.model_copy(update={"made_from": job.recipe(chunk)})
            for chunk, receipt in kept.items()
            if receipt.made_from.basis != job.basis
        ],
        warnings=warnings,
    )


def _unusable_attempts(job: Job, snapshots: Sequence[Snapshot], journal: Journal) -> tuple[set[str], str]:
    """Return the attempts whose receipts must not count whatever they were made from, and the reason."""
    if job.force:
        return journal.open_attempts, "the run is forced"
    if journal.has_failed(job.settings.checks) and not job.keep_finished:
        return journal.open_attempts, "their rows failed these same checks"
    if len({snapshot.head.manifest_of(job.partition) for snapshot in snapshots}) > 1:
        return set(), ""  # a replica lags, and their shards are still needed to catch it up
    state = snapshots[0].head.state_of(job.partition)
    return journal.stale_attempts(state.id), "the partition has changed since they were planned"


def _published_receipts(job: Job, primary: Snapshot) -> tuple[list[Receipt], list[str]]:
    """Return the receipts in the partition's manifest, or else a warning that says why it has none."""
    if not job.incremental or job.force or job.partition not in primary.head.partitions:
        return [], []
    try:
        manifest = primary.manifest(job.partition)
    except (DamagedError, ExpiredError):
        return [], [f"The manifest of partition {job.partition} is damaged, so every chunk is made again."]
    if not manifest.chunks:
        return [], [f"Partition {job.partition} was published without `incremental`, so it is made in full once more."]
    manifest.check_understood()
    return receipts_in(manifest), []


def _changes(job: Job, receipt: Receipt) -> list[str]:
    """Return the keys of all that a chunk depended on, besides its inputs, and that is now otherwise."""
    return sorted({key for key, _ in job.basis.items() ^ receipt.made_from.basis.items()})


def _is_acceptable(job: Job, receipt: Receipt) -> bool:
    return set(_changes(job, receipt)) <= (CODE_KEYS if job.keep_finished else set())


def _best_of_each_chunk(job: Job, receipts: Iterable[Receipt]) -> dict[int, Receipt]:
    inputs = {chunk: job.source.inputs(chunk) for chunk in job.chunks}
    best: dict[int, Receipt] = {}
    for receipt in receipts:
        if receipt.made_from.inputs == inputs.get(receipt.chunk):
            best.setdefault(receipt.chunk, receipt)
    return best


def _receipts_of_other_plans(job: Job, primary: Destination, snapshot: Snapshot, own: Journal) -> list[Receipt]:
    """Return what unfinished runs of this partition have made with other params or settings."""
    receipts = []
    for run in primary.runs():
        if paths.partition_of_run(run) == job.partition and run != own.run:
            journal = Journal(primary.staging(run))
            receipts += journal.receipts_of(journal.unfinished_spec_runs(snapshot.head.state_of(job.partition).id))
    return receipts


def _not_among(kept: Mapping[int, Receipt], receipts: Iterable[Receipt]) -> list[Receipt]:
    """Return the receipts whose work no kept chunk stands for. Several attempts at one chunk count once."""
    distinct = {(receipt.chunk, receipt.made_from.inputs): receipt for receipt in receipts}
    kept_work = {(chunk, receipt.made_from.inputs) for chunk, receipt in kept.items()}
    return [receipt for work, receipt in distinct.items() if work not in kept_work]


def _by_reason(job: Job, receipts: Iterable[Receipt]) -> dict[str, list[Receipt]]:
    reasons = defaultdict(list)
    for receipt in receipts:
        reasons[_reason(job, receipt)].append(receipt)
    return reasons


def _reason(job: Job, receipt: Receipt) -> str:
    if _is_acceptable(job, receipt):
        return _INPUTS_CHANGED if receipt.made_from.inputs else "`chunks` is now lower"
    changes = _changes(job, receipt)
    reason = "of a change to " + " and ".join(_WORDS.get(key, f"`{key}`") for key in changes)
    return f"{reason}. {_HOW_TO_VOUCH}" if set(changes) <= CODE_KEYS else reason


def _dropped(kind: str, reasons: Mapping[str, Sequence[Receipt]]) -> list[str]:
    return [
        f"Not reusing {counted(len(receipts), f'{kind} chunk')}, because {reason}."
        for reason, receipts in reasons.items()
        if receipts
    ]
