"""Plain text, with a row for each line."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from shardmill.sources.formats.base import InputFormat, as_text

_BATCH_CHARACTERS = 8_000_000
_CHECKED_LINES = 10  # of each batch, for the zero bytes that give away UTF-16 or a binary file


class TextFormat(InputFormat):
    """Lines of text, without their line ends, as the column `text`."""

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[dict[str, list[str]]]:
        text = as_text(stream, self.options, newline=None)
        while lines := text.readlines(_BATCH_CHARACTERS):
            if any("\0" in line for line in lines[:_CHECKED_LINES]):
                raise UnicodeError("it holds zero bytes")
            yield {"text": [line.removesuffix("\n") for line in lines]}
