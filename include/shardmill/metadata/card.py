"""The dataset card: shardmill's keys and summary, and a spec's licence and tags, merged into the user's README.md."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import yaml
from pydantic import ValidationError

from shardmill.arrow.schemas import describe
from shardmill.errors import StoreError
from shardmill.locations import DEFAULT_CONFIG, Location
from shardmill.metadata import paths
from shardmill.metadata.features import card_features
from shardmill.metadata.head import Head
from shardmill.metadata.manifest import Manifest, profiles_of
from shardmill.metadata.profile import PROFILE_HEADER
from shardmill.metadata.records import Record
from shardmill.metadata.yaml_edits import EntangledError, edit_yaml
from shardmill.names import as_markdown, as_paragraphs, natural_order, short_hash
from shardmill.runtime.units import human_count, human_size

_FRONT_MATTER = re.compile(r"\A(\s*)---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
_OUR_KEYS = ("configs", "dataset_info")  # in each, only the entry of our config is ours
_CONFIG_PARTS = re.compile(
    r"<!-- shardmill (\S+): "
    r"(?:from the spec \{[^\n]*\}|(?:description|this section).*?<!-- shardmill \1: end.*?) -->\s*",
    re.DOTALL,
)


@dataclass(frozen=True)
class _Marks:
    """The comments between which one dataset's parts of a card stand. The configs of a repo share one card."""

    config: str

    @classmethod
    def of(cls, where: Location | str) -> "_Marks":
        return cls((isinstance(where, Location) and where.config) or DEFAULT_CONFIG)

    def comment(self, text: str) -> str:
        owner = "shardmill" if self.config == DEFAULT_CONFIG else f"shardmill {self.config}"
        return f"<!-- {owner}: {text} -->"

    def find_record(self, prose: str) -> re.Match[str] | None:
        return re.search(re.escape(self.comment("from the spec @")).replace("@", r"(\{.*\})"), prose)

    def owns(self, entry: dict[str, Any]) -> bool:
        return str(entry.get("config_name", DEFAULT_CONFIG)) == self.config


class About(Record):
    license: str | None = None
    pretty_name: str | None = None
    tags: tuple[str, ...] = ()
    description: str = ""  # on the card's record, only its digest


def _with_about(card: "_ParsedCard", about: About) -> tuple[dict[str, Any], str]:
    """Return a card's YAML keys and its prose, with whatever has changed in the spec since the card last heard."""
    before = _recorded(card.marks.find_record(card.prose))
    return _with_keys(card.keys, before, about), _with_prose(card, before, about)


def _with_keys(keys: dict[str, Any], before: About, about: About) -> dict[str, Any]:
    changes: dict[str, Any] = {
        name: getattr(about, name)
        for name in ("pretty_name", "license")
        if keys.get(name) == getattr(before, name) != getattr(about, name)
    }
    on_card = keys.get("tags", [])
    present = on_card if isinstance(on_card, list) else [] if on_card in (None, "") else [on_card]
    tags = _tags(present, before.tags, about.tags)
    if tags != present:
        changes["tags"] = tags
    return {name: value for name, value in (keys | changes).items() if value or name not in changes}


def _with_prose(card: "_ParsedCard", before: About, about: About) -> str:
    prose, newline, marks = card.prose, card.newline, card.marks
    begin, end = marks.comment("description"), marks.comment("end of description")
    description = as_paragraphs(about.description)
    record = about.model_copy(update={"description": _digest(description)}).model_dump(exclude_defaults=True)
    escaped = json.dumps(record).replace(">", r"\u003e").replace("<", r"\u003c")
    comment = marks.comment(f"from the spec {escaped}")
    found = marks.find_record(prose)
    above, below = (prose[: found.start()], prose[found.end() :]) if found else ("", newline + prose)

    section = f"{begin}\n{description}\n{end}".replace("\n", newline) if description else ""
    old = re.search(f"{re.escape(begin)}(.*?){re.escape(end)}", prose, re.DOTALL)
    is_as_the_spec_left_it = _digest(old[1] if old else "") == before.description
    if is_as_the_spec_left_it and old:
        return (above + comment + below).replace(old[0], section, 1)
    if is_as_the_spec_left_it and section:
        return above + comment + newline + section + below
    return above + comment + below


def _recorded(found: re.Match[str] | None) -> About:
    """A record that is missing or mangled says nothing, so all that the card has then counts as a person's."""
    try:
        return About.model_validate_json(found[1] if found else "{}")
    except ValidationError:
        return About()


def _tags(present: list[Any], before: tuple[str, ...], now: tuple[str, ...]) -> list[Any]:
    kept = [tag for tag in present if tag in now or tag not in before]
    return kept + [tag for tag in dict.fromkeys(now) if tag not in before and tag not in present]


def _digest(text: str) -> str:
    """An editor may change the line ends."""
    return short_hash(text.split()) if text.strip() else ""


_MOST_PROFILES = 100  # columns


