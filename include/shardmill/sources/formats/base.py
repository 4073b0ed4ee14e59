"""What an input format has to provide."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, ClassVar, Protocol, TextIO

import pyarrow as pa

from shardmill.sources.corrections import Corrections
from shardmill.sources.formats.limits import LineLimit
from shardmill.spec import Column, ReadOptions

_READ_BYTES = 1 << 18


class InputFormat(ABC):
    """Turns the bytes of one kind of file into batches.

    `FileReader` does what all formats share: it opens and decompresses a file, renames its columns, and names the file
    in the message when a format raises a `ValueError`, an `OSError` or one of Arrow's errors.
    """

    needs_seeking: ClassVar[bool] = False  # if so, a compressed file is first unpacked to disk
    parse_errors: ClassVar[tuple[type[Exception], ...]] = ()  # what else its parser raises at a malformed file

    def __init__(self, options: ReadOptions, columns: Mapping[str, Column], corrections: Corrections) -> None:
        """`columns` holds the spec's declarations, under the names that the columns have in the files."""
        self.options = options
        self.columns = columns
        self.corrections = corrections
        # Opens each of the files that are read together, for a format in which one file can affect another's types.
        self.all_files: Sequence[Callable[[], AbstractContextManager[BinaryIO]]] = ()

    @abstractmethod
    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[Any]:
        """Yield a file's rows as batches of bounded size, of any kind that a generator may yield.

        `name` is for messages. `schema` is what an `UntypedFormat` inferred. For any other format it is None, or the
        columns that all the files were found to have once renamed and shaped.
        """


class Inference(Protocol):
    """Works out the types that hold every value of all the files that it is shown."""

    def add(self, stream: BinaryIO, name: str) -> None:
        """Look at every value of one more file."""

    def schema(self) -> pa.Schema:
        """Return the columns and types of the files so far."""


class UntypedFormat(InputFormat):
    """A format whose files do not state their types, and so are read twice: to infer, and to convert."""

    @abstractmethod
    def inference(self) -> Inference:
        """Start an inference that has seen no file yet."""


def as_text(stream: BinaryIO | LineLimit, options: ReadOptions, newline: str | None = "") -> TextIO:
    """Decode a file in the spec's `encoding`, without UTF-8's byte order mark. `newline` is as in `open`.

    Reading raises a `LimitError` at a line that is too long.
    """
    limited = stream if isinstance(stream, LineLimit) else LineLimit(stream)
    is_utf8 = options.encoding.lower().replace("_", "-") in ("utf-8", "utf8")
    encoding = "utf-8-sig" if is_utf8 else options.encoding
    return io.TextIOWrapper(io.BufferedReader(limited, _READ_BYTES), encoding, newline=newline)
