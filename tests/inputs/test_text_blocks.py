"""Text files give the same rows, and the same lines in messages, wherever their blocks end and whoever parses them."""

import csv
import io
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.arrow.schemas import conform
from shardmill.convert.media_paths import OWN_PATHS
from shardmill.convert.normalizer import Normalizer
from shardmill.inputs.parsing import FileReader, InputFile
from shardmill.inputs.spool import Spool
from shardmill.spec import Column, ReadOptions
from tests.support.random_tables import bits

block_sizes = st.sampled_from([5, 23, 200, 100_000])
spool_sizes = st.sampled_from([0, 10**7])


def read(kind, text, block_bytes, spool_size=10**7, columns=None, **options):
    file = InputFile("file", lambda: io.BytesIO(text.encode()))
    reader = FileReader(kind, ReadOptions(**options), columns or {}, Spool(spool_size))
    normalizer = Normalizer(columns or {}, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.inputs.formats.lines.BLOCK_BYTES", block_bytes)
        tables = list(normalizer.normalize(reader.read(file, reader.infer([file])), file.name, OWN_PATHS))
    return pa.concat_tables(conform(table, normalizer.schema) for table in tables)


@settings(max_examples=150)
@given(
    texts=st.lists(st.text('a,;" \n\r\ufeffé', min_size=1, max_size=6), min_size=1, max_size=12),
    delimiter=st.sampled_from(",;\t§"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    block_bytes=block_sizes,
    spool_size=spool_sizes,
)
def test_a_table_comes_back_as_it_was_written(texts, delimiter, line_end, block_bytes, spool_size):
    def cell(text):  # a quote within a cell needs no quoting, and that is how people type 5"
        is_plain = not text.startswith('"') and not {delimiter, "\n", "\r"} & set(text)
        return text if is_plain else '"' + text.replace('"', '""') + '"'

    lines = [f"text{delimiter}n", *(f"{cell(text)}{delimiter}{number}" for number, text in enumerate(texts))]
    table = read("csv", line_end.join(lines), block_bytes, spool_size, delimiter=delimiter, quoted=True)
    assert table.to_pydict() == {"text": texts, "n": list(range(len(texts)))}


@pytest.mark.parametrize("block_bytes", [50, 100_000])
@pytest.mark.parametrize(
    ("usual", "late", "expected"),
    [
        ("7", "0.5", 0.5),
        ("7", "NA", None),
        ("7", " 8 ", 8),
        ("7", "08", "08"),
        ("7", "-0", -0.0),
        ("0.5", "9007199254740993", "9007199254740993"),
        ("0.5", "-inf", float("-inf")),
        ("1234567890123456789", "9223372036854775807", 2**63 - 1),
        ("1234567890123456789", "9223372036854775808", "9223372036854775808"),
        ("true", "1", "1"),
        ("", "1", 1),
    ],
)
def test_one_late_cell_counts_among_hundreds_of_another_kind(usual, late, expected, block_bytes):
    table = read("csv", "id,x\n" + f"1,{usual}\n" * 300 + f"2,{late}\n", block_bytes)
    assert repr(table["x"][-1].as_py()) == repr(expected)


@pytest.mark.parametrize("block_bytes", [50, 100_000])
@pytest.mark.parametrize(("usual", "late"), [("7", "0x1F"), ("7", '"1\n2"'), ("7", "true"), ("0.5", "08"), ("7", "-")])
def test_one_late_word_among_hundreds_of_numbers_is_refused(usual, late, block_bytes):
    with pytest.raises(ShardmillError, match='line 302: column "x" holds numbers, but this cell is'):
        read("csv", "id,x\n" + f"1,{usual}\n" * 300 + f"2,{late}\n", block_bytes)


@pytest.mark.parametrize("block_bytes", [9, 50, 100_000])
@pytest.mark.parametrize("spool_size", [0, 10**7])
def test_totals_are_found_and_skipped_wherever_the_blocks_end(block_bytes, spool_size):
    text = "item,n\n" + "".join(f"item{n},{n}\n" for n in range(-5, 40)) + "Total,765\n\n"
    with pytest.raises(ShardmillError, match="line 47: this last row holds the sums"):
        read("csv", text, block_bytes, spool_size)
    table = read("csv", text + ",\nPrinted on Monday\n\n", block_bytes, spool_size, skip_footer=2)
    assert table["n"].to_pylist() == list(range(-5, 40))


@pytest.mark.parametrize("block_bytes", [16, 100_000])
@pytest.mark.parametrize("spool_size", [0, 10**7])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('3,"closed"early', "its quotes do not pair up"),
        ("3", "expected 2 fields"),
        ("3.5,c", 'column "id" is int32, which cannot hold "3.5"'),
        ('"1,234",c', '"1,234" in column "id" can be read in more than one way'),
    ],
)
def test_the_line_of_a_bad_row_counts_every_line_above_it(row, message, block_bytes, spool_size):
    above = "Title\r\n\r\nid,text\r\n" + '1,"two\r\nlines"\r\n\r\n2,5" nail\r\n' * 20
    with pytest.raises(shardmill.ShardmillError, match=f"line 84: {message}"):
        read("csv", f"{above}{row}\r\n4,d\r\n", block_bytes, spool_size, {"id": Column(dtype="int32")})


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("name, given;price\nSmith, J;1,5\nLee;2\n", ["name, given", "price"]),
        ("id\tname, given\n1\tSmith, J\n", ["id", "name, given"]),
        ('"a;b"|c\n"x;y"|1\n', ["a;b", "c"]),
        ("Report, 2026\n\na;b;c\nx;1;2\n", None),
        ("code\nx = 1;\ny = 2;\n", ["code"]),
        ("text\nfirst; second\nplain\nplain too\n", ["text"]),
    ],
)
def test_the_delimiter_is_the_mark_that_gives_rows_the_width_of_the_header(text, names):
    assert read("csv", text, 1000).column_names == (names or ["a", "b", "c"])


