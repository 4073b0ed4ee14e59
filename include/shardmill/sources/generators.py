"""Users' Python generators: finding them, fingerprinting their code, and calling them."""

import copy
import hashlib
import importlib
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, Self

from shardmill.errors import GeneratorError, ShardmillError, SpecError
from shardmill.metadata.manifest import Loss
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.sources.base import ChunkReader, Tables, Worker
from shardmill.sources.batches import is_batch
from shardmill.sources.shaper import Shaper
from shardmill.spec import expand


@dataclass(frozen=True)
class Chunk:
    """What a generator is asked to make. Its rows should depend on nothing else."""

    index: int
    partition: str
    seed: int  # 32 bits, from the partition and the index
    params: Mapping[str, Any]


class GeneratorSource(Record):
    """A user's function, called once for each chunk."""

    columns_may_differ: ClassVar[bool] = False
    inherited_losses: ClassVar[Mapping[str, Loss]] = {}

    kind: Literal["generator"] = "generator"
    reference: str  # file.py:function or module:function
    chunks: int
    params: dict[str, Any]  # the spec's, with their variables unexpanded, since a plan is stored
    overrides: dict[str, Any]  # given for this run
    code: str  # a digest of the generator's files and of its params, with variables expanded

    @classmethod
    def of(
        cls, reference: str, chunks: int, params: Mapping[str, Any], overrides: Mapping[str, Any], worker: Worker
    ) -> Self:
        """Freeze a generator as it is now, and fail if it cannot be loaded."""
        try:
            json.dumps(dict(overrides))
        except (TypeError, ValueError) as error:
            raise SpecError(f"`params` are stored in the plan, so they must be JSON values: {error}.") from None
        code = short_hash(code_digest(reference, worker.folder), _expanded(params, overrides))
        load_generator(reference, worker.folder)
        return cls(reference=reference, chunks=chunks, params=dict(params), overrides=dict(overrides), code=code)

    def fingerprint(self, chunk: int) -> object | None:
        return [self.reference, self.code]

    def weight(self, chunk: int) -> int:
        return 1

    def open(self, partition: str, worker: Worker) -> ChunkReader:
        params = _expanded(self.params, self.overrides)
        if short_hash(code_digest(self.reference, worker.folder), params) != self.code:
            raise SpecError(
                f"{self.reference}, or a variable in its params, is not here what it was when the run was "
                "planned. Make the workers alike, and start a new run."
            )
        function = load_generator(self.reference, worker.folder)

        def read(index: int, shaper: Shaper) -> Tables:
            own_params = copy.deepcopy(params)  # a generator may change them
            chunk = Chunk(index, partition, chunk_seed(partition, index), own_params)
            for table in shaper.shape(generated(function, chunk), f"chunk {index}", Path(), copy=True):
                yield None, table

        return read


def _expanded(params: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {**expand(params, "source.params"), **overrides}


def chunk_seed(partition: str, index: int) -> int:
    """No two chunks of a partition share a seed."""
    return (int(short_hash(partition)[:8], 16) + index * 0x9E3779B1) % 2**32


class _Finder(ModuleFinder):
    def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
        try:
            return super().find_module(name, path, parent)
        except AttributeError:  # it trips over a plain folder that is named like an imported package
            raise ImportError(name) from None


def code_digest(reference: str, folder: Path) -> str:
    """A digest of a generator's file and the modules beside it that it imports, or of its whole package."""
    target = reference.rpartition(":")[0]
    try:
        if target.endswith(".py"):
            finder = _Finder(path=[str((folder / target).parent)])
            finder.run_script(str(folder / target))
            files = [Path(file) for module in finder.modules.values() if (file := module.__file__)]  # type: ignore[attr-defined]
        else:
            found = importlib.util.find_spec(target.partition(".")[0])
            if found is None:
                raise ImportError("no such module")
            places = found.submodule_search_locations
            files = (
                [file for place in places for file in Path(place).rglob("*.py")]
                if places
                else [Path(found.origin or "")]
            )
        return short_hash(sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files))
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        raise SpecError(f"source.python: {reference} cannot be loaded: {error}") from None


def load_generator(reference: str, folder: Path) -> Callable[[Chunk], Any]:
    target, _, name = reference.rpartition(":")
    try:
        module = _run_file(folder / target) if target.endswith(".py") else importlib.import_module(target)
    except Exception as error:
        raise SpecError(f"source.python: importing {target} raised {_described(error)}") from error
    function: Callable[[Chunk], Any] | None = getattr(module, name, None)
    if not callable(function):
        raise SpecError(f"source.python: {target} has no function named {name}.")
    return function


def _run_file(file: Path) -> ModuleType:
    """Under a private name, and from source: bytecode caches miss an edit made within the same second."""
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that a sibling never hides an installed package
    module = ModuleType(f"_shardmill_generator_{short_hash(file)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def generated(function: Callable[[Chunk], Any], chunk: Chunk) -> Iterator[Any]:
    try:
        result = function(chunk)
        if result is None:
            raise SpecError(f"chunk {chunk.index}: the generator returned None. It should yield batches.")
        yield from [result] if is_batch(result) else result
    except ShardmillError:
        raise
    except Exception as error:
        raise GeneratorError(f"chunk {chunk.index}: the generator raised {_described(error)}") from error


def _described(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
