"""Purging one destination, until no copy of the rows is left there."""

from collections.abc import Collection

from shardmill.errors import CheckError, TransientError
from shardmill.metadata.deletions import Deletion
from shardmill.repo.destination import Destination
from shardmill.repo.transaction import Transaction
from shardmill.storage.interface import BranchingStorage
from shardmill.upkeep.purging.copies import Purged, StoredCopies
from shardmill.upkeep.purging.held_copies import HeldCopies
from shardmill.upkeep.purging.repo_copies import RepoCopies

_ROUNDS = 5  # a further one means that a writer has just taken a copy back


def plan_purge(destination: Destination, transaction: Transaction, rule: Deletion, expire: Collection[str]) -> Purged:
    """Say what `purge` will do once the rows have been deleted, or refuse."""
    return _copies_at(destination, transaction, rule, expire).outcome(is_done=False)


def purge(destination: Destination, transaction: Transaction, rule: Deletion, expire: Collection[str]) -> Purged:
    """Destroy the copies, of which the head has none. What shows that there are some goes last, so this can resume."""
    destination.settle(None)
    copies = _copies_at(destination, transaction, rule, expire)
    outcome = copies.outcome(is_done=True)
    for _ in range(_ROUNDS):
        if rule.id not in copies.snapshot.head.deletions:
            raise CheckError(
                f"{destination.location}: the rule {rule.id} has just been lifted, so the purge has ended."
            )
        if not copies.has_copies:
            copies.finish()
            return outcome
        copies.carry_out()
        copies = _copies_at(destination, transaction, rule, expire)
    raise TransientError(f"{destination.location} still has copies of the rows, since others are at work there.")


def _copies_at(
    destination: Destination, transaction: Transaction, rule: Deletion, expire: Collection[str]
) -> StoredCopies:
    if isinstance(destination.storage, BranchingStorage):
        return RepoCopies(destination, destination.storage, transaction.finder, rule, expire)
    return HeldCopies(destination, transaction.finder, rule)