_texts = st.text('a"\\]},\n🦆', max_size=5)
_numbers = st.sampled_from(["0", "-0", "-0.0", "1e20", "0.1", "9007199254740992", "NaN"])
_objects = st.fixed_dictionaries(
    {},
    optional={
        "text": _texts.map(json.dumps),
        "day": st.just('"2026-01-05"'),
        "numbers": st.lists(_numbers, max_size=3).map(lambda numbers: f"[{', '.join(numbers)}]"),
        "inner": st.dictionaries(st.sampled_from("ab"), _texts, min_size=1).map(lambda item: json.dumps([item])),
    },
)


@settings(max_examples=150)
@given(st.lists(_objects, max_size=12), st.booleans(), block_sizes, spool_sizes)
def test_json_comes_back_as_python_reads_it(objects, as_array, block_bytes, spool_size):
    first = {"text": "null", "day": "null", "numbers": "[0.5]", "inner": '[{"a": "", "b": ""}]'}
    rows = ["{" + ", ".join(f'"{key}": {value}' for key, value in row.items()) + "}" for row in [first, *objects]]
    text = "[\n" + ",\n  ".join(rows) + "\n]\n" if as_array else "\n".join(rows)
    expected = pa.Table.from_pylist([json.loads(row) for row in rows])
    assert repr(bits(read("json", text, block_bytes, spool_size, format="jsonl"))) == repr(bits(expected))


@pytest.mark.parametrize("spool_size", [0, 10**7])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": 1} {"x": 2}', "not valid JSON"),
        ('{"x":\n1}', "not valid JSON"),
        ("null", "expected an object"),
        ('{"x": 9007199254740993}', 'field "x" is 9007199254740993'),
    ],
)
def test_what_only_arrow_would_take_is_refused_by_its_line(line, message, spool_size):
    with pytest.raises(shardmill.ShardmillError, match=f"line 61: {message}"):
        read("json", '{"x": 0.5}\n\n' * 30 + line + '\n{"x": 1}\n', 100, spool_size)


@pytest.mark.parametrize("spool_size", [0, 10**7])
def test_a_declared_list_may_be_null_for_whole_blocks(spool_size):
    text = '{"x": null}\n' * 9 + '{"x": [1, 0.5]}\n' + '{"x": null, "y": NaN}\n' * 9
    table = read("json", text, 30, spool_size, {"x": Column(dtype="float32")})
    assert table["x"].to_pylist() == [*[None] * 9, [1, 0.5], *[None] * 9]


