"""Rows by five authors, of whom the tests of deleting and purging remove one."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from shardmill import Repository
from tests.support.places import Repo

DAY, NEXT = "2026-01-05", "2026-01-06"
GONE = "writer-three"
AUTHORS = ["writer-zero", "writer-one", "writer-two", GONE, "writer-four"]
BY_ID = {"splits": {"train": 0.7, "test": 0.3}, "split_by": "id"}


def row(number):
    author = AUTHORS[number % 5]
    return {"id": number, "author": author, "text": f"{author} " * (1 + number % 7), "x": [number / 2, -number]}


def rows(numbers):
    return pa.Table.from_pylist([row(number) for number in numbers]).to_pydict()


def stored(place, **options):
    splits = Repository(place.location).inspect(**options).splits
    tables = (shardmill.load(place.location, split, **options).to_table() for split in splits)
    return sorted((one for table in tables for one in table.to_pylist()), key=lambda one: one["id"])


def without(numbers):
    return [row(number) for number in numbers if row(number)["author"] != GONE]


def everything_at(place):
    """Every file's bytes, and each decoded if it is Parquet. On the Hub, those of every revision."""
    files = list(place.files().values())
    if isinstance(place, Repo):
        files = [file.data for file in place.repo.lfs.values()]
        files += [file.data for tree in place.repo.commits.values() for file in tree.values() if not file.sha256]
    decoded = [str(pq.read_table(io.BytesIO(data)).to_pylist()).encode() for data in files if data[:4] == b"PAR1"]
    return b"".join([*files, *decoded])
