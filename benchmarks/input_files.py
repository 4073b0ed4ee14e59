"""Input files of over 100 MB, made once in .state/bench from the Linux kernel's C source (GPL-2.0)."""

import csv
import json
import tarfile
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data import debian
from benchmarks.harness import STATE

_COLUMNS = ("id", "file", "line", "indent", "length", "position", "is_comment", "text")
_CSV_ROWS = 1_500_000
_JSON_ROWS = 800_000
_PARQUET_GROUPS = 5
_GROUP_ROWS = 1_000_000


def _sources() -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each C file."""
    (archive,) = debian("linux-source-6.1").rglob("linux-source-*.tar.xz")
    with tarfile.open(archive, "r|xz") as tar:
        for member in tar:
            if member.name.endswith(".c") and member.isfile() and (file := tar.extractfile(member)):
                yield member.name.partition("/")[2], file.read().decode(errors="replace")


def _lines() -> Iterator[tuple[Any, ...]]:
    """Yield a row for each line of code that is not blank."""
    ids = count()
    for path, source in _sources():
        lines = source.split("\n")
        for number, line in enumerate(lines, 1):
            if text := line.strip():
                indent = len(line) - len(line.lstrip())
                is_comment = text.startswith(("/*", "* ", "//"))
                yield next(ids), path, number, indent, len(line), round(number / len(lines), 4), is_comment, text


def _write_csv(file: Path) -> None:
    with file.open("w", encoding="utf-8", newline="") as text:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_COLUMNS)
        writer.writerows(islice(_lines(), _CSV_ROWS))


def _write_json_lines(file: Path) -> None:
    paragraphs = ((path, text) for path, source in _sources() for text in source.split("\n\n"))
    with file.open("w", encoding="utf-8") as lines:
        for number, (path, text) in enumerate(islice(paragraphs, _JSON_ROWS)):
            print(json.dumps({"id": number, "file": path, "text": text}), file=lines)


def _write_parquet(file: Path) -> None:
    rows = _lines()
    groups = [pa.table(list(zip(*islice(rows, _GROUP_ROWS), strict=True)), _COLUMNS) for _ in range(_PARQUET_GROUPS)]
    pq.write_table(pa.concat_tables(groups), file)


FILES: dict[str, tuple[str, Callable[[Path], None]]] = {
    "CSV": ("lines.csv", _write_csv),
    "JSON Lines": ("paragraphs.jsonl", _write_json_lines),
    "Parquet": ("lines.parquet", _write_parquet),
}


def saved(kind: str) -> Path:
    name, write = FILES[kind]
    file = STATE / name
    if not file.exists():
        STATE.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(".unfinished")
        write(unfinished)
        unfinished.rename(file)
    return file
