"""Checking the quotes of a whole block of CSV, since Arrow's parser forgives one that is out of place."""

import numpy as np

from shardmill.inputs.formats.csv_rows import Dialect
from shardmill.inputs.formats.patterns import matches_whole


def end_of_sound_rows(data: bytes, dialect: Dialect) -> int:
    """Return the end of a late row up to which every quote is in its place, or 0 if none was found."""
    if not dialect.quoted or b'"' not in data:
        return len(data)
    if dialect.padded or not dialect.delimiter.isascii():
        return 0
    if end := _end_of_paired_quotes(data, dialect.delimiter):
        return end
    # Counting is misled by a quote that is an ordinary character, as in 5". A pattern is not, but is slower.
    delimiter = f"\\x{ord(dialect.delimiter):02x}"
    cell = rf'(?:"(?:[^"]|"")*"|[^"{delimiter}\r\n][^{delimiter}\r\n]*|)'
    return len(data) if matches_whole(data, rf"{cell}(?:[{delimiter}\r\n]{cell})*") else 0


def _end_of_paired_quotes(data: bytes, delimiter: str) -> int:
    """Return the end of the last line outside quotes, if each pair before that is at the ends of a cell. Otherwise 0.

    A doubled quote within a cell counts as one pair that ends and another that starts.
    """
    characters = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(characters == ord('"'))
    end = len(data)
    if len(quotes) % 2:
        line_ends = np.flatnonzero(characters == ord("\n")) + 1
        end = int(line_ends[np.searchsorted(quotes, line_ends) % 2 == 0].max(initial=0))
        quotes = quotes[quotes < end]
    before_openings, after_closings = quotes[0::2] - 1, quotes[1::2] + 1
    # At either end of the data, a quote is its own neighbour.
    neighbours = np.take(characters, np.concatenate([before_openings, after_closings]), mode="clip")
    return end if np.isin(neighbours, list(f'{delimiter}"\r\n'.encode())).all() else 0
