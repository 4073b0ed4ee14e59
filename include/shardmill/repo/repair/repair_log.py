"""Mending a log that has damaged records, from the commits before and after them. Nothing here deletes a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from shardmill.compat import format1
from shardmill.metadata.head import Head
from shardmill.metadata.log_records import Commit, changed_schemas, transitions
from shardmill.metadata.paths import CommitId
from shardmill.repo.commit import now, upgrade
from shardmill.repo.destination import Destination
from shardmill.repo.repair.salvage import OPERATION, Salvage, undo
from shardmill.repo.staging import Staging
from shardmill.runtime.units import listed
from shardmill.storage.retries import retried


@dataclass(frozen=True)
class _Gap:
    """One or more unreadable records in a row, and the heads on either side of them."""

    last: CommitId
    before: Head
    after: Head
    time: datetime  # that of the next commit


def mend_log(destination: Destination, staging: Staging) -> str | None:
    """Bridge each gap that damaged records leave in the log, and say what was done."""

    def attempt() -> str | None:
        snapshot = destination.writable()
        if snapshot.is_format_1:
            if not format1.read_history(snapshot.storage).damage:
                return None
            upgrade(destination, snapshot, staging)
            return "started a log without the damaged records of earlier snapshots"
        salvage = Salvage(snapshot)
        stand_ins = list(_stand_ins(salvage))
        for commit in (*salvage.recalled, *stand_ins):
            destination.write_stand_in(destination.writable(), commit)
        done = []
        if salvage.recalled:
            done.append(f"took commit {_numbers(salvage.recalled)} of its log from an earlier revision")
        if stand_ins:
            done.append(f"worked out commit {_numbers(stand_ins)} of its log from those before and after it")
        return "; ".join(done) or None

    return retried(attempt, conflicts=True)


def _stand_ins(salvage: Salvage) -> Iterator[Commit]:
    """Yield a commit for each gap, newest first. Each leads to the head that the gap's last commit led to."""
    head = salvage.snapshot.head
    gaps, snapshots = _find_gaps(salvage)
    lost = set(head.tags.values()) - snapshots
    for gap in gaps:
        detours = salvage.detours(gap.before, gap.after, lost)
        lost -= {step.snapshot for step in detours}
        yield Commit(
            operation=OPERATION,
            time=gap.time,
            snapshot=gap.after.snapshot,
            partitions=transitions(gap.before, gap.after),
            schemas=changed_schemas(gap.before, gap.after),
            number=gap.last.number,
            parent=gap.before.commit,
            tags=salvage.tags_of_record(head),  # later commits set or delete theirs again
            removed=salvage.removed_between(gap.before, gap.after),
            earlier=detours,
            replaces=gap.last.name,
        )


def _find_gaps(salvage: Salvage) -> tuple[list[_Gap], set[str]]:
    """Undo the log from the head. Return its gaps, newest first, and the snapshots that were passed."""
    gaps, snapshots = [], set()
    head, time = salvage.snapshot.head, now()
    while head.commit:
        for commit in salvage.segment_from(head.commit):
            snapshots |= {step.snapshot for step in (commit, *commit.earlier)}
            head, time = undo(head, commit), commit.time or time
        if head.commit:
            snapshots.add(head.snapshot)
            gaps.append(_Gap(head.commit, salvage.head_below(head.commit.number, hint=head), head, time))
            head = gaps[-1].before
    return gaps, snapshots


def _numbers(commits: list[Commit]) -> str:
    return listed([str(number) for number in sorted(commit.number for commit in commits)])