class DamagedCardError(StoreError):
    """A README's front matter is not what a card has, or cannot take shardmill's keys."""


@dataclass(frozen=True)
class _ParsedCard:
    """A README in its parts, each as it was written."""

    where: str
    marks: _Marks
    lead: str  # blank lines
    front_matter: str  # between the two `---` lines
    prose: str
    keys: dict[str, Any]
    newline: str

    @classmethod
    def parse(cls, card: bytes | None, location: Location | str) -> "_ParsedCard":
        marks = _Marks.of(location)
        where = f"{location.root if isinstance(location, Location) and location.config else location}/{paths.CARD}"
        try:
            text = (card or b"").decode("utf-8-sig")  # behind a byte order mark, `datasets` may overlook the keys
            match = _FRONT_MATTER.match(text)
            keys = (yaml.safe_load(match[2]) if match else None) or {}
            if not isinstance(keys, dict):
                raise ValueError("its front matter is not a mapping")
        except (ValueError, yaml.YAMLError) as error:
            raise DamagedCardError(f"{where} cannot be read as a dataset card: {error}.", "Correct it.") from None
        newline = "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"
        if not match:
            return cls(where, marks, "", "", text, keys, newline)
        return cls(where, marks, match[1], match[2], text[match.end() :], keys, newline)

    def rewrite(self, keys: dict[str, Any], prose: str) -> bytes:
        # The Hub's client overlooks front matter that has no lines, or a space after its `---`.
        fence = f"---{self.newline}"
        try:
            front_matter = edit_yaml(self.front_matter, keys, self.newline) or "{}" + self.newline
        except EntangledError as error:
            raise DamagedCardError(
                f"{self.where}: shardmill cannot update its own keys without changing yours: {error}.",
                f"It writes the {self.marks.config!r} entry in the lists `configs` and `dataset_info`, and what a "
                "spec's `card` says. Write those keys out plainly, once each, and let no other key refer to them.",
            ) from None
        return f"{self.lead}{fence}{front_matter}{fence}{prose}".encode()


def parse_card(card: bytes | None, where: Location | str) -> tuple[dict[str, Any], str]:
    """A card's YAML keys and its prose."""
    parsed = _ParsedCard.parse(card, where)
    return parsed.keys, parsed.prose


def card_entries(keys: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """The entries under `configs` or `dataset_info`, each of which may be one mapping or a list of them."""
    value = keys.get(key)
    return [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict)]


def check_editable(card: bytes | None, where: Location | str, about: About | None = None) -> None:
    """Refuse a card in which some dataset's keys could not be written without touching the user's."""
    parsed = _ParsedCard.parse(card, where)
    keys = _with_about(parsed, about)[0] if about else parsed.keys
    parsed.rewrite(_with_entries(keys, {}, parsed.marks), "")
    parsed.rewrite(
        _with_entries(keys, {key: {"description": "Any other entry"} for key in _OUR_KEYS}, parsed.marks), ""
    )


def render_card(
    head: Head, card: bytes | None, where: Location | str, about: About | None = None, written: Iterable[Manifest] = ()
) -> bytes:
    """`card` brought up to date with `head`, a spec and new manifests. Rendering the result again changes nothing."""
    parsed = _ParsedCard.parse(card, where)
    keys, prose, newline = parsed.keys, parsed.prose, parsed.newline
    if about:
        keys, prose = _with_about(parsed, about)
    begin, end = parsed.marks.comment("this section is rewritten at each publish"), parsed.marks.comment("end")
    before, found, rest = prose.partition(begin)
    after = rest.partition(end)[2] if end in rest else newline + rest
    if not found:
        before += newline if before.endswith("\n") or not before else 2 * newline
    profile = _profile_table(head, rest.partition(end)[0].replace(newline, "\n"), written)
    section = f"{begin}\n{_summary(head, parsed.marks.config)}{profile}\n{end}".replace("\n", newline)
    return parsed.rewrite(_with_entries(keys, _our_entries(head, parsed), parsed.marks), before + section + after)


def planned_card(head: Head, card: bytes | None, where: Location, about: About | None, splits: Iterable[str]) -> bytes:
    """Return the front matter that a run's commit will write. Columns that are not yet known have a stand-in."""
    parsed = _ParsedCard.parse(card, where)
    keys = _with_about(parsed, about)[0] if about else parsed.keys
    schema = head.arrow_schema if head.splits else pa.schema({"id": pa.int64()})
    entries = _entries(parsed.marks.config, dict.fromkeys([*head.splits, *splits]), schema, head.snapshot)
    return parsed.rewrite(_with_entries(keys, entries, parsed.marks), "")


def without_configs(card: bytes, where: Location) -> bytes:
    """Return a repo's card as one dataset's copy needs it: without what is said of the configs in folders."""
    parsed = _ParsedCard.parse(card, where)
    keys = parsed.keys
    for config in set(_CONFIG_PARTS.findall(parsed.prose)):
        keys = _with_entries(keys, {}, _Marks(config))
    return card if keys == parsed.keys else parsed.rewrite(keys, _CONFIG_PARTS.sub("", parsed.prose))


