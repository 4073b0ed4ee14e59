"""Files of every format, and the folders that they come in."""

import bz2
import gzip
import io
import json
import lzma
from decimal import Decimal

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

import shardmill
from tests.support.places import Folder, load_dataset, parquet_bytes
from tests.support.projects import ids

ROWS = {"id": [1, 2], "text": ["é", "007"]}


def _written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def _stream(sink):
    with pa.ipc.new_stream(sink, pa.table(ROWS).schema) as writer:
        writer.write(pa.table(ROWS))


FILES = {
    "parquet": parquet_bytes(ROWS),
    "arrow": _written(_stream),
    "feather": _written(lambda sink: pa.feather.write_feather(pa.table(ROWS), sink)),
    "npz": _written(lambda sink: np.savez_compressed(sink, **ROWS)),
    "jsonl": '{"id": 1, "text": "é"}\n\n{"text": "007", "id": 2}'.encode(),
    "json": json.dumps(pa.table(ROWS).to_pylist(), indent=2).encode("utf-8-sig"),
    "csv": "id,text\n1,é\n2,007\n".encode(),
    "TSV": "id\ttext\r\n1\té\r\n2\t007".encode(),
}
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


@pytest.fixture
def source(tmp_path):
    return Folder(tmp_path / "données [2026]")


@pytest.fixture
def pushed(cli, source, folder):
    def push(files, *options):
        for name, data in files.items():
            source.put(name, data.encode() if isinstance(data, str) else data)
        cli.json("push", source.location, "--to", folder.location, *options)
        return shardmill.load(folder.location).to_table().to_pydict()

    return push


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("extension", FILES)
def test_every_format_gives_the_same_rows_and_so_the_same_partition(pushed, folder, extension, compression):
    assert pushed({f"my file.{extension}{compression}": COMPRESSIONS[compression](FILES[extension])}) == ROWS
    assert not shardmill.push(ROWS, folder.location).changed


@pytest.mark.parametrize("extension", ["parquet", "arrow", "npz", "json", "csv.gz"])
def test_a_file_that_is_cut_short_is_named_and_nothing_is_published(cli, source, folder, extension):
    data = gzip.compress(FILES["csv"]) if extension == "csv.gz" else FILES[extension]
    source.put(f"a.{extension}", data)
    source.put(f"b.{extension}", data[:-20])
    assert f"b.{extension}" in cli.error("push", source.location, "--to", folder.location)
    assert folder.files() == {}


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, lambda array: array.astype(">f4")])
def test_an_npy_file_is_one_column_that_can_be_renamed(pushed, folder, form):
    array = np.arange(24, dtype="f4").reshape(2, 3, 4)
    assert pushed({"a.npy": _written(lambda sink: np.save(sink, form(array)))}, "--rename", "data=x") == {
        "x": array.tolist()
    }
    assert next(shardmill.load(folder.location).batches(2))["x"].dtype == "float32"


def test_an_empty_parquet_file_appends_nothing_but_cannot_stand_for_a_named_partition(pushed, cli, source, folder):
    assert pushed({"a.parquet": parquet_bytes({"id": pa.array([], pa.int8())})}) == {}
    assert shardmill.load(folder.location).num_rows == 0 and not folder.shards()
    assert "found 0" in cli.error("push", source.location, "--to", folder.location, "--partition", "night")


def test_plain_text_is_one_row_a_line(pushed):
    assert pushed({"a.txt": "\ufeffone\r\n\r\n 3 \x0c\u2028x\n"}) == {"text": ["one", "", " 3 \x0c\u2028x"]}


def test_order_is_kept_and_small_files_share_a_shard(pushed, folder):
    assert pushed({f"part-{number}.jsonl": f'{{"id": {number}}}' for number in range(25)}) == {"id": list(range(25))}
    assert len(folder.shards()) == 1


