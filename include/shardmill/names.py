"""The names and counts that users choose, and the limits on them."""

import difflib
import hashlib
import json
import re
import secrets
from collections.abc import Collection

from shardmill.errors import SpecError

MAX_SPEC_BYTES = 1_000_000
MAX_DEPTH = 32  # of a spec, and of a column's type
MAX_ROW_BYTES = 1_000_000_000  # of a line of text, and of a row's values
MAX_COLUMNS = 50_000
MAX_ITEMS = 10_000_000  # in a partition
MAX_SHARDS = 10_000  # in a partition: the Hub's limit on the entries of a folder
MAX_PARTITIONS = 10_000  # in a dataset, for the same reason

APPENDED = "push-"  # starts the name of a partition that is named after its rows
PARTITION = r"[A-Za-z0-9][A-Za-z0-9_+-]*(?:\.[A-Za-z0-9_+-]+)*"
SPLIT = r"\w+(?:\.\w+)*"  # what `datasets` accepts


def check_partition(name: str) -> str:
    if not isinstance(name, str) or not _fits(PARTITION, name):
        day = re.fullmatch(r"\s*(\d{4})\D(\d\d?)\D(\d\d?)\s*", str(name))
        raise SpecError(
            f"partition {name!r} is not allowed: use up to 100 ASCII letters, digits, '-', '_', '+' and inner dots, "
            "such as 2026-01-05 or v1.",
            f"Write this day as {day[1]}-{day[2]:0>2}-{day[3]:0>2}." if day else "",
        )
    return name


def check_split(name: str) -> str:
    if not isinstance(name, str) or not _fits(SPLIT, name) or name.lower() == "all":
        raise SpecError(
            f"split {name!r} is not allowed: use letters, digits, '_' and inner dots, up to 100 bytes, and not 'all'."
        )
    return name


def _fits(pattern: str, name: str) -> bool:
    # A folder whose name ends in .parquet would be caught by readers' globs.
    return re.fullmatch(pattern, name) is not None and len(name.encode()) <= 100 and not name.endswith(".parquet")


def unknown_name(name: str, known: Collection[str]) -> str:
    """Say that a name is not among those known, and which is nearest."""
    nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
    return f"`{name}` is not known. " + (f"Did you mean `{nearest[0]}`?" if nearest else "There are none.")


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts part-2 before part-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)] + [(name, 0)]


_as_json = json.JSONEncoder(sort_keys=True, default=str, check_circular=False).encode


def short_hash(*content: object) -> str:
    """A short name for JSON-like content: equal content, equal name."""
    return hashlib.sha256(_as_json(content).encode()).hexdigest()[:20]


def unique_id() -> str:
    return secrets.token_hex(6)


def as_paragraphs(text: str) -> str:
    """Users' prose as Markdown that only shows it. Unlike `as_markdown`, this leaves punctuation readable."""
    paragraphs = [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text.strip())]
    markup = r"[<>&\[\]*`~|$\\]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]|(?<=\d)[.)](?= )"
    return "\n\n".join(re.sub(markup, lambda match: f"&#{ord(match[0])};", paragraph) for paragraph in paragraphs)


def as_markdown(text: str) -> str:
    """Users' text as Markdown that shows it and does nothing else."""
    return re.sub(r"[^\w ,=()\[\]-]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)


def printable(text: str, kept: str = "") -> str:
    """Users' text with escapes for the characters that would break a line, or turn it around, other than the `kept`."""
    unprintable = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unprintable, lambda match: match[0] if match[0] in kept else ascii(match[0])[1:-1], text)
