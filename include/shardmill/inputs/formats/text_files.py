"""Plain text, with a row for each line."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.inputs.formats.base import InputFormat
from shardmill.inputs.formats.lines import Block, line_blocks, utf8_chunks
from shardmill.runtime.threads import map_blocks


class TextFormat(InputFormat):
    """Lines of text, without their line ends, as the column `text`."""

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.Table]:
        return map_blocks(_table, line_blocks(utf8_chunks(stream, self.options.encoding)))


def _table(block: Block) -> pa.Table:
    text = block.data.decode()
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = pc.split_pattern(pa.array([text]), "\n").values
    return pa.table({"text": lines[: block.line_count]})
