"""Delta, Iceberg and Hudi tables. Their folders keep the files of removed rows, and only their logs tell which."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import unquote

from shardmill.errors import DataError
from shardmill.inputs import layout
from shardmill.inputs.listing import Found
from shardmill.runtime.threads import each
from shardmill.storage.interface import Entry

Files = Mapping[str, Entry]  # of one table, named from its root
Read = Callable[[Entry], bytes]

_ICEBERG_FOLDER = "metadata/"
_HUDI_FILE = re.compile(r"(?P<group>.*)_[^_/]*_(?P<instant>\d+)\.parquet")


def without_table_logs(found: Found) -> list[Entry]:
    """Return a folder's files, less Iceberg's own. Refuse a table whose files may hold more than its rows."""
    files = {found.relative(entry): entry for entry in found.entries}
    for kind, (marker, find_doubt) in _KINDS.items() if found.kind == "folder" else ():
        for root in sorted({match[1] for name in files if (match := re.fullmatch(f"(|.*/){marker}", name))}):
            inside = {name.removeprefix(root): entry for name, entry in files.items() if name.startswith(root)}
            try:
                doubt = next(find_doubt(inside, lambda entry: found.storage.read(entry.path)), None)
            except (ValueError, LookupError, TypeError, AttributeError):
                doubt = "its log cannot be read"
            if doubt:
                where = "/".join(filter(None, [str(found.storage.location), found.base, root])).rstrip("/")
                raise DataError(
                    f"{where} is a table in the {kind} format, and {doubt}. So its Parquet files may hold rows that "
                    "the table does not. Export it with a reader of that format, or name the files by a glob to take "
                    "them all."
                )
            if kind == "Iceberg":
                files = {name: entry for name, entry in files.items() if not name.startswith(root + _ICEBERG_FOLDER)}
    return list(files.values())


def _data_files(files: Files) -> set[str]:
    return {name for name in files if layout.format_of(name) == "parquet" and not layout.is_metadata(name)}


def _delta_doubts(files: Files, read: Read) -> Iterator[str]:
    versions = sorted(name for name in files if re.fullmatch(r"_delta_log/\d{20}\.json", name))
    if not versions or versions != [f"_delta_log/{number:020}.json" for number in range(len(versions))]:
        yield "the start of its log is gone"
    lines = [line for text in each(lambda name: read(files[name]), versions) for line in text.splitlines()]
    actions = [json.loads(line) for line in lines if line.strip()]
    added = [action["add"] for action in actions if action.get("add")]
    if any(action.get("remove") for action in actions) or any(file.get("deletionVector") for file in added):
        yield "its log shows that rows were removed or rewritten"
    settings = [action["metaData"].get("configuration") or {} for action in actions if action.get("metaData")]
    if any(one.get("delta.columnMapping.mode", "none") != "none" for one in settings):
        yield "only its log has the names of its columns"
    if _data_files(files) != {unquote(file["path"]) for file in added}:
        yield "its files are not those that its log has added"


def _iceberg_doubts(files: Files, read: Read) -> Iterator[str]:
    names = [name for name in files if name.startswith(_ICEBERG_FOLDER) and name.endswith(".metadata.json")]
    table = json.loads(read(files[max(names, key=layout.natural_order)]))
    summaries = {snapshot["snapshot-id"]: snapshot["summary"] for snapshot in table.get("snapshots", ())}
    if any(summary["operation"] != "append" for summary in summaries.values()):
        yield "its log shows that rows were removed or rewritten"
    current = summaries.get(table.get("current-snapshot-id"), {"total-data-files": 0})
    if int(current.get("total-delete-files", 0)) or int(current["total-data-files"]) != len(_data_files(files)):
        yield "its files are not those that its log has added"


def _hudi_doubts(files: Files, read: Read) -> Iterator[str]:
    timeline = [match for name in files if (match := re.fullmatch(r"\.hoodie/(?:timeline/)?(\d+)[\d_]*\.(\w+)", name))]
    versions = [_HUDI_FILE.fullmatch(name) for name in _data_files(files)]
    groups = {version["group"] for version in versions if version}
    if len(groups) < len(versions) or any(match[2] in ("deltacommit", "replacecommit") for match in timeline):
        yield "its log or its files show that rows were removed or rewritten"
    if {version["instant"] for version in versions if version} - {
        match[1] for match in timeline if match[2] == "commit"
    }:
        yield "its files are not those that its log has added"


_KINDS: dict[str, tuple[str, Callable[[Files, Read], Iterator[str]]]] = {
    "Delta": (r"_delta_log/.+", _delta_doubts),
    "Iceberg": (rf"{_ICEBERG_FOLDER}(?:v\d+|\d+-[0-9a-f-]+)(?:\.gz)?\.metadata\.json", _iceberg_doubts),
    "Hudi": (r"\.hoodie/hoodie\.properties", _hudi_doubts),
}
