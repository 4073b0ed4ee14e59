"""The head's file: where it is, its checksum, and the formats that can be read. Only `repo` may import this."""

import json
import re
import shlex
from functools import lru_cache

from shardmill.errors import DamagedError, StoreError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.head import FORMAT, WRITER, Head
from shardmill.metadata.records import Record, damaged, name_of_bytes

PATH = f"{paths.META}/head.json"

_CHECKSUM = re.compile(rb',"checksum":"([0-9a-f]{20})"\}')
_CHECKSUM_LENGTH = 35
_FORMAT_1_KEYS = {"format", "schemas", "partitions"}


class _FormatField(Record):
    format: int


def seal(head: Head) -> bytes:
    """Return a head's bytes, which end with a checksum of all that comes before it."""
    body = head.dump().removesuffix(b"}")
    return b'%s,"checksum":"%s"}' % (body, name_of_bytes(body).encode())


@lru_cache(maxsize=4)  # a publish reads the same head several times
def parse(data: bytes, location: Location) -> Head:
    """Check and parse a head of any format that this release reads."""
    where, advice = f"{location}/{PATH}", repair_advice(location)
    body = data[:-_CHECKSUM_LENGTH]
    sealed = _CHECKSUM.fullmatch(data[-_CHECKSUM_LENGTH:])
    if sealed and sealed[1].decode() != name_of_bytes(body):
        raise damaged_head(location, "it does not match its checksum")
    found = _FormatField.parse(data, where, advice).format
    if found > FORMAT:
        doubt = "If no newer release has written there, the head is damaged: move it away, and then repair the dataset."
        raise StoreError(
            f"{where} is in format {found}, and this release of shardmill reads up to format {FORMAT}. "
            "Upgrade shardmill.",
            "" if sealed else doubt,
        )
    if sealed and found == FORMAT:
        return Head.parse(body + b"}", where, advice)
    if found != 1:
        raise damaged_head(location, "it has no checksum")

    # Format 1 has no checksum, but no release ever added a key to it, so an unknown one is a misspelt one.
    head = Head.parse(data, where, advice)
    if unknown := sorted(head.model_fields_set - _FORMAT_1_KEYS) + head.unknown_fields:
        raise damaged_head(location, f"format 1 has no key {unknown[0]!r}")
    pairs = dict(json.loads(data, object_pairs_hook=list)).get("partitions", [])
    if [name for name, _ in pairs] != sorted(head.partitions):
        raise damaged_head(location, "its partitions are out of order, or one is there twice")
    return head


def check_understood(head: Head, location: Location) -> None:
    """Refuse to build on a head that says more than this release could keep."""
    if head.writer > WRITER:
        reason = f"asks for a writer of format {head.writer}"
    elif head.unknown_fields:
        reason = f"has the field {head.unknown_fields[0]!r}"
    else:
        return
    raise StoreError(
        f"{location}/{PATH} {reason}, which this release of shardmill does not know. It can read the dataset, but "
        "not change or sync it. Upgrade shardmill."
    )


def damaged_head(location: Location, how: str) -> DamagedError:
    return damaged(f"{location}/{PATH}", how, repair_advice(location))


def repair_advice(location: Location) -> str:
    return f"`shardmill verify {shlex.quote(str(location))} --repair` mends it, and deletes nothing."
