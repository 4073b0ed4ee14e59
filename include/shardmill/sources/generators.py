"""Users' Python generators: what they are given, and calling them."""

import copy
import difflib
import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from shardmill.errors import GeneratorError, ShardmillError, SpecError
from shardmill.metadata.manifest import Loss
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.sources.base import ChunkReader, Tables, Worker
from shardmill.sources.batches import is_batch
from shardmill.sources.code import code_digest, described, load_generator
from shardmill.sources.shaper import Shaper
from shardmill.spec import expand

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chunk:
    """What a generator is asked to make. Its rows should depend on nothing else, and not on `worker`."""

    index: int
    partition: str
    seed: int  # 32 bits, from the partition and the index
    params: Mapping[str, Any]
    worker: int = 0  # which of the run's processes this is, to pick a device by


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
        _warn_of_undeclared(overrides, params)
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
            chunk = Chunk(index, partition, chunk_seed(partition, index), own_params, worker.number)
            for table in shaper.shape(generated(function, chunk), f"chunk {index}", Path(), copy=True):
                yield None, table

        return read


def _warn_of_undeclared(overrides: Iterable[str], declared: Collection[str]) -> None:
    """The generator gets such a param all the same, but it is more often a mistyped name."""
    for name in sorted(set(overrides) - set(declared)):
        nearest = difflib.get_close_matches(name, list(declared), n=1, cutoff=0)
        guess = f" Did you mean `{nearest[0]}`?" if nearest else ""
        log.warning("The spec does not declare the param `%s` under `source.params`.%s", name, guess)


def _expanded(params: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {**expand(params, "source.params"), **overrides}


def chunk_seed(partition: str, index: int) -> int:
    """No two chunks of a partition share a seed."""
    return (int(short_hash(partition)[:8], 16) + index * 0x9E3779B1) % 2**32


def generated(function: Callable[[Chunk], Any], chunk: Chunk) -> Iterator[Any]:
    try:
        result = function(chunk)
        if result is None:
            raise SpecError(f"chunk {chunk.index}: the generator returned None. It should yield batches.")
        yield from [result] if is_batch(result) else result
    except ShardmillError:
        raise
    except Exception as error:
        raise GeneratorError(f"chunk {chunk.index}: the generator raised {described(error)}") from error
