"""The dataset card: shardmill's keys and summary, merged into whatever the user wrote in README.md."""

import re
from typing import Any

import yaml

from shardmill.errors import StoreError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.about import About, with_about
from shardmill.metadata.features import card_features
from shardmill.metadata.head import Head
from shardmill.names import as_markdown
from shardmill.tables.schemas import describe
from shardmill.units import human_count, human_size

_BEGIN, _END = "<!-- shardmill: this section is rewritten at each publish -->", "<!-- shardmill: end -->"
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)


class DamagedCardError(StoreError):
    """A README's front matter is not what a card has."""


def parse_card(card: bytes | None, where: Location | str) -> tuple[dict[str, Any], str]:
    """A card's YAML keys and its prose."""
    try:
        text = (card or b"").decode("utf-8-sig")
        match = _FRONT_MATTER.match(text)
        keys = (yaml.safe_load(match[1]) if match else None) or {}
        if not isinstance(keys, dict):
            raise ValueError("its front matter is not a mapping")
    except (ValueError, yaml.YAMLError) as error:
        raise DamagedCardError(
            f"{where}/{paths.CARD} cannot be read as a dataset card: {error}.", "Correct it."
        ) from None
    return keys, text[match.end() :] if match else text


def card_entries(keys: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """The entries under `configs` or `dataset_info`, each of which may be one mapping or a list of them."""
    value = keys.get(key)
    return [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict)]


def render_card(head: Head, card: bytes | None, where: Location | str, about: About | None = None) -> bytes:
    """`card` brought up to date with `head`, and with a spec. Rendering the result again changes nothing."""
    keys, prose = parse_card(card, where)
    if about:
        keys, prose = with_about(keys, prose, about)
    files = [{"split": split, "path": f"{paths.DATA}/{split}/partition=*/*.parquet"} for split in head.splits]
    # Row counts stay out of the YAML: `datasets` refuses to load a subset of the files, or a folder in mid-publish,
    # when they differ.
    ours = {"configs": {"data_files": files}, "dataset_info": {"features": card_features(head.arrow_schema)}}
    for key, entry in ours.items():
        theirs = [other for other in card_entries(keys, key) if other.get("config_name", "default") != "default"]
        keys[key] = [{"config_name": "default", **entry}, *theirs] if files else theirs
        if not keys[key]:
            del keys[key]

    before, found, rest = prose.partition(_BEGIN)
    after = rest.partition(_END)[2] if _END in rest else "\n" + rest
    if not found:
        before += "\n" if before.endswith("\n") or not before else "\n\n"
    front = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)
    return f"---\n{front}---\n{before}{_BEGIN}\n{_summary(head)}\n{_END}{after}".encode()


def _summary(head: Head) -> str:
    names = list(head.partitions)
    if not head.splits:
        return "This dataset has no rows yet."
    span = (
        f"{len(names):,} partitions, from {as_markdown(names[0])} to {as_markdown(names[-1])}"
        if names[1:]
        else "one partition"
    )
    lines = ["## Contents", "", f"Plain Parquet files in {span}. Snapshot `{head.snapshot}`.", ""]
    lines += ["| Split | Rows | Shards | Stored | Stored / raw |", "|---|--:|--:|--:|--:|"]
    for split, totals in head.splits.items():
        ratio = "" if totals.ratio is None else f"{totals.ratio:.3f}"
        lines.append(
            f"| {as_markdown(split)} | {totals.rows:,} | {totals.shards:,} | {human_size(totals.stored)} | {ratio} |"
        )
    lines += ["", "| Column | Type |", "|---|---|"]
    lines += [f"| {as_markdown(field.name)} | {as_markdown(describe(field.type))} |" for field in head.arrow_schema]

    notes = [
        f"Column {as_markdown(name)} is rounded. The largest error is {loss.absolute:.3g} absolute and "
        f"{loss.relative:.3g} relative, against a bound of {loss.bound:.3g} relative."
        for name, loss in head.losses.items()
    ]
    if tokens := head.totals.tokens:
        margin = f"± {human_count(tokens.margin)} (95% range)" if tokens.variance else "(exact)"
        notes.append(
            f"Column {as_markdown(tokens.column)} holds {human_count(tokens.count)} tokens {margin} "
            f"by the tokenizer {as_markdown(tokens.tokenizer)}."
        )
    if head.format > 1 and not head.totals.tokens:  # the card of format 1 had no word of these, and is not stale
        notes += [as_markdown(note.rstrip(".")) + "." for note in head.partial_token_counts()]
    if len(head.schemas) > 1:
        notes.append(
            "The files differ in their columns. To read them by glob, give the reader the schema above "
            "(in DuckDB, `union_by_name = true`). `datasets` and shardmill need nothing."
        )
    return "\n\n".join(["\n".join(lines), *notes])
