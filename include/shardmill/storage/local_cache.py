"""What this machine remembers about its own files. It only saves work, and may be deleted at any time."""

import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager

import xxhash

from shardmill.reader.cache import default_folder

log = logging.getLogger(__name__)

_FILE = "local-files.sqlite"


def recall(keys: Iterable[str]) -> dict[str, str]:
    """Return the value of each of these keys that has one."""
    found = {}
    with _database() as database:
        for key in keys:
            if row := database.execute("SELECT value FROM facts WHERE key = ?", [_hash(key)]).fetchone():
                found[key] = os.fsdecode(row[0])
    return found


def remember(values: Mapping[str, str]) -> None:
    if not values:
        return
    with _database() as database:
        rows = [(_hash(key), os.fsencode(value)) for key, value in values.items()]
        database.executemany("REPLACE INTO facts VALUES (?, ?)", rows)


def _hash(key: str) -> bytes:
    return xxhash.xxh3_128_digest(os.fsencode(key))


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    """Yield the cache within one transaction. A cache that cannot be used slows a run down, but does not stop it."""
    file = default_folder().expanduser() / _FILE
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        database = _connect(str(file))
    except (OSError, sqlite3.Error) as error:
        log.info("%s cannot be opened (%s), so local inputs are read to see whether they have changed.", file, error)
        database = _connect(":memory:")
    try:
        with closing(database), database:
            yield database
    except sqlite3.Error as error:
        log.info("%s cannot be used (%s), so local inputs are read to see whether they have changed.", file, error)


def _connect(file: str) -> sqlite3.Connection:
    database = sqlite3.connect(file, timeout=30)
    database.execute("CREATE TABLE IF NOT EXISTS facts (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")
    return database
