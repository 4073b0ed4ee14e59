"""What a run or a push takes in, as its plan holds it, and the ledger that results."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from shardmill.errors import CheckError, DataError
from shardmill.metadata.ledger import LedgerPart, LedgerRow, Mark, has_any, pack_keys, rows_in, unpack_keys
from shardmill.metadata.manifest import Receipt
from shardmill.metadata.paths import CommitId
from shardmill.metadata.records import Record
from shardmill.runtime.units import counted, list_some

OF_A_RUN = ""  # in place of a split: a run has one part for all its inputs


class Intake(Record):
    inputs: dict[str, LedgerPart] = {}  # by split. Their marks do not yet say what became of them
    others: tuple[LedgerPart, ...] = ()  # further parts for the partition's ledger, such as sightings
    is_from_drop_folder: bool = False
    listed_at: CommitId | None = None  # the primary's last commit when the drop folder was shared out
    absent: LedgerPart | None = None  # as they were taken: the partition's inputs that have moved or gone since
    forfeited: str = ""  # the members of its inputs whose rows are to be replaced or to go; 0 for an unknown one
    most_skipped: int = 0
    with_published_rows: str = ""  # the members that may not be skipped
    notes: tuple[str, ...] = ()  # of the files that it leaves

    @property
    def rows(self) -> list[LedgerRow]:
        """Those of a run's inputs."""
        return rows_in(self.inputs[OF_A_RUN].table()) if OF_A_RUN in self.inputs else []

    @property
    def protected(self) -> list[int]:
        return unpack_keys(self.with_published_rows)

    @property
    def parts(self) -> list[LedgerPart]:
        return [*self.inputs.values(), *self.others]

    @property
    def holds(self) -> str:
        """The ids of the inputs that other plans are to leave to this one."""
        if not self.is_from_drop_folder or OF_A_RUN not in self.inputs:
            return ""
        table = self.inputs[OF_A_RUN].table()
        return pack_keys(table["id"][~has_any(table, Mark.REPLACED | Mark.REPEATABLE)])

    def with_rows(self, rows: Collection[LedgerRow]) -> "Intake":
        return self.model_copy(update={"inputs": {OF_A_RUN: LedgerPart.of(rows)} if rows else {}})

    def with_fates(self, receipts: Collection[Receipt]) -> "Intake":
        """Return it with what the chunks say has become of each input."""
        marks = {member: Mark.EMPTY for receipt in receipts for member in unpack_keys(receipt.without_rows)}
        marks |= dict.fromkeys(skipped_in(receipts), Mark.SKIPPED)
        if not marks or OF_A_RUN not in self.inputs:
            return self
        return self.with_rows([row.marked(marks.get(row.member, 0)) for row in self.rows])

    def check_skips(self, members: Sequence[int], names: Sequence[str]) -> None:
        """Refuse to leave these inputs out, unless the spec allows that."""
        protected = set(self.protected) if members else set()
        for name in (name for member, name in zip(members, names, strict=True) if member in protected):
            raise DataError(
                f"{name} cannot be skipped, since the partition has its rows. Nothing was published.",
                'Put the whole file back. If its rows should go, run with --replace ("Replace" in Airflow).',
            )
        if len(members) > self.most_skipped:
            allowed = f"allows {self.most_skipped:,}" if self.most_skipped else "is not set"
            raise CheckError(
                f"{counted(len(members), 'input')} would be skipped ({list_some(list(names))}), but "
                f"`source.max_skipped` {allowed}. Nothing was published.",
                "Mend or remove them, or allow more.",
            )


def skipped_in(receipts: Iterable[Receipt]) -> list[int]:
    return list(chain.from_iterable(unpack_keys(receipt.skipped) for receipt in receipts))
