"""What `alter` has done to a dataset's columns, as far as later writers must know it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Self

from shardmill.arrow.schemas import quoted
from shardmill.errors import DataError
from shardmill.metadata.records import Record


class ColumnHistory(Record):
    renamed: dict[str, str] = {}  # by each earlier name, the one that the column has now
    dropped: tuple[str, ...] = ()  # under any name that they had
    added: tuple[str, ...] = ()
    made_by: dict[str, tuple[str, ...]] = {}  # by column, the alterations that have added it or given it other values

    @classmethod
    def union(cls, histories: Iterable[Self]) -> Self:
        """Where they disagree, the last counts."""
        histories = list(histories)
        return cls(
            renamed={old: new for one in histories for old, new in one.renamed.items()},
            dropped=tuple(sorted({name for one in histories for name in one.dropped})),
            added=tuple(sorted({name for one in histories for name in one.added})),
            made_by={name: makers for one in histories for name, makers in one.made_by.items()},
        )

    def then(
        self, drop: Collection[str], rename: Mapping[str, str], add: Collection[str], made: Mapping[str, str]
    ) -> "ColumnHistory":
        """Return the history after these changes, which are made in this order. `made` names their alteration."""
        renamed = {old: rename.get(new, new) for old, new in self.renamed.items() if new not in drop} | dict(rename)
        dropped = {*self.dropped, *drop, *(self.renamed.keys() - renamed.keys())}
        dropped |= {rename[name] for name in self.replaced & rename.keys()}
        made_by = {rename.get(name, name): one for name, one in self.made_by.items() if name not in drop}
        made_by |= {name: tuple(dict.fromkeys([*made_by.get(name, ()), one])) for name, one in made.items()}
        return ColumnHistory(
            renamed={old: new for old, new in sorted(renamed.items()) if old != new},
            dropped=tuple(sorted(dropped - {new for old, new in rename.items() if old not in self.replaced})),
            added=tuple(sorted({*(rename.get(name, name) for name in self.added if name not in drop), *add})),
            made_by=dict(sorted(made_by.items())),
        )

    @property
    def replaced(self) -> set[str]:
        """The columns that have been added under the name of a dropped one."""
        return set(self.dropped).intersection(self.added)

    @property
    def given(self) -> set[str]:
        """The names that `alter` has given. In an earlier snapshot, another column may have had one of them."""
        return {*self.added, *self.renamed.values()}

    def earlier_names(self, column: str) -> list[str]:
        """With dots, the column is a field of a struct."""
        return [name for old, new in self.renamed.items() if (name := renamed_in(column, {new: old})) != column]

    def check_not_taken_away(self, new_columns: Iterable[str], where: str) -> None:
        """Refuse a column that the dataset lacks because it has been renamed or dropped."""
        for name in new_columns:
            if new_name := self.renamed.get(name):
                raise DataError(
                    f"{where}: column {quoted(name)} has been renamed to {quoted(new_name)} by `alter`.",
                    f"Give it that name. For files, `rename: {{{name}: {new_name}}}` or --rename does that.",
                )
            if name in self.dropped:
                raise DataError(
                    f"{where}: column {quoted(name)} has been dropped by `alter`.",
                    f"Leave it out. For files, `drop: [{name}]` or --drop does that. To have it again, use `restore` "
                    "or `alter --add`.",
                )


def renamed_in(column: str, rename: Mapping[str, str]) -> str:
    """Return the name of a column, or with dots that of a struct's field, after a renaming of whole columns."""
    first, dot, rest = column.partition(".")
    return rename.get(column) or rename.get(first, first) + dot + rest
