"""Finding a run's items, by a glob, in a list or from a function, each with the version of any file that it names."""

import inspect
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from shardmill.errors import GeneratorError, NotFoundError, ShardmillError, SpecError
from shardmill.inputs import layout
from shardmill.inputs.discovery import input_patterns
from shardmill.inputs.listing import find
from shardmill.locations import SCHEMES, Credentials, Location, is_url
from shardmill.metadata import paths
from shardmill.names import MAX_ITEMS
from shardmill.runtime.threads import each
from shardmill.sources.items import FileState, Frozen, Items, freeze
from shardmill.sources.source import Worker
from shardmill.sources.user_code import Code, described
from shardmill.spec.keys import SourceSettings
from shardmill.storage import open_storage
from shardmill.storage.interface import Entry, Storage
from shardmill.storage.local_versions import file_versions

_WORTH_A_LISTING = 32  # of a remote folder's files; fewer are looked up one by one


def list_items(
    source: SourceSettings, partition: str, params: Mapping[str, Any], worker: Worker, is_trial: bool
) -> Items:
    credentials = worker.connect(source.connection)
    if source.items_glob:
        (pattern,) = input_patterns([source.items_glob], partition)
        matches, root = _matches(pattern, credentials, is_trial)
        return Items.of(matches, source.items_per_chunk, source.connection, root)
    if isinstance(source.items, str):
        values = _called(source.items, {"partition": partition, "params": params}, worker.folder)
    else:
        values = list(source.items or ())
    _check_count(len(values))
    values = [str(Path(value).absolute()) if isinstance(value, os.PathLike) else value for value in values]
    files = _named_files([value for value in values if isinstance(value, str)], worker.folder, credentials)
    files = _with_local_versions(files, is_trial)
    project = {f"{worker.folder.absolute()}/", f"{worker.folder.resolve()}/"}
    items = [
        freeze(value, files.get(value), _within(project, value)) if isinstance(value, str) else freeze(value)
        for value in values
    ]
    return Items.of(items, source.items_per_chunk, source.connection, None)


def _within(project: Collection[str], text: str) -> str | None:
    """Return what an absolute path into the project is known as, wherever the project lies."""
    return next((f"<project>/{text.removeprefix(folder)}" for folder in project if text.startswith(folder)), None)


def _with_local_versions(files: Mapping[str, FileState], is_trial: bool) -> dict[str, FileState]:
    """A trial reuses nothing and reads few of the files, so it does not wait for their digests."""
    local = {text: f"{file.root.rstrip('/')}/{file.path}" for text, file in files.items() if not is_url(file.root)}
    versions = file_versions(local.values(), read=not is_trial)
    found = {text: files[text]._replace(**versions[path]._asdict()) for text, path in local.items() if path in versions}
    return {**files, **found}


def _check_count(count: int) -> None:
    if not count:
        raise SpecError("source.items: there are none, so nothing was published.")
    if count > MAX_ITEMS:
        raise SpecError(f"source.items: the limit is {MAX_ITEMS:,} in a partition. Divide them among several.")


def _matches(pattern: str, credentials: Credentials, is_trial: bool) -> tuple[list[Frozen], str | None]:
    """Return the items of a glob, and the folder that it starts from if that is local."""
    try:
        found = find(Location.parse(pattern), credentials)
    except NotFoundError as error:
        raise SpecError(f"source.items: {pattern} matches no files: {error}") from None
    entries = found.entries
    if found.kind == "folder":
        entries = [entry for entry in entries if not layout.is_metadata(found.relative(entry))]
    if not entries:
        raise SpecError(f"source.items: {pattern} matches no files.")
    _check_count(len(entries))
    root = str(found.storage.location).rstrip("/")
    files = _with_local_versions({f"{root}/{entry.path}": _state(found.storage, entry) for entry in entries}, is_trial)
    items = [freeze(text, file, known_as=file.path if file.stamp else None) for text, file in files.items()]
    return items, root if found.storage.location.is_local else None


def _called(reference: str, offered: Mapping[str, Any], folder: Path) -> list[Any]:
    """Call the user's function with those of the offered arguments that it names."""
    code = Code.of(reference, folder)
    function = code.load_function(reference, "source.items")
    arguments = {name: offered[name] for name in inspect.signature(function).parameters if name in offered}
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise SpecError(f"source.items: {reference} may take only `partition` and `params`: {error}.") from None
    try:
        with code.running():
            result = function(**arguments)
            if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
                raise SpecError(f"source.items: {reference} should return a list, found {type(result).__name__}.")
            return list(islice(result, MAX_ITEMS + 1))
    except ShardmillError:
        raise
    except Exception as error:
        raise GeneratorError(f"source.items: {reference} raised {described(error)}") from error


def _named_files(texts: Sequence[str], folder: Path, credentials: Credentials) -> dict[str, FileState]:
    """Return the file of each text that names one. Any other is a value like any other, such as a prompt."""
    files = {}
    disk = open_storage(Location.parse("/"))
    remote: dict[tuple[Location, str], dict[str, str]] = defaultdict(dict)  # by container and folder: text to path
    prefixes = tuple(scheme.prefix for scheme in SCHEMES)
    start = str(folder.absolute())
    for text in texts:
        if text.startswith(prefixes):
            location = Location.parse(text)
            remote[location.root, paths.folder_of(location.path)][text] = location.path
            continue
        # Unlike pathlib, these are quick, and take any text without an error.
        path = os.path.join(start, os.path.expanduser(text) if text.startswith("~/") else text)  # noqa: PTH111, PTH118
        if os.path.isfile(path) and (entry := disk.stat(path.lstrip("/"))):  # noqa: PTH113
            files[text] = _state(disk, entry)

    storages = {root: open_storage(root, credentials).latest() for root in {root for root, _ in remote}}

    def look_up(place: tuple[Location, str]) -> dict[str, FileState]:
        root, parent = place
        entries = _entries(storages[root], parent, remote[place].values())
        return {text: _state(storages[root], entries[path]) for text, path in remote[place].items() if path in entries}

    for found in each(look_up, remote):
        files |= found
    return files


def _entries(storage: Storage, folder: str, wanted: Collection[str]) -> dict[str, Entry]:
    if len(wanted) >= _WORTH_A_LISTING:
        return {entry.path: entry for entry in storage.entries(folder)}
    return {path: entry for path in wanted if path and (entry := storage.stat(path))}


def _state(storage: Storage, entry: Entry) -> FileState:
    return FileState(str(storage.location), storage.revision, entry.path, entry.size, entry.version)
