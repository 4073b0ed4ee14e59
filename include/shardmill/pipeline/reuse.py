"""What a new attempt takes over from earlier ones and from the published partition, and why it leaves the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial

from shardmill.compat.format2 import upgrade_receipts
from shardmill.convert.media import are_unchanged
from shardmill.errors import DamagedError, ExpiredError
from shardmill.metadata import paths
from shardmill.metadata.manifest import Dependencies, Receipt, SpecRecipe, receipts_in
from shardmill.pipeline.absent_inputs import keep_chunks_of_absent
from shardmill.pipeline.journal import Journal
from shardmill.pipeline.plan import CODE_KEYS, Plan
from shardmill.pipeline.shared_types import with_known_schema, with_shared_types
from shardmill.provenance.freshness import changes_between, in_words
from shardmill.repo.destination import Destination
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.caching import cached_property
from shardmill.runtime.units import counted
from shardmill.sources.generator import GeneratorSource
from shardmill.sources.memory import MemorySource
from shardmill.sources.source import Finished, Worker
from shardmill.sources.user_code import Code
from shardmill.storage.local_files import LocalNames

_INPUTS_CHANGED = "their inputs have changed or gone"
_HOW_TO_VOUCH = (
    "If that does not affect their rows, stop this run now and start it with --keep-finished "
    '("Keep finished chunks" in Airflow)'
)


class _Review:
    """Compares receipts with what the plan would make their chunks from now. Their own inputs are left to `regroup`."""

    def __init__(self, plan: Plan, worker: Worker) -> None:
        self.plan = plan
        self._basis = plan.basis
        self._worker = worker
        self._has_same_media = cache(partial(are_unchanged, names=LocalNames(worker.folder, plan.source.roots)))
        self._file_now = cache(lambda name: self._code.modules_now([name]) if self._code else {})

    def changes(self, receipt: Receipt) -> list[str]:
        """Return the keys of all in the receipt's basis that has changed, or else the name of a file that has."""
        modules, read = receipt.dependencies.modules, receipt.dependencies.read
        then = SpecRecipe(basis=receipt.made_from.basis, modules=modules)
        now = SpecRecipe(basis=self._basis, modules=self._files_now(modules) if "code" in self._basis else {})
        return changes_between(then, now) or sorted(dict(read.items() - self._files_now(read).items()))[:1]

    def objection(self, receipt: Receipt) -> str | None:
        """Return why the receipt's chunk cannot be kept, if there is a reason."""
        changes = [key for key in self.changes(receipt) if key not in receipt.moot]
        is_only_code = set(changes) <= {*CODE_KEYS, *receipt.dependencies.read}
        if changes and not (is_only_code and self.plan.keep_finished):
            reason = f"of a change to {in_words(changes)}"
            return f"{reason}. {_HOW_TO_VOUCH}" if is_only_code else reason
        if any(rule not in self.plan.deletions for rule in receipt.left_out):
            return "a rule that kept some of their rows out has been lifted"
        if not self.plan.has_known_types(receipt):
            return "other files need a wider type for one of their columns"
        embedded = receipt.dependencies.embedded
        if embedded and not self._has_same_media(embedded):
            return _INPUTS_CHANGED
        return None

    def vouch(self, receipt: Receipt) -> Receipt:
        """Return the receipt as if the code that is there now had made its chunk."""
        dependencies = receipt.dependencies
        modules = self._files_now(dependencies.modules) | self.plan.modules
        update = {
            "made_from": receipt.made_from.model_copy(update={"basis": self._basis}),
            "depends_on": Dependencies(modules=modules, embedded=dependencies.embedded),
            "moot": tuple(key for key in receipt.moot if key not in self.changes(receipt)),
        }
        return receipt.model_copy(update=update)

    def _files_now(self, names: Iterable[str]) -> dict[str, str]:
        return {name: digest for one in names for name, digest in self._file_now(one).items()}

    @cached_property
    def _code(self) -> Code | None:
        source = self.plan.source
        return Code.of(source.reference, self._worker.folder) if isinstance(source, GeneratorSource) else None


