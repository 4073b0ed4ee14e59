"""The arguments that a dataset and a mix share, checked and put in the form that reading needs."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from numbers import Integral
from typing import Any

from shardmill.errors import SpecError
from shardmill.reader.training.padding import Padding, PadValues
from shardmill.reader.training.ranks import Ranks
from shardmill.reader.training.states import EpochOptions
from shardmill.reader.training.transforms import Transforms, user_transform
from shardmill.runtime.cores import cores

TransformsFor = Callable[[Sequence[EpochOptions]], Transforms]  # a resume may lead to a snapshot with other nulls


def check_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < least:
            raise SpecError(f"`{name}` must be an integer of at least {least}, found {count!r}.")


def checked_ranks(rank: int | None, world_size: int | None, group: Any = None) -> Ranks:
    check_counts(0, rank=0 if rank is None else rank)
    check_counts(1, world_size=1 if world_size is None else world_size)
    return Ranks(rank, world_size, group)


def require_torch() -> None:
    if not find_spec("torch"):
        raise SpecError("this needs PyTorch: install shardmill's `torch` extra.")


def numpy_transforms(
    sources: Sequence[EpochOptions], pad: PadValues | None, transform: Callable[..., Any] | None
) -> Transforms:
    first = max(sources, key=lambda options: options.rows.count > 0)  # a source without rows has no columns
    padding = None if pad is None else Padding.of(first.rows.index.select(first.columns), pad)
    return Transforms(first.prefetch or max(4, cores())).then(padding).then(user_transform(transform))


def torch_transforms(
    sources: Sequence[EpochOptions], pad: PadValues | None, transform: Callable[..., Any] | None
) -> Transforms:
    from shardmill.reader.training.torch_batches import TorchColumns

    columns = TorchColumns.of(sources)
    return (
        numpy_transforms(sources, pad, None)
        .then(columns.always_masked, is_slow=False)
        .then(user_transform(transform))
        .then(columns.in_torch_types, is_slow=bool(columns.narrow))
    )
