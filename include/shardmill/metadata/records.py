"""The base of every JSON record that a dataset holds."""

import json
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardmill.errors import DamagedError, ShardmillError

Natural = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(pattern=r"^[0-9a-f]{8,64}$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def dump(self) -> bytes:
        """Equal records give equal bytes."""
        return json.dumps(self.model_dump(mode="json", exclude_defaults=True), separators=(",", ":")).encode()

    @classmethod
    def parse(cls, data: bytes, where: str) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged(where, f"{'.'.join(map(str, first['loc'])) or 'its JSON'}: {first['msg']}") from None
        except ShardmillError as error:
            raise damaged(where, str(error)) from None


def damaged(where: str, how: str) -> DamagedError:
    return DamagedError(f"{where} is damaged ({how}). Restore it from another destination with `shardmill sync`.")
