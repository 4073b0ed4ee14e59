"""Small files are parsed and converted together, and must give what each would give alone."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.pictures import png
from tests.support.projects import ids

FILES = 200


def rows_of(number):
    extra = {"late": number / 4} if number >= 150 else {}
    return [{"id": 10 * number + row, "text": f"{number}/{row}", **extra} for row in range(1 + number % 3)]


def lines_of(number):
    ending = ["\n", "\r\n", "", "\n\n"][number % 4 if number > 130 else number % 3]
    return ("\n".join(map(json.dumps, rows_of(number))) + ending).encode()


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(FILES):
        (tmp_path / "in" / f"{number}.jsonl").write_bytes(lines_of(number))
    return tmp_path / "in"


def test_each_file_keeps_its_rows_and_is_known_again_by_itself(inputs, folder):
    shardmill.push(inputs, folder.location)
    expected = [{"late": None} | row for number in range(FILES) for row in rows_of(number)]
    assert shardmill.load(folder.location).to_table().to_pylist() == expected
    for number in (70, 71, 199):
        (copy := inputs.with_name(f"copy-{number}.jsonl")).write_bytes(lines_of(number))
        assert not shardmill.push(copy, folder.location, allow_new_columns=True).changed


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({70: b'{"id": 1}\n{"id": 2,}\n'}, {}, r"/70\.jsonl, line 2: not valid JSON"),
        ({70: b'{"id": 1}{"id": 2}\n{"id":\n', 71: b"3}\n"}, {}, r"/70\.jsonl, line 1"),
        ({70: b'{"id": 1, "text": "\xff"}\n'}, {}, r"/70\.jsonl is not utf-8"),
        ({70: b'{"id": 1}\n{"id": 99999}\n', 90: b'{"id": 99999}'}, {"columns": {"id": "int16"}}, r"/70\.jsonl, row 1"),
        ({70: b'{"other": 1}\n'}, {}, r"/70\.jsonl has no column in common"),
    ],
)
def test_a_fault_is_named_with_its_own_file(inputs, folder, files, options, message):
    for number, content in files.items():
        (inputs / f"{number}.jsonl").write_bytes(content)
    with pytest.raises(ShardmillError, match=message):
        shardmill.push(inputs, folder.location, **options)


def test_files_of_different_splits_stay_apart(tmp_path, folder):
    for number in range(6):
        pq.write_table(
            pa.table({"id": [number]}), tmp_path / f"{number}-{'test' if number in (2, 3) else 'train'}.parquet"
        )
    shardmill.push(f"{tmp_path}/*.parquet", folder.location)
    assert (ids(folder), ids(folder, "test")) == ([0, 1, 4, 5], [2, 3])


@pytest.mark.parametrize("extension", ["jsonl", "txt", "png"])
def test_each_small_file_in_a_bucket_is_fetched_by_one_request(gcs, folder, extension):
    for number in range(40):
        gcs.put(f"{number}.{extension}", png(number) if extension == "png" else b'{"id": %d}' % number)
    assert shardmill.push(gcs.location, folder.location).rows == 40
    assert len([request for request in gcs.server.requests if f".{extension}" in request.target]) == 40


def test_a_push_imports_pandas_only_for_values_that_need_it(tmp_path, folder):
    def push(name, *options):
        command = [sys.executable, "-X", "importtime", "-m", "shardmill", "push", tmp_path / name, *options]
        return subprocess.run([*command, "--to", folder.location], capture_output=True, text=True).stderr

    pq.write_table(pa.table({"at": pa.array([1], pa.timestamp("ns"))}), tmp_path / "times.parquet")
    assert "cannot hold Timestamp('1970-01-01 00:00:00.000000001')" in push(
        "times.parquet", "--column", "at=timestamp[s]"
    )
    assert "pandas.core" not in push("times.parquet")
    assert shardmill.load(folder.location).to_table()["at"].cast(pa.int64()).to_pylist() == [1]
