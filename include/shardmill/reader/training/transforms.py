"""What is done to each batch before it is handed out, and the random numbers that the user's function may ask for."""

import inspect
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shardmill.errors import SpecError
from shardmill.reader.buffer import Batch
from shardmill.runtime.threads import ordered_map

StepId = tuple[int, ...]  # the seed, the epoch, the rank and the step, with whatever else tells steps apart
StepBatch = tuple[Batch, StepId]
Transform = Callable[[Any, StepId], Any]


@dataclass(frozen=True)
class Transforms:
    """Functions that are applied one after the other. If any is slow, all run ahead of the consumer, on threads."""

    threads: int
    functions: tuple[Transform, ...] = ()
    is_slow: bool = False

    def then(self, function: Transform | None, is_slow: bool = True) -> Self:
        if function is None:
            return self
        return replace(self, functions=(*self.functions, function), is_slow=self.is_slow or is_slow)

    def apply(self, batches: Iterable[StepBatch]) -> Generator[Any, None, None]:
        if self.is_slow:
            yield from ordered_map(self._transformed, batches, self.threads, self.threads)
        else:
            yield from map(self._transformed, batches)

    def _transformed(self, step_batch: StepBatch) -> Any:
        batch, step = step_batch
        for function in self.functions:
            batch = function(batch, step)
        return batch


class UserTransform:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise SpecError(f"`transform` is a function of a batch, found {function!r:.80}.")
        self._function = function
        self._takes_generator = _takes_generator(function)

    def __call__(self, batch: Batch, step: StepId) -> Any:
        return self._function(batch, np.random.default_rng(step)) if self._takes_generator else self._function(batch)


def user_transform(function: Callable[..., Any] | None) -> Transform | None:
    return None if function is None else UserTransform(function)


def _takes_generator(function: Callable[..., Any]) -> bool:
    """A second argument that has a default, as in `scale=2`, is the function's own, unless it is called rng."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in such as `dict`
        return False
    return any(
        second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
        and (second.default is second.empty or second.name == "rng")
        for second in parameters[1:2]
    )
