"""The head's file: where it is, its checksum, and the formats that can be read. Only `repo` may import this."""

import re
from functools import lru_cache

from shardmill.compat import format1
from shardmill.errors import StoreError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.head import FORMAT, WRITER, Head
from shardmill.metadata.records import Record, damaged_head, name_of_bytes, repair_advice

_CHECKSUM = re.compile(rb',"checksum":"([0-9a-f]{20})"\}')
_CHECKSUM_LENGTH = 35


class _FormatField(Record):
    format: int


def seal(head: Head) -> bytes:
    """Return a head's bytes, which end with a checksum of all that comes before it."""
    return _with_checksum(head.dump().removesuffix(b"}"))


def pad(sealed: bytes) -> bytes:
    """Return the same head in bytes that it has never had: with one more space before the checksum."""
    return _with_checksum(sealed[:-_CHECKSUM_LENGTH] + b" ")


def _with_checksum(body: bytes) -> bytes:
    return b'%s,"checksum":"%s"}' % (body, name_of_bytes(body).encode())


@lru_cache(maxsize=4)  # a publish reads the same head several times
def parse(data: bytes, location: Location) -> Head:
    """Check and parse a head of any format that this release reads."""
    where, advice = f"{location}/{paths.HEAD}", repair_advice(location)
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
    return format1.parse_head(data, location)


def check_understood(head: Head, location: Location) -> None:
    """Refuse to build on a head that says more than this release could keep."""
    if head.writer > WRITER:
        reason = f"asks for a writer of format {head.writer}"
    elif head.unknown_fields:
        reason = f"has the field {head.unknown_fields[0]!r}"
    else:
        return
    raise StoreError(
        f"{location}/{paths.HEAD} {reason}, which this release of shardmill does not know. It can read the dataset, "
        "but not change or sync it. Upgrade shardmill."
    )