def test_json_changes_nothing_silently(pushed):
    rows = [
        {"zip": "02116", "big": 2**63 - 1, "day": "2026-01-05", "word": "null", "n": 1, "o": {"a": [1]}},
        {"zip": "1", "big": 1, "day": "2026-01-05T10:00:00", "word": None, "n": 2.5, "o": {"a": [], "b": "x"}},
    ]
    found = pushed({"a.jsonl": json.dumps(rows[0]), "b.jsonl": json.dumps(rows[1] | {"late": True})})
    rows[0]["o"]["b"] = None
    assert pa.table(found).to_pylist() == [rows[0] | {"late": None}, rows[1] | {"late": True}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "seven"}', 'line 5001: field "id" is "seven": earlier rows have int64'),
        ('{"id": true}', 'line 5001: field "id" is true'),
        ('{"id": 18446744073709551616}', "does not fit 64 bits"),
        ('{"id": 1', "line 5001: not valid JSON"),
        ("[1]", "line 5001: expected an object"),
    ],
)
def test_a_bad_json_line_deep_in_the_file_is_named(cli, source, folder, line, message):
    source.put("rows.jsonl", ('{"id": 7}\n' * 5000 + line).encode())
    error = cli.error("push", source.location, "--to", folder.location)
    assert "rows.jsonl" in error and message in error and folder.files() == {}


def test_a_long_integer_is_not_rounded_to_share_a_column_with_floats(cli, source, folder):
    source.put("rows.jsonl", b'{"x": 0.5}\n{"x": 9007199254740993}')
    assert 'line 2: field "x"' in cli.error("push", source.location, "--to", folder.location)


@pytest.mark.parametrize(("dtype", "expected"), [("string", ["7", "8", None]), ("int16", [7, 8, None])])
def test_a_json_field_may_change_type_once_it_is_declared(pushed, dtype, expected):
    assert pushed({"a.jsonl": '{"id": 7}\n{"id": "8"}\n{}'}, "--column", f"id={dtype}") == {"id": expected}


AS_JSON = {"jsonl": "\n".join, "json": lambda rows: f"[{','.join(rows)}]"}


@pytest.mark.parametrize("kind", AS_JSON)
@pytest.mark.parametrize(
    ("dtype", "written", "expected"),
    [
        ("decimal(30,2)", ["12345678901234567890.12", "3"], [Decimal("12345678901234567890.12"), 3]),
        ("decimal(30,20)[2]", ["[0.10000000000000000001, 1e2]"], [[Decimal("0.10000000000000000001"), 100]]),
        ("string", ["1.10", "true", '{"a": [0.5]}', '"é"'], ["1.10", "true", '{"a": [0.5]}', "é"]),
        (
            "string",
            ['{"é":[12345678901234567890.12,null],"b":{}}'],
            ['{"é": [12345678901234567890.12, null], "b": {}}'],
        ),
        ("uint64", ["18446744073709551615", "0"], [2**64 - 1, 0]),
        ("int64", ["-9223372036854775808"], [-(2**63)]),
        ("float32", ["0.5", "2", '"4"'], [0.5, 2, 4]),
    ],
)
def test_a_declared_json_field_keeps_every_digit(pushed, kind, dtype, written, expected):
    rows = [f'{{"x": {value}, "other": {{"floats": [0.1, 2]}}}}' for value in written]
    found = pushed({f"a.{kind}": AS_JSON[kind](rows)}, "--column", f"x={dtype}")
    assert found == {"x": expected, "other": [{"floats": [0.1, 2.0]}] * len(rows)}


@pytest.mark.parametrize("kind", AS_JSON)
@pytest.mark.parametrize("row", ['{"a": 1, "a": 2}', '{"a": 1, "a": true}', '{"o": [{"a": null, "a": 2}]}'])
def test_a_json_key_with_two_values_is_refused(cli, source, folder, kind, row):
    source.put(f"rows.{kind}", AS_JSON[kind](['{"a": 1}', row]).encode())
    error = cli.error("push", source.location, "--to", folder.location)
    assert f"rows.{kind}" in error and ' 2: an object has "a" twice' in error and folder.files() == {}


@pytest.mark.parametrize("kind", AS_JSON)
@pytest.mark.parametrize("dtype", ["decimal(5,2)", "float32"])
def test_a_declared_json_field_that_nests_too_deep_is_refused(cli, source, folder, kind, dtype):
    source.put(f"rows.{kind}", AS_JSON[kind]([f'{{"x": {"[" * 600}1.5{"]" * 600}}}']).encode())
    error = cli.error("push", source.location, "--to", folder.location, "--column", f"x={dtype}")
    assert f"rows.{kind}" in error and " deep" in error and folder.files() == {}