def _our_entries(head: Head, card: _ParsedCard) -> dict[str, dict[str, Any]]:
    """Return our config's entry under each of our keys. A dataset without rows has none."""
    if not head.splits:
        return {}
    # `datasets` keys its cache of a folder by these entries, and not by the files, so they must change with the rows.
    # A card of these very rows that does without the description is not stale, and gets one when they change.
    has_description = any(
        "description" in entry for entry in card_entries(card.keys, "configs") if card.marks.owns(entry)
    )
    is_described = has_description or f"Snapshot `{head.snapshot}`" not in card.prose
    return _entries(card.marks.config, head.splits, head.arrow_schema, head.snapshot if is_described else None)


def _entries(name: str, splits: Iterable[str], schema: pa.Schema, snapshot: str | None) -> dict[str, dict[str, Any]]:
    data = paths.DATA if name == DEFAULT_CONFIG else f"{name}/{paths.DATA}"
    files = [{"split": split, "path": f"{data}/{split}/partition=*/*.parquet"} for split in splits]
    config: dict[str, Any] = {"data_files": files}
    if snapshot:
        config["description"] = f"Snapshot {snapshot}"
    # Row counts stay out of the YAML: `datasets` refuses to load a subset of the files, or a folder in mid-publish,
    # when they differ.
    return {"configs": config, "dataset_info": {"features": card_features(schema)}}


def _with_entries(keys: dict[str, Any], ours: dict[str, dict[str, Any]], marks: _Marks) -> dict[str, Any]:
    """Return `keys` with `ours` in the place that our entries had, or else first."""
    keys = dict(keys)
    for key in _OUR_KEYS:
        present = card_entries(keys, key)
        entries = [entry for entry in present if not marks.owns(entry)]
        if key in ours:
            place = next((number for number, entry in enumerate(present) if marks.owns(entry)), 0)
            entries.insert(place, {"config_name": marks.config, **ours[key]})
        if entries:
            keys[key] = entries
        else:
            keys.pop(key, None)
    return keys


def _summary(head: Head, config: str) -> str:
    names = list(head.partitions)
    title = "Contents" if config == DEFAULT_CONFIG else f"Config {as_markdown(config)}"
    if not head.splits:
        return f"{'This dataset' if config == DEFAULT_CONFIG else title} has no rows yet."
    span = (
        f"{len(names):,} partitions, from {as_markdown(names[0])} to {as_markdown(names[-1])}"
        if names[1:]
        else "one partition"
    )
    lines = [f"## {title}", "", f"Plain Parquet files in {span}. Snapshot `{head.snapshot}`.", ""]
    lines += ["| Split | Rows | Shards | Stored | Stored / raw |", "|---|--:|--:|--:|--:|"]
    for split, totals in head.splits.items():
        ratio = "" if totals.ratio is None else f"{totals.ratio:.3f}"
        lines.append(
            f"| {as_markdown(split)} | {totals.rows:,} | {totals.shards:,} | {human_size(totals.stored)} | {ratio} |"
        )
    lines += ["", "| Column | Type |", "|---|---|"]
    lines += [f"| {as_markdown(field.name)} | {as_markdown(describe(field.type))} |" for field in head.arrow_schema]

    notes = [
        f"Column {as_markdown(name)} is rounded. The largest error is {loss}." for name, loss in head.losses.items()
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


def _profile_table(head: Head, old_section: str, written: Iterable[Manifest]) -> str:
    """Return the profile of the last partition. The head has no profiles, so the table stays while it is true."""
    shown = re.search(r"\n\n<!-- profile (\S+) (\w+) -->\n.*(?=\n\Z)", old_section, re.DOTALL)
    if shown and head.manifest_of(shown[1]) != shown[2]:
        shown = None
    live = [one for one in written if head.manifest_of(one.partition) == one.name and one.splits]
    last = max(live, key=lambda manifest: natural_order(manifest.partition), default=None)
    is_later = last and not (shown and natural_order(last.partition) <= natural_order(shown[1]))
    fields = list(profiles_of(last.splits.values()).values()) if last and is_later else []
    if not last or not fields:
        return shown[0] if shown else ""
    rows = [["Column", *PROFILE_HEADER], *([as_markdown(one.name), *one.cells()] for one in fields[:_MOST_PROFILES])]
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    some = f"the first {_MOST_PROFILES} columns of " if fields[_MOST_PROFILES:] else ""
    about = f"The values in {some}partition {as_markdown(last.partition)}. Text and bytes are measured by their length."
    table = "\n".join([header, "|---|" + "--:|" * len(PROFILE_HEADER), *lines])
    return f"\n\n<!-- profile {last.partition} {last.name} -->\n{about}\n\n{table}"
