"""What the senders have delivered, in plain dicts that know nothing of how a dataset is stored."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Delivery:
    """One table, with each version that its sender has given it."""

    number: int
    versions: list  # each a dict from an id to (value, region)
    files: dict = field(default_factory=dict)  # by path, the version that lies there
    is_corrupt: bool = False
    seen: int | None = None  # the last version that a night has had before it
    is_settled: bool = False  # a night has seen its files where they lie now
    partition: str | None = None  # that has been seen to hold it
    held: int | None = None  # the version that it holds
    is_excused: bool = False  # the user has had its rows removed
    is_accepted: bool = False  # or has said that they stay as they are

    @property
    def latest(self):
        return len(self.versions) - 1

    @property
    def is_unseen_change(self):
        return self.latest > 0 and self.seen != self.latest


class Model:
    def __init__(self):
        self.deliveries = []
        self.deleted = set()

    def rows_of(self, delivery, version):
        return {row: cells for row, cells in delivery.versions[version].items() if row not in self.deleted}

    def observe(self, rows, may_lose=(), may_gain=()):
        """Check a dataset's rows, given as (partition, id, value, region), and note where each delivery is.

        Only the partitions of `may_lose` may have lost a delivery, and only those of `may_gain` have gained one.
        """
        assert [row for row, count in Counter(row[1] for row in rows).items() if count > 1] == [], "doubled"
        for delivery in self.deliveries:
            own = [row for row in rows if row[1] // 100 == delivery.number]
            if own:
                self._observe_held(delivery, own, may_gain)
            elif delivery.partition and self.rows_of(delivery, delivery.held):
                assert delivery.partition in may_lose, f"delivery {delivery.number} is lost"
                delivery.partition, delivery.held, delivery.is_excused = None, None, True

    def _observe_held(self, delivery, rows, may_gain):
        (partition,) = {row[0] for row in rows}
        found = {row: (value, region) for _, row, value, region in rows}
        versions = [number for number in range(delivery.latest + 1) if self.rows_of(delivery, number) == found]
        assert versions, f"delivery {delivery.number} has rows that no version of it had: {found}"
        assert partition == delivery.partition or partition in may_gain, f"{delivery.number} came into {partition}"
        delivery.partition, delivery.held, delivery.is_excused = partition, versions[-1], False

    def after_night(self):
        """A night that has ended well has taken, or accounted for, all that lies in the folder."""
        for delivery in self.deliveries:
            if delivery.files and not delivery.is_corrupt:
                has_rows = self.rows_of(delivery, delivery.latest)
                assert delivery.partition or delivery.is_excused or not has_rows, f"{delivery.number} was passed over"
                delivery.seen, delivery.is_settled = max(delivery.files.values()), True

    def outdated(self):
        """Return the deliveries of which a night has seen a later version than the dataset has."""
        return [
            delivery.number
            for delivery in self.deliveries
            if delivery.partition and not delivery.is_accepted and (delivery.seen or 0) > delivery.held
        ]