@pytest.mark.parametrize("kind", AS_JSON)
def test_a_json_key_may_repeat_its_value(pushed, kind):
    assert pushed({f"a.{kind}": AS_JSON[kind](['{"a": [1.5], "a": [1.5]}', '{"a": []}'])}) == {"a": [[1.5], []]}


def test_json_lists_become_a_declared_tensor(pushed, folder):
    pushed({"a.jsonl": '{"x": [[1, 0.5]]}\n{"x": [[2, 3]]}'}, "--column", "x=float32[1,2]")
    assert next(shardmill.load(folder.location).batches(2))["x"].shape == (2, 1, 2)


@pytest.mark.parametrize("write", [parquet_bytes, lambda rows: json.dumps(pa.table(rows).to_pylist()).encode()])
def test_late_and_null_columns_give_all_shards_one_schema(pushed, folder, write):
    name = "{}.parquet" if write is parquet_bytes else "{}.json"
    first = {"id": np.random.default_rng(0).integers(2**62, size=2000), "note": [None] * 2000}
    found = pushed(
        {name.format("a"): write(first), name.format("b"): write({"id": [1], "note": ["x"], "late": [2]})},
        "--shard-size",
        "1kB",
    )
    assert (found["note"][-2:], found["late"][-2:]) == ([None, "x"], [None, 2])
    assert len(json.loads(folder.head())["schemas"]) == 1


def test_a_save_to_disk_folder_keeps_its_splits_order_and_features(cli, source, folder):
    features = datasets.Features(
        {
            "id": datasets.Value("int32"),
            "x": datasets.Array2D((1, 2), "float32"),
            "label": datasets.ClassLabel(names=["no", "yes"]),
        }
    )

    def split(rows):
        return datasets.Dataset.from_dict(
            {"id": rows, "x": [[[row, 0]] for row in rows], "label": [row % 2 for row in rows]}, features
        )

    original = datasets.DatasetDict(train=split(range(30)), test=split(range(30, 33)), hard_cases=split([40]))
    original.save_to_disk(source.root.parent / "saved", num_shards={"train": 10, "test": 1, "hard_cases": 1})
    cli.json("push", source.root.parent / "saved", "--to", folder.location)
    loaded = load_dataset(folder)
    assert {name: rows.to_dict() for name, rows in loaded.items()} == {
        name: rows.to_dict() for name, rows in original.items()
    }
    assert loaded["test"].features == features
    assert len(json.loads(folder.head())["partitions"]) == 1


def test_metadata_is_never_data_and_splits_come_from_names(pushed, folder):
    clutter = [
        "state.json",
        "dataset_info.json",
        "README.md",
        "README.txt",
        "_SUCCESS",
        ".a.csv",
        ".git/x.csv",
        "__MACOSX/y.csv",
    ]
    files = dict.fromkeys(clutter, "{") | {"train_2.csv": "id\n2", "Train/contest.csv": "id\n1", "dev.csv": "id\n3"}
    assert pushed(files) == {"id": [1, 2]}
    assert ids(folder, "validation") == [3]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["a.csv", "b.csv", "c.jsonl"], [], r"mixes formats \(csv: .*a.csv, .*b.csv; json: .*c.jsonl\)"),
        (["a.xlsx"], [], "a.xlsx: unknown format"),
        (["README.md"], [], "matches no data files"),
        (["test.csv", "other.csv"], [], r"some files name a split \(test\), such as .*test.csv, but .*other.csv"),
        (["test.csv", "train.csv"], ["--split", "train"], "has splits of its own"),
    ],
)
def test_a_folder_that_is_ambiguous_says_why(pushed, names, options, message):
    with pytest.raises(AssertionError, match=message):
        pushed(dict.fromkeys(names, "id\n1"), *options)


