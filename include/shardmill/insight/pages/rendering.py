"""Making a page from its template, and writing it where nothing is lost by that."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from shardmill.errors import ShardmillError, SpecError, disk_errors
from shardmill.insight.findings import Finding, moment_text, shortened
from shardmill.locations import PathOrUrl, is_url
from shardmill.metadata import paths
from shardmill.names import printable
from shardmill.runtime.units import counted, human_count, human_size, list_some
from shardmill.spec.loading import SUFFIXES

_NAME_A_PAGE = "Nothing was written. Name another file for the page, such as report.html."


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("shardmill.insight.pages", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value, kept="\n\t") if type(value) is str else value,
    )
    templates.filters |= {
        "commas": "{:,}".format,
        "counted": counted,
        "human": human_count,
        "listed": list_some,
        "moment": moment_text,
        "short": shortened,
        "size": human_size,
        "with_code": _with_code,
    }
    return templates.get_template(template).render(**values)


def render_failure(name: str, cause: object) -> str:
    return render("failure.html", name=name, failure=f"At {moment_text(datetime.now(UTC))}: {cause}")


def _with_code(finding: Finding) -> Markup:
    """Escape a finding's text, and set the commands that it advises as code. Any other backtick is just that."""
    text = escape(finding.text).replace("`accept`", Markup("<samp>accept</samp>"))
    for command in finding.commands:
        text = Markup("<code>{}</code>").format(command).join(text.split(escape(f"`{command}`")))
    return text


@contextmanager
def failure_as_page(output: PathOrUrl, name: str) -> Iterator[None]:
    """Leave no earlier page standing where the spec is broken, or the dataset cannot be read."""
    _check_may_write(output)
    try:
        yield
    except ShardmillError as error:
        write_page(output, render_failure(name, error))
        raise


def _check_may_write(output: PathOrUrl) -> None:
    """Refuse to replace anything but a web page, and to add a file that would be taken for a spec or for data."""
    if is_url(os.fspath(output)):
        raise SpecError(f"the page is written to a local file, found {output}.", _NAME_A_PAGE)
    with disk_errors(output):
        file = Path(os.path.realpath(output))
        for folder in file.parents:
            is_reserved = file.relative_to(folder).parts[0] in (paths.DATA, paths.META, paths.CARD)
            if is_reserved and (folder / paths.META).is_dir():
                raise SpecError(f"{output} is among the files of the dataset at {folder}.", _NAME_A_PAGE)
        if file.suffix.lower() in (*SUFFIXES, ".parquet"):
            raise SpecError(f"{output} is the name of a spec or of a Parquet file.", _NAME_A_PAGE)
        if file.is_file() and file.suffix.lower() not in (".html", ".htm") and not _is_page_or_empty(file):
            raise SpecError(f"{output} is no web page, and this page would replace it.", _NAME_A_PAGE)


def _is_page_or_empty(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(1000)
    return not start or start.lstrip().lower().startswith(b"<!doctype html")


def write_page(output: PathOrUrl, page: str) -> None:
    with disk_errors(output):
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        Path(output).write_text(page, encoding="utf-8", errors="backslashreplace")
