"""The base of every JSON record that a dataset holds."""

import hashlib
import json
import shlex
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from shardmill.errors import DamagedError, ShardmillError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.runtime.caching import cached_property

Natural = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(pattern=r"^[0-9a-f]{8,64}$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ignored_types=(cached_property,))

    def dump(self) -> bytes:
        """Equal records give equal bytes."""
        return json.dumps(self.model_dump(mode="json", exclude_defaults=True), separators=(",", ":")).encode()

    @classmethod
    def parse(cls, data: bytes, where: str, advice: str = "") -> Self:
        """Fields that this release does not know are skipped."""
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged(where, f"{_dotted(first['loc']) or 'its JSON'}: {first['msg']}", advice) from None
        except ShardmillError as error:
            raise damaged(where, str(error), advice) from None


class StoredRecord(Record):
    """A record that keeps the bytes it was read from, so that it is named after them and copied without loss."""

    _stored: bytes | None = PrivateAttr(None)

    def dump(self) -> bytes:
        if self._stored is None:
            self._stored = super().dump()
        return self._stored

    @classmethod
    def parse(cls, data: bytes, where: str, advice: str = "") -> Self:
        record = super().parse(data, where, advice)
        record._stored = data
        return record

    @cached_property
    def name(self) -> str:
        return name_of_bytes(self.dump())

    @cached_property
    def unknown_fields(self) -> list[str]:
        """The stored fields that this release does not know, at any depth."""
        try:
            self.model_validate_json(self.dump(), extra="forbid")
        except ValidationError as error:
            return [_dotted(found["loc"]) for found in error.errors() if found["type"] == "extra_forbidden"]
        return []


def name_of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def damaged(where: str, how: str, advice: str = "") -> DamagedError:
    return DamagedError(f"{where} is damaged ({how}).", advice)


def damaged_head(location: Location, how: str) -> DamagedError:
    return damaged(f"{location}/{paths.HEAD}", how, repair_advice(location))


def repair_advice(location: Location) -> str:
    return f"`shardmill verify {shlex.quote(str(location))} --repair` mends it, and deletes nothing."


def _dotted(path: tuple[int | str, ...]) -> str:
    return ".".join(map(str, path))
