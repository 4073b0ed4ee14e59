"""Row counts of a plain Parquet dataset, by the cheapest source that has them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.metadata.card import card_entries
from shardmill.reader.fetch import Fetcher
from shardmill.reader.plain_index import PlainDataset
from shardmill.runtime.threads import parallel_map


@dataclass(frozen=True)
class RowCounts:
    splits: dict[str, int]
    source: str
    estimate: bool = False
    partitions: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # why a cheaper source was passed over


def count_rows(
    dataset: PlainDataset, config: str | None, split: str | None, exact: bool, server: str | None
) -> RowCounts:
    """Summed over the configs if none is named."""
    wanted = {
        (name, part) for name, splits in dataset.chosen(config).items() for part in splits if split in (None, part)
    }
    cheap: dict[str, Callable[[], RowCounts | None]] = {
        "the card": lambda: _from_card(dataset, wanted),
        "the dataset server": lambda: _from_server(dataset, config, wanted, server),
    }
    notes: list[str] = []
    for name, source in () if exact else cheap.items():
        try:
            if counts := source():
                return replace(counts, notes=tuple(notes))
        except (ShardmillError, LookupError, TypeError, ValueError, AttributeError) as error:
            notes.append(f"No count from {name}: {str(error).rstrip('.')}.")
    return replace(_from_footers(dataset, wanted), notes=tuple(notes))


def _summed(counts: Iterable[tuple[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for name, rows in counts:
        total[name] += rows
    return dict(total)


def _wanted_of(counts: dict[tuple[str, str], Any], wanted: set[tuple[str, str]]) -> dict[str, int]:
    for config, split in sorted(wanted):
        if type(counts.get((config, split))) is not int:
            raise ValueError(f"it has no number for split {split} of config {config}")
    return _summed((split, counts[config, split]) for config, split in sorted(wanted))


def _from_card(dataset: PlainDataset, wanted: set[tuple[str, str]]) -> RowCounts | None:
    counts = {
        (str(info.get("config_name", "default")), str(split["name"])): split.get("num_examples")
        for info in card_entries(dataset.card, "dataset_info")
        for split in info.get("splits") or ()
    }
    return RowCounts(_wanted_of(counts, wanted), "card") if counts else None


def _from_server(
    dataset: PlainDataset, config: str | None, wanted: set[tuple[str, str]], server: str | None
) -> RowCounts | None:
    is_whole_repo = not dataset.location.path and not dataset.location.revision  # which is all that the server knows
    answer = dataset.found.storage.ask_row_counts(config, server) if is_whole_repo else None
    if answer is None:
        return None
    splits, partial = answer["size"]["splits"], bool(answer.get("partial"))
    # Of a large dataset the server converts only the start; `num_rows` then counts that alone.
    estimated = [
        split for split in splits if split.get("estimated_num_rows") and (split["config"], split["split"]) in wanted
    ]
    if partial and not estimated:
        raise ValueError("it has seen only part of the dataset and gives no estimate")
    counts = {
        (split["config"], split["split"]): split.get("estimated_num_rows") or split["num_rows"] for split in splits
    }
    return RowCounts(_wanted_of(counts, wanted), "dataset server", estimate=bool(estimated))


def _from_footers(dataset: PlainDataset, wanted: set[tuple[str, str]]) -> RowCounts:
    files = [(split, file) for config, split in sorted(wanted) for file in dataset.splits(config)[split]]
    fetcher = Fetcher()
    rows = parallel_map(lambda item: int(fetcher.footer(item[1]).metadata.num_rows), files, workers=16)
    folders = ["/".join(f"{key}={value}" for key, value in file.keys.items()) for _, file in files]
    return RowCounts(
        _summed((split, count) for (split, _), count in zip(files, rows, strict=True)),
        "footers",
        partitions=_summed((folder, count) for folder, count in zip(folders, rows, strict=True) if folder),
    )
