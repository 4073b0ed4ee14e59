"""What a spec says of its dataset on the card. Whatever a person has changed there since is left as they put it.

To tell the two apart, the card has a comment that records what the spec said last.
"""

import json
import re
from typing import Any

from pydantic import ValidationError

from shardmill.metadata.records import Record
from shardmill.names import as_paragraphs, short_hash

_RECORD = re.compile(r"<!-- shardmill: from the spec (\{.*\}) -->\r?\n?")
_BEGIN, _END = "<!-- shardmill: description -->", "<!-- shardmill: end of description -->"
_DESCRIPTION = re.compile(rf"{_BEGIN}(.*?){_END}", re.DOTALL)


class About(Record):
    license: str | None = None
    pretty_name: str | None = None
    tags: tuple[str, ...] = ()
    description: str = ""  # on the card's record, only its digest


def with_about(keys: dict[str, Any], prose: str, about: About) -> tuple[dict[str, Any], str]:
    """Return a card's YAML keys and its prose, with whatever has changed in the spec since the card last heard."""
    before = _recorded(prose)
    keys = dict(keys)
    for name in ("pretty_name", "license"):
        if keys.get(name) == getattr(before, name):
            keys[name] = getattr(about, name)
    keys["tags"] = _tags(keys.get("tags"), before.tags, about.tags)
    for name in ("pretty_name", "license", "tags"):
        if name in keys and not keys[name]:
            del keys[name]

    description = as_paragraphs(about.description)
    record = about.model_copy(update={"description": _digest(description)}).model_dump(exclude_defaults=True)
    comment = json.dumps(record).replace(">", r"\u003e").replace("<", r"\u003c")
    prose = _with_description(_RECORD.sub("", prose), before.description, description)
    return keys, f"<!-- shardmill: from the spec {comment} -->\n{prose}"


def _recorded(prose: str) -> About:
    """A record that is missing or mangled says nothing, so all that the card has then counts as a person's."""
    found = _RECORD.search(prose)
    try:
        return About.model_validate_json(found[1] if found else "{}")
    except ValidationError:
        return About()


def _tags(on_card: Any, before: tuple[str, ...], now: tuple[str, ...]) -> list[Any]:
    present = on_card if isinstance(on_card, list) else [on_card] if on_card else []
    kept = [tag for tag in present if tag in now or tag not in before]
    return kept + [tag for tag in dict.fromkeys(now) if tag not in before and tag not in present]


def _with_description(prose: str, digest_before: str, description: str) -> str:
    found = _DESCRIPTION.search(prose)
    if _digest(found[1] if found else "") != digest_before:  # a person has edited or removed it
        return prose
    section = f"{_BEGIN}\n{description}\n{_END}" if description else ""
    if found:
        return prose[: found.start()] + section + prose[found.end() :]
    return f"{section}\n{prose}" if section else prose


def _digest(text: str) -> str:
    """An editor may change the line ends."""
    return short_hash(text.split()) if text.strip() else ""
