"""The receipts that format 2 published, put into today's terms, so that an upgrade makes no chunk again.

They knew a local file by its absolute path, size and time, and the code by a search of its import statements. What
still matches in those terms is taken to be unchanged. The media files that they embedded are unknown, and do not count.
"""

import hashlib
import importlib.util
import json
import os
from collections.abc import Iterator, Sequence
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from shardmill.inputs.discovery import Input
from shardmill.metadata.ledger import input_key, pack_keys, unpack_keys
from shardmill.metadata.manifest import Dependencies, Receipt, Recipe
from shardmill.names import short_hash
from shardmill.repo.snapshot import Snapshot
from shardmill.sources.files import FileGroups, file_key
from shardmill.sources.generator import GeneratorSource
from shardmill.sources.items import FileState, Frozen
from shardmill.sources.media_folders import MediaSource
from shardmill.sources.source import Source, Worker
from shardmill.sources.user_code import Code


def upgrade_receipts(receipts: Sequence[Receipt], source: Source, worker: Worker) -> list[Receipt]:
    """Return published receipts, those of format 2 with today's digest for each thing that has not changed."""
    if all(receipt.depends_on for receipt in receipts):
        return list(receipts)
    former_basis: dict[str, str] = {}
    modules: dict[str, str] = {}
    if isinstance(source, MediaSource):
        former_basis["metadata"] = short_hash(list(map(_former_file_key, source.metadata)))
    if isinstance(source, GeneratorSource) and source.version is None:
        files = _code_files(source.reference, worker.folder)
        digests = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
        former_basis["code"] = short_hash(source.reference, short_hash(digests))
        modules = Code.of(source.reference, worker.folder).modules_in(files) | source.modules
    today = {(name, digest): (source.basis or {})[name] for name, digest in former_basis.items()}
    keys = _keys_today(source)

    def upgrade(receipt: Receipt) -> Receipt:
        recipe = Recipe(
            basis={name: today.get((name, digest), digest) for name, digest in receipt.made_from.basis.items()},
            inputs=pack_keys(keys.get(key, key) for key in unpack_keys(receipt.made_from.inputs)),
        )
        return receipt.model_copy(update={"made_from": recipe, "depends_on": Dependencies(modules=modules)})

    return [receipt if receipt.depends_on else upgrade(receipt) for receipt in receipts]


def held_by_receipts(snapshot: Snapshot, spec: str, inputs: Sequence[Input | Frozen]) -> Iterator[tuple[str, int]]:
    """Yield each of an incremental spec's partitions that has only receipts, with the position of an input in it."""
    head = snapshot.head
    unlisted = [name for name, summary in head.partitions.items() if not summary.origins]
    own = [name for name in unlisted if head.state_of(name).lineage.spec == spec]
    if not own:
        return
    keys = (_former_file_key(one) if isinstance(one, Input) else _former_item_key(one.line) for one in inputs)
    positions = {key: position for position, key in enumerate(keys)}
    for manifest in snapshot.manifests(own):
        held = (key for receipt in manifest.chunks for key in unpack_keys(receipt.made_from.inputs))
        yield from ((manifest.partition, positions[key]) for key in held if key in positions)


def _keys_today(source: Source) -> dict[int, int]:
    """Return the key of each of the source's inputs, by the key that it had."""
    if isinstance(source, FileGroups):
        return {_former_file_key(file): file_key(file) for file in source.files}
    if isinstance(source, GeneratorSource) and source.items:
        items = (item for group in source.items.groups.values() for item in group.frozen())
        return {_former_item_key(item.line): item.key for item in items}
    return {}


def _former_file_key(file: Input) -> int:
    return input_key(repr((file.name, file.size, _former_version(file), file.split, file.keys, file.label)))


def _former_item_key(line: str) -> int:
    value, file = json.loads(line)
    return input_key(f"{json.dumps(value)} {_former_version(FileState(*file)) if file else ''}")


def _former_version(file: Input | FileState) -> str:
    """On a disk it was the size and the time of modification, with which a stamp begins."""
    return file.stamp.rsplit("-", 2)[0] if file.stamp else file.version


def _code_files(reference: str, folder: Path) -> list[Path]:
    """Return a generator's file and the modules near it that it imports, or its whole package."""
    target = reference.rpartition(":")[0]
    try:
        if target.endswith(".py"):
            return _script_files(folder / target)
        with Code.of(reference, folder).running():
            return _package_files(target)
    except (OSError, ImportError, SyntaxError, ValueError):  # format 2 refused such code, so it has changed since
        return []


def _script_files(script: Path) -> list[Path]:
    places = [script.parent]
    source = script.read_bytes()
    if b"sys.path" in source:  # it may add any sub-folder that it names
        places += sorted(path for path in script.parent.iterdir() if path.is_dir() and os.fsencode(path.name) in source)
    finder = _Finder(path=list(map(str, places)))
    finder.run_script(str(script))
    return [Path(file) for module in finder.modules.values() if (file := getattr(module, "__file__", None))]


def _package_files(module: str) -> list[Path]:
    found = importlib.util.find_spec(module.partition(".")[0])
    if found is None:
        return []
    if not found.submodule_search_locations:
        return [Path(found.origin or "")]
    return [file for place in found.submodule_search_locations for file in Path(place).rglob("*.py")]


class _Finder(ModuleFinder):
    def import_module(self, name: str, full_name: str, parent: Any) -> Any:
        try:
            return super().import_module(name, full_name, parent)
        except AttributeError:  # it trips over a folder without __init__.py, which Python takes as a package
            package: Any = self.add_module(full_name)
            package.__path__ = [str(Path(place, name)) for place in (parent.__path__ if parent else self.path)]
            return package