@given(lines=st.lists(st.text("aé \x0c", max_size=4), min_size=1, max_size=9), block_bytes=block_sizes)
def test_lines_of_text_come_back_whatever_their_ends(lines, block_bytes):
    for line_end in ("\n", "\r\n", "\r"):
        assert read("text", line_end.join(lines) + line_end, block_bytes)["text"].to_pylist() == lines


def test_a_zero_byte_is_a_character():
    assert read("text", "b\0c\n", 1000)["text"].to_pylist() == ["b\0c"]
    assert read("csv", "a,b\n\0,1\n", 1000).to_pydict() == {"a": ["\0"], "b": [1]}


@pytest.mark.parametrize("block_bytes", [7, 100_000])
@pytest.mark.parametrize(
    ("text", "line", "kept"),
    [
        ("x\n1\n\n3\n", 3, [1, None, 3]),
        ("x\n\n1\n3\n", 2, [None, 1, 3]),
        ("x,y\n1,a\n\n,\n,\n3,b\n", 4, [1, None, None, 3]),
        ('x\ty\r\n1\ta\r\n""\t""\r\n3\tb\r\n\t\r\n', 3, [1, None, 3, None]),
    ],
)
def test_an_empty_row_above_another_is_kept_or_skipped_only_when_asked(text, line, kept, block_bytes):
    with pytest.raises(shardmill.ShardmillError, match=rf"line {line}: .*--empty-rows keep\|skip"):
        read("csv", text, block_bytes)
    assert read("csv", text, block_bytes, empty_rows="keep")["x"].to_pylist() == kept
    assert read("csv", text, block_bytes, empty_rows="skip")["x"].to_pylist() == [1, 3]


@pytest.mark.parametrize("spool_size", [0, 10**7])
@pytest.mark.parametrize(
    "number", ["7000000000000000001.0", "-9007199254740993.00", "1e999", "-2e308", "9" * 400 + ".5"]
)
@pytest.mark.parametrize(("kind", "top", "row"), [("csv", "id,x\n", "1,%s\n"), ("json", "\n", '{"x": %s}\n')])
def test_no_whole_number_is_rounded_and_none_becomes_infinite(kind, top, row, number, spool_size):
    text = top + row % "0.5" * 30 + row % number
    with pytest.raises(shardmill.ShardmillError, match="line 32: .*`string`"):
        read(kind, text, 100, spool_size)
    assert Decimal(read(kind, text, 100, spool_size, {"x": Column(dtype="string")})["x"][-1].as_py()) == Decimal(number)


@pytest.mark.parametrize(("kind", "text"), [("csv", "x\n1e999\n"), ("json", '{"x": 1e999}\n{"x": 0.5}')])
def test_a_declared_float_does_not_become_infinite_either(kind, text):
    with pytest.raises(shardmill.ShardmillError, match='"x"'):
        read(kind, text, 100, columns={"x": Column(dtype="float64")})


@pytest.mark.parametrize(
    "table",
    [{"a": {"0": 1, "1": 2}}, {"version": 1, "data": [{"a": 1}]}, {"a": [1, 2], "b": [3, 4]}],
    ids=["by column", "wrapped", "lists"],
)
def test_one_json_object_around_the_rows_is_refused_unless_it_is_said_to_be_a_row(table):
    with pytest.raises(shardmill.ShardmillError, match="is one object, with the keys .* set `format` to jsonl"):
        read("json", json.dumps(table) + "\n", 1000)
    with pytest.raises(shardmill.ShardmillError, match="line 1: an object goes on beyond its line"):
        read("json", json.dumps(table, indent=2), 1000)
    assert read("json", json.dumps(table), 1000, format="jsonl").to_pylist() == [table]


def test_a_file_that_fits_the_spool_is_fetched_once_and_a_larger_one_gives_the_same(gcs, folder):
    csv.writer(text := io.StringIO()).writerows([["id", "text"], *([number, "a, b"] for number in range(2000))])
    gcs.put("in.csv", text.getvalue().encode())
    fetches, partitions = [], set()
    for shard_size in ("1MB", "5kB"):
        gcs.server.requests.clear()
        outcome = shardmill.push(f"{gcs.location}/in.csv", folder.another().location, shard_size=shard_size)
        fetches.append(sum(request.route == "download" for request in gcs.server.requests))
        partitions.add(outcome.partition)
    assert fetches == [1, 2] and len(partitions) == 1
