"""Purging each destination, until no copy of the rows is left there."""

from collections.abc import Collection

from shardmill.errors import CheckError, ShardmillError, TransientError
from shardmill.metadata.deletions import Deletion
from shardmill.metadata.head import Head
from shardmill.pipeline.failures import forget_failures
from shardmill.repo.destination import Destination
from shardmill.repo.proposal import AddRule, Proposal
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.storage.interface import BranchingStorage
from shardmill.upkeep.purging.copies import Purged, StoredCopies
from shardmill.upkeep.purging.held_copies import HeldCopies
from shardmill.upkeep.purging.repo_copies import RepoCopies
from shardmill.upkeep.purging.search import Search

_ROUNDS = 6  # a further one means that a writer has just taken a copy back


class Purge:
    def __init__(self, transaction: Transaction, rule: Deletion, head: Head, expire: Collection[str] = ()) -> None:
        """`head` has the dataset's columns. `expire` names the other configs of a Hub repo whose history may go."""
        self._destinations = [one for one in transaction.destinations.values() if one.has_own_files()]
        self._rule = rule.id
        self._search = Search(rule, head, transaction.finder)
        self._expire = expire

    def plan(self) -> list[Purged]:
        """Say what it will do once the rows have been deleted, or refuse."""
        return [self._copies_at(destination).outcome(is_done=False) for destination in self._destinations]

    def carry_out(self, after: ShardmillError | None = None) -> list[Purged]:
        """Go on past a destination that fails, and then raise with an account of each. So too `after` an error."""
        done, failures = [], {}
        for destination in self._destinations:
            forget_failures(destination.location)  # whose messages may quote a cell
            try:
                done.append(self._purge(destination))
            except ShardmillError as error:
                failures[destination.location] = error
        if first := after or next(iter(failures.values()), None):
            lines = [f"{location} is not purged: {error}" for location, error in failures.items()]
            lines += [*map(str, done), "Run the same command again to finish."]
            first.args = ("\n".join([str(after), *lines] if after else lines),)
            raise first
        return done

    def _purge(self, destination: Destination) -> Purged:
        """What shows that there are copies goes last, so this can resume. The head has none."""
        destination.settle(None)
        copies = self._copies_at(destination)
        outcome = copies.outcome(is_done=True)
        for _ in range(_ROUNDS):
            rule = copies.snapshot.head.deletions.get(self._rule)
            if rule is None and copies.snapshot.exists:
                raise CheckError(f"it lacks the rule {self._rule}, which has been lifted or has not reached it.")
            if copies.has_copies:
                copies.carry_out()
            elif rule and not rule.is_purged:  # and then look once more, for what a run has sent meanwhile
                Transaction({"purged": destination}).commit_each(self._mark)
            else:
                copies.finish()
                return outcome
            copies = self._copies_at(destination)
        raise TransientError("it still has copies of the rows, since others are at work there.")

    def _mark(self, base: Snapshot) -> Proposal:
        rule = base.head.deletions.get(self._rule)
        return Proposal("purge", [AddRule(rule.model_copy(update={"is_purged": True}))] if rule else [])

    def _copies_at(self, destination: Destination) -> StoredCopies:
        if isinstance(destination.storage, BranchingStorage):
            return RepoCopies(destination, destination.storage, self._search, self._expire)
        return HeldCopies(destination, self._search)