def with_reuse(
    plan: Plan, primary: Destination, snapshots: Sequence[Snapshot], journal: Journal, worker: Worker
) -> tuple[Plan, list[Receipt]]:
    """Return the plan with its inputs grouped around the finished chunks, and its types settled.

    Also return the receipts that other code has made, and that are now marked as made by this.
    """
    unusable, why_unusable = _unusable_attempts(plan, snapshots, journal)
    plan = with_known_schema(plan, snapshots[0].head.schema_without({plan.partition}))
    review = _Review(plan, worker)
    unpublished = journal.receipts_of(journal.open_attempts - unusable)
    usable = [receipt for receipt in unpublished if not review.objection(receipt)]
    confirmed = {receipt.dependencies.name for receipt in usable if not review.changes(receipt)}
    plan = plan.having(retired=tuple(sorted(journal.retired_attempts | unusable)), confirmed=tuple(sorted(confirmed)))
    if plan.spec is None or plan.is_trial:  # the name of such a run stands for all of its inputs
        return with_shared_types(plan, {}, worker), []
    published, warnings = _published_receipts(plan, snapshots[0])
    published = upgrade_receipts(published, plan.source, worker)
    plan = keep_chunks_of_absent(plan, published, lambda receipt: not review.objection(receipt))
    # An input that was skipped is tried again.
    usable_published = [
        one
        for one in published
        if plan.pinned.get(one.chunk) == one.made_from.inputs or not (one.skipped or review.objection(one))
    ]

    # Those that need no vouching come first.
    acceptable = sorted([*usable_published, *usable], key=lambda receipt: bool(review.changes(receipt)))
    # Without `incremental`, files are grouped as in a clean run, since splits may go by position.
    if acceptable and (plan.incremental or isinstance(plan.source, GeneratorSource)):
        reserved = frozenset(receipt.chunk for receipt in usable_published)
        finished = Finished([one for one in acceptable if one.chunk not in plan.pinned], reserved)
        plan = plan.having(source=plan.source.regroup_around(finished))
    plan = with_shared_types(plan, _best_of_each_chunk(plan, acceptable), worker)
    kept = _best_of_each_chunk(
        plan,
        (one for one in acceptable if plan.pinned.get(one.chunk) == one.made_from.inputs or plan.has_known_types(one)),
    )
    review.plan = plan

    if isinstance(plan.source, MemorySource):  # a night without input has no use for any chunk
        return plan, []
    elsewhere = _receipts_of_other_plans(plan, primary, snapshots[0], journal)
    warnings += _warn_of_dropped("finished", {why_unusable: _not_among(kept, journal.receipts_of(unusable))})
    warnings += _warn_of_dropped("finished", _by_reason(review, _not_among(kept, [*unpublished, *elsewhere])))
    outdated = _by_reason(review, [one for one in _not_among(kept, published) if not one.skipped])
    outdated.pop(_INPUTS_CHANGED, None)  # which is what `incremental` is for
    warnings += _warn_of_dropped("published", outdated)
    unchanged = [one for one in published if kept.get(one.chunk) is one and not review.changes(one)]
    vouched = [review.vouch(receipt) for receipt in kept.values() if review.changes(receipt)]
    return plan.having(kept=(*unchanged, *vouched), warnings=(*plan.warnings, *warnings)), vouched


def _unusable_attempts(plan: Plan, snapshots: Sequence[Snapshot], journal: Journal) -> tuple[set[str], str]:
    """Return the attempts whose receipts must not count whatever they were made from, and the reason."""
    if plan.force:
        return journal.open_attempts, "the run is forced"
    if not plan.keep_finished and journal.was_refused(by=plan.settings.checks):
        return journal.open_attempts, "their rows failed these same checks"
    if not plan.keep_finished and not plan.replace and journal.was_refused(by=None):
        return journal.open_attempts, "their rows were refused as a replacement, and this run has no --replace"
    if len({snapshot.head.manifest_of(plan.partition) for snapshot in snapshots}) > 1:
        return set(), ""  # a replica lags, and their shards are still needed to catch it up
    state = snapshots[0].head.state_of(plan.partition)
    return journal.stale_attempts(state.id), "the partition has changed since they were planned"


def _published_receipts(plan: Plan, primary: Snapshot) -> tuple[list[Receipt], list[str]]:
    """Return the receipts in the partition's manifest, or else a warning that says why it has none."""
    if not plan.incremental or plan.force or plan.partition not in primary.head.partitions:
        return [], []
    try:
        manifest = primary.manifest(plan.partition)
    except (DamagedError, ExpiredError):
        return [], [f"The manifest of partition {plan.partition} is damaged, so every chunk is made again."]
    if not manifest.chunks and manifest.shards:
        is_pushed = any(part.origin and not part.origin.spec for part in manifest.splits.values())
        how = "holds the rows of a push" if is_pushed else "was published without `incremental`"
        return [], [f"Partition {plan.partition} {how}, so it is made in full once more."]
    manifest.check_understood()
    return receipts_in(manifest), []


def _best_of_each_chunk(plan: Plan, receipts: Iterable[Receipt]) -> dict[int, Receipt]:
    inputs = {chunk: plan.inputs(chunk) for chunk in plan.chunks}
    best: dict[int, Receipt] = {}
    for receipt in receipts:
        if receipt.made_from.inputs == inputs.get(receipt.chunk):
            best.setdefault(receipt.chunk, receipt)
    return best


def _receipts_of_other_plans(plan: Plan, primary: Destination, snapshot: Snapshot, own: Journal) -> list[Receipt]:
    """Return what unfinished runs of this partition have made with other params or settings."""
    receipts = []
    for run in primary.runs():
        if paths.partition_of_run(run) == plan.partition and run != own.run:
            journal = Journal(primary.staging(run))
            receipts += journal.receipts_of(journal.unfinished_spec_runs(snapshot.head.state_of(plan.partition).id))
    return receipts


def _not_among(kept: Mapping[int, Receipt], receipts: Iterable[Receipt]) -> list[Receipt]:
    """Return the receipts whose work no kept chunk stands for. Several attempts at one chunk count once."""
    distinct = {(receipt.chunk, receipt.made_from.inputs): receipt for receipt in receipts}
    kept_work = {(chunk, receipt.made_from.inputs) for chunk, receipt in kept.items()}
    return [receipt for work, receipt in distinct.items() if work not in kept_work]


def _by_reason(review: _Review, receipts: Iterable[Receipt]) -> dict[str, list[Receipt]]:
    reasons = defaultdict(list)
    for receipt in receipts:
        unplanned = _INPUTS_CHANGED if receipt.made_from.inputs else "`chunks` is now lower"
        reasons[review.objection(receipt) or unplanned].append(receipt)
    return reasons


def _warn_of_dropped(kind: str, reasons: Mapping[str, Sequence[Receipt]]) -> list[str]:
    return [
        f"Not reusing {counted(len(receipts), f'{kind} chunk')}, because {reason}."
        for reason, receipts in reasons.items()
        if receipts
    ]
