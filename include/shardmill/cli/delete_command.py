"""The command that deletes rows, and lists and lifts the rules that keep them out."""

from pathlib import Path
from typing import Annotated

from typer import Option

import shardmill
from shardmill.cli.options import Json, LocationOrSpecArgument, OwnCredentials
from shardmill.cli.output import show, spinner, table
from shardmill.errors import SpecError


def delete(
    location: LocationOrSpecArgument,
    column: Annotated[str | None, Option(help="The column to look in. Without one, the rules are listed.")] = None,
    value: Annotated[list[str] | None, Option(help="A value whose rows must go; give it again for more.")] = None,
    values_from: Annotated[Path | None, Option(metavar="FILE", help="UTF-8 text with one value on each line.")] = None,
    purge: Annotated[bool, Option("--purge", help="Also destroy every stored copy. This cannot be undone.")] = False,
    expire: Annotated[
        list[str] | None, Option(metavar="CONFIG", help="Another config of the repo whose history --purge may squash.")
    ] = None,
    reason: Annotated[
        str | None, Option(help="Kept with the rule, where any reader of the dataset can see it.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    lift: Annotated[
        str | None, Option(metavar="RULE", help="Remove this rule, so that its rows may come back.")
    ] = None,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Remove the rows that have some values, and keep them out."""
    has_values = bool(value or values_from)
    is_deleting = any([column, has_values, purge, expire, reason, dry_run])
    if is_deleting and (lift or not column or not has_values):
        raise SpecError("give --column with --value or --values-from; or only --lift; or nothing, to list the rules.")
    values = [*(value or ()), *(_lines_of(values_from) if values_from else ())]
    with spinner() as progress:
        repository = shardmill.Repository(location, progress=progress, own_credentials=own_credentials)
        if column:
            deleted = repository.delete(column, values, purge, reason, expire=expire or (), dry_run=dry_run)
            result, text = deleted.model_dump(mode="json"), str(deleted)
        elif lift:
            result = repository.lift(lift).model_dump(mode="json")
            text = f"Lifted the rule {lift}. Its rows come back only by a restore, a run or a push."
        else:
            rules = repository.deletions()
            rows = [[one.id, f"{one.time:%Y-%m-%d}", one.column, f"{one.values:,}", one.reason or ""] for one in rules]
            result = {"rules": [rule.model_dump(mode="json") for rule in rules]}
            text = table(["Rule", "Day", "Column", "Values", "Reason"], rows, ()) if rules else "No rules."
    show(result, as_json, text)


def _lines_of(file: Path) -> list[str]:
    """Blank lines, and spaces around a value, are left out."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SpecError(f"{file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SpecError(f"{file} is not UTF-8 text. Save it as UTF-8, with one value on each line.") from None
    return [line.strip() for line in text.split("\n") if line.strip()]
