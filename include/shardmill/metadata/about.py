"""What a spec says of its dataset on the card. Whatever a person has changed there since is left as they put it.

To tell the two apart, the card has a comment that records what the spec said last.
"""

import json
import re
from typing import Any

from pydantic import ValidationError

from shardmill.metadata.records import Record
from shardmill.names import as_paragraphs, short_hash

_RECORD = re.compile(r"<!-- shardmill: from the spec (\{.*\}) -->")
_BEGIN, _END = "<!-- shardmill: description -->", "<!-- shardmill: end of description -->"
_DESCRIPTION = re.compile(rf"{_BEGIN}(.*?){_END}", re.DOTALL)


class About(Record):
    license: str | None = None
    pretty_name: str | None = None
    tags: tuple[str, ...] = ()
    description: str = ""  # on the card's record, only its digest


def with_about(keys: dict[str, Any], prose: str, about: About, newline: str) -> tuple[dict[str, Any], str]:
    """Return a card's YAML keys and its prose, with whatever has changed in the spec since the card last heard."""
    before = _recorded(prose)
    return _with_keys(keys, before, about), _with_prose(prose, before, about, newline)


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


def _with_prose(prose: str, before: About, about: About, newline: str) -> str:
    description = as_paragraphs(about.description)
    record = about.model_copy(update={"description": _digest(description)}).model_dump(exclude_defaults=True)
    escaped = json.dumps(record).replace(">", r"\u003e").replace("<", r"\u003c")
    comment = f"<!-- shardmill: from the spec {escaped} -->"
    found = _RECORD.search(prose)
    above, below = (prose[: found.start()], prose[found.end() :]) if found else ("", newline + prose)

    section = f"{_BEGIN}\n{description}\n{_END}".replace("\n", newline) if description else ""
    old = _DESCRIPTION.search(prose)
    is_as_the_spec_left_it = _digest(old[1] if old else "") == before.description
    if is_as_the_spec_left_it and old:
        return (above + comment + below).replace(old[0], section, 1)
    if is_as_the_spec_left_it and section:
        return above + comment + newline + section + below
    return above + comment + below


def _recorded(prose: str) -> About:
    """A record that is missing or mangled says nothing, so all that the card has then counts as a person's."""
    found = _RECORD.search(prose)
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
