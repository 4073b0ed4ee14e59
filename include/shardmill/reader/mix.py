"""`shardmill.mix` and the mix that it returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shardmill.arrow.schemas import describe, quoted
from shardmill.errors import SpecError
from shardmill.metadata.features import feature_of, label_names
from shardmill.reader.dataset import SHUFFLE_BYTES, Dataset
from shardmill.reader.training.arguments import (
    check_counts,
    checked_ranks,
    numpy_transforms,
    require_torch,
    torch_transforms,
)
from shardmill.reader.training.iterator import Batches, LoaderPass
from shardmill.reader.training.mixing import SOURCE, MixPlan
from shardmill.reader.training.order import EpochOrder
from shardmill.reader.training.padding import PadValues
from shardmill.runtime.units import list_some, parse_size

if TYPE_CHECKING:
    from shardmill.reader.training.loader import Loader
    from shardmill.reader.training.torch_dataset import TorchDataset

_FINEST_SHARE = 10**9


def mix(datasets: Mapping[str, Dataset], weights: Mapping[str, float]) -> "Mix":
    """Datasets with the same columns, to be read together.

    Args:
        datasets: By a name of your choice, which is how a saved state knows each, what `shardmill.load` returned.
        weights: For each name, its share of the rows. They need not add up to 1.
    """
    if not isinstance(datasets, Mapping) or not all(
        isinstance(name, str) and isinstance(one, Dataset) for name, one in datasets.items()
    ):
        raise SpecError(f'`mix` takes datasets by name, as in {{"web": shardmill.load(...)}}, found {datasets!r:.80}.')
    if not isinstance(weights, Mapping) or weights.keys() != datasets.keys():
        raise SpecError(f"`weights` needs a number for each of {list_some(list(datasets), 20)}, found {weights!r:.80}.")
    proportions = _proportions(weights)
    if empty := [name for name, dataset in datasets.items() if proportions[name] and not dataset.num_rows]:
        raise SpecError(f"source {quoted(empty[0])} has no rows. Leave it out, or give it the weight 0.")
    return Mix({name: datasets[name] for name in proportions}, proportions)


def _proportions(weights: Mapping[str, float]) -> dict[str, int]:
    """Return the smallest whole numbers in these ratios, so that 0.7 and 0.3 give 7 and 3."""
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise SpecError(f"the weight of {quoted(name)} must be a number of at least 0, found {weight!r}.")
    if not any(weights.values()):
        raise SpecError("a mix needs a source whose weight is above 0.")
    total = sum(map(float, weights.values()))
    shares = {name: Fraction(float(weights[name]) / total).limit_denominator(_FINEST_SHARE) for name in sorted(weights)}
    whole = math.lcm(*(share.denominator for share in shares.values()))
    return {name: int(share * whole) for name, share in shares.items()}


class Mix:
    """Datasets and their weights, as `shardmill.mix` returns them."""

    def __init__(self, datasets: Mapping[str, Dataset], proportions: Mapping[str, int]) -> None:
        self._datasets = datasets
        self._proportions = proportions

    def __repr__(self) -> str:
        return f"<shardmill mix of {', '.join(f'{part} {name}' for name, part in self._proportions.items())}>"

    @property
    def schema(self) -> pa.Schema:
        """The columns that all the sources have."""
        first, *others = (dataset.schema for dataset in self._datasets.values() if dataset.num_rows)
        return pa.schema([field for field in first if all(field.name in other.names for other in others)])

    def batches(
        self,
        batch_size: int,
        steps: int,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        *,
        columns: Sequence[str] | None = None,
        prefetch: int | None = None,
        shuffle_bytes: int | str = SHUFFLE_BYTES,
        pad: PadValues | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> Batches:
        """So many whole batches for this rank, each with the column "source". Every source is shuffled.

        The other arguments are those of a dataset's `batches`. The sources share `shuffle_bytes` equally.
        """
        ranks = checked_ranks(rank, world_size)
        plan = self._plan(batch_size, steps, seed, columns, prefetch, shuffle_bytes)
        transforms = numpy_transforms(plan.read_from, pad, transform)
        return Batches(ranks.own_part(plan).reading(LoaderPass(0)), transforms)

    def loader(
        self,
        batch_size: int,
        steps: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        device: Any = None,
        group: Any = None,
        columns: Sequence[str] | None = None,
        prefetch: int | None = None,
        shuffle_bytes: int | str = SHUFFLE_BYTES,
        pad: PadValues | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> "Loader":
        """`batches` for PyTorch, as a dataset's `loader`. Each pass over it has the next `steps` steps."""
        require_torch()
        from shardmill.reader.training.loader import Loader

        ranks = checked_ranks(rank, world_size, group)
        plan = self._plan(batch_size, steps, seed, columns, prefetch, shuffle_bytes)
        return Loader(plan, partial(torch_transforms, pad=pad, transform=transform), ranks, device)

    def to_torch(
        self,
        batch_size: int,
        steps: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        columns: Sequence[str] | None = None,
        prefetch: int | None = None,
        shuffle_bytes: int | str = SHUFFLE_BYTES,
        pad: PadValues | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> "TorchDataset":
        """`batches` as an `IterableDataset`. Each pass over it has the next `steps` steps."""
        require_torch()
        from shardmill.reader.training.torch_dataset import TorchDataset

        ranks = checked_ranks(rank, world_size)
        plan = self._plan(batch_size, steps, seed, columns, prefetch, shuffle_bytes)
        return TorchDataset(plan, partial(torch_transforms, pad=pad, transform=transform), ranks)

    def _plan(
        self,
        batch_size: int,
        steps: int,
        seed: int,
        columns: Sequence[str] | None,
        prefetch: int | None,
        shuffle_bytes: int | str,
    ) -> MixPlan:
        check_counts(1, batch_size=batch_size)
        check_counts(0, steps=steps, seed=seed)
        memory = parse_size(shuffle_bytes) // len(self._datasets)
        sources = {
            name: dataset._options(EpochOrder(True, 0, 0), memory, columns, prefetch, None)
            for name, dataset in self._datasets.items()
        }
        _check_columns(
            {name: options.rows.index.select(columns) for name, options in sources.items() if options.rows.count}
        )
        return MixPlan(sources, self._proportions, int(batch_size), int(steps), int(seed))


def _check_columns(schemas: Mapping[str, pa.Schema]) -> None:
    """A label's number must mean the same class in all."""

    def described(schema: pa.Schema) -> dict[str, tuple[str, object]]:
        return {field.name: (describe(field.type), label_names(feature_of(field))) for field in schema}

    (first, expected), *others = ((name, described(schema)) for name, schema in schemas.items())
    if SOURCE in expected:
        raise SpecError(
            f"a mix adds the column {quoted(SOURCE)}, which {quoted(first)} has already.", "Leave it out of `columns`."
        )
    for name, found in others:
        for column in sorted(
            column for column in expected.keys() | found.keys() if expected.get(column) != found.get(column)
        ):
            own, other = (one[column][0] if column in one else "missing" for one in (expected, found))
            difference = (
                f"is {own} in {quoted(first)} but {other} in"
                if own != other
                else f"has other class labels in {quoted(first)} than in"
            )
            raise SpecError(
                f"column {quoted(column)} {difference} {quoted(name)}.",
                "Name the shared ones in `columns`, or give `load` a `schema` that both fit.",
            )