def test_hive_keys_survive_a_repack_and_our_own_folders_add_none(cli, remote, folder):
    remote.put("year=2025/a.parquet", parquet_bytes({"id": [1]}))
    remote.put("year=2026/a.parquet", parquet_bytes({"id": [2]}))
    cli.json("push", remote.location, "--to", folder.location)
    cli.json("push", folder.location, "--to", (again := folder.another()).location)
    assert shardmill.load(again.location).to_table().to_pydict() == {"id": [1, 2], "year": [2025, 2026]}


def test_a_spec_reads_each_nights_files_from_a_bucket(project, gcs, folder):
    gcs.put("2026-01-05/a.csv.gz", gzip.compress(b"id;price\n1;1.234,5\n2;-\n"))
    gcs.put("2026-01-05/b.csv.gz", gzip.compress(b"id;price;note\n3;2;x\n"))
    gcs.put("2026-01-06/a.csv.gz", b"not tonight's")
    source = {"files": f"{gcs.location}/{{partition}}/*.csv.gz", "decimal": ",", "null_markers": ["-"]}
    project.spec(folder, source=source, columns={"id": "int8"}).run("2026-01-05")
    assert shardmill.load(folder.location).to_table().to_pydict() == {
        "id": [1, 2, 3],
        "price": [1234.5, None, 2],
        "note": [None, None, "x"],
    }


@pytest.mark.parametrize("compression", [".bz2", ".xz"])
def test_compressed_streams_may_be_joined_but_not_cut_short(pushed, cli, source, folder, compression):
    first, second = (COMPRESSIONS[compression](line) for line in (b"one\n", b"two\n"))
    assert pushed({f"a.txt{compression}": first + second}) == {"text": ["one", "two"]}
    source.put(f"a.txt{compression}", first + second[:-9])
    assert f"a.txt{compression} cannot be read" in cli.error("push", source.location, "--to", folder.location)


@pytest.mark.parametrize("kind", AS_JSON)
@pytest.mark.parametrize(
    "row", [r'{"t": "ab\ud83e cd"}', r'{"t": "\ud83e\u00e9"}', r'{"o": {"l": ["\udc00"]}}', r'{"\ud83e": 1}']
)
def test_half_a_surrogate_pair_is_refused(cli, source, folder, kind, row):
    source.put(f"rows.{kind}", AS_JSON[kind]([row]).encode())
    error = cli.error("push", source.location, "--to", folder.location)
    assert f"rows.{kind}" in error and "half of a surrogate pair" in error and folder.files() == {}


@pytest.mark.parametrize("kind", AS_JSON)
def test_json_values_are_the_same_wherever_a_read_ends(pushed, kind):
    row = r'{"t": "\ud83e\udd86\\\"]", "x": [-Infinity, 1.5e-3, -0.0], "b": false, "n": null, "i": -12345}'
    # The first read ends at each character of the row in turn.
    files = {f"{shift}.{kind}": AS_JSON[kind]([" " * (4096 - shift) + row, row]) for shift in range(len(row) + 2)}
    assert pa.table(pushed(files, "--force")).to_pylist()[:2] == [json.loads(row)] * 2


@pytest.mark.parametrize("text", ['[{"a": 1},]', '[{"a": 1} {"a": 2}]', '[{"a": 1}] []', '[{"a": 1}', '[{"a": "x'])
def test_a_malformed_json_array_is_refused(cli, source, folder, text):
    source.put("rows.json", text.encode())
    assert "not a valid JSON array" in cli.error("push", source.location, "--to", folder.location)


@pytest.mark.parametrize("kind", AS_JSON)
def test_a_json_object_that_is_always_empty_is_kept_as_its_text(pushed, kind):
    rows = ['{"e": {}, "o": {"n": 1, "l": [{}, null]}}', '{"e": null, "o": null}']
    assert pushed({f"a.{kind}": AS_JSON[kind](rows)}) == {"e": ["{}", None], "o": [{"n": 1, "l": ["{}", None]}, None]}


def test_an_empty_json_object_takes_the_fields_that_the_dataset_has(pushed, folder):
    shardmill.push({"e": [{"n": 1}]}, folder.location)
    assert sorted(pushed({"a.jsonl": '{"e": {}}'})["e"], key=str) == [{"n": 1}, {"n": None}]
