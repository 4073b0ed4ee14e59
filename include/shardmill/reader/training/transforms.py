"""The user's function of a batch, and the random numbers that it may ask for."""

import inspect
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np

from shardmill.errors import SpecError
from shardmill.reader.buffer import Batch
from shardmill.runtime.threads import ordered_map

StepId = tuple[int, ...]  # the seed, the epoch, the rank and the step, with whatever else tells steps apart
Transform = Callable[[Batch, StepId], Any]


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


def apply_transform(
    batches: Iterable[tuple[Batch, StepId]], transform: Transform | None, threads: int
) -> Generator[Any, None, None]:
    if transform is None:
        yield from (batch for batch, _ in batches)
    else:
        yield from ordered_map(lambda pair: transform(*pair), batches, threads, threads)
