"""Plain text, with a row for each line."""

from collections.abc import Iterator
from itertools import islice
from typing import TextIO


def read(text: TextIO) -> Iterator[dict[str, list[str]]]:
    while lines := text.readlines(8_000_000):
        if any("\0" in line for line in islice(lines, 10)):
            raise UnicodeError("it holds zero bytes")
        yield {"text": [line.removesuffix("\n") for line in lines]}
