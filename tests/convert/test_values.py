"""Values come back bit for bit, or are refused with the row and the reason."""

import datetime as dt
import wave
from decimal import Decimal

import duckdb
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import shardmill
from shardmill import ShardmillError
from shardmill.arrow.digests import Digest
from shardmill.arrow.sizes import row_sizes
from tests.support.marks import needs_null_tensors
from tests.support.places import Folder, load_dataset
from tests.support.projects import ids
from tests.support.random_tables import bits, random_table, schemas

NUMBERS = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "float16",
    "float32",
    "float64",
]


def stored(folder, data, **options):
    shardmill.push(data, folder.location, **options)
    return shardmill.load(folder.location)


def first_batch(dataset):
    return next(dataset.batches(10**6))


@settings(max_examples=120)
@given(schema=schemas, rows=st.integers(1, 200), seed=st.integers(0, 99), batch=st.integers(1, 200))
def test_random_tables_round_trip_bit_for_bit(tmp_path_factory, schema, rows, seed, batch):
    table, folder = random_table(schema, rows, seed), Folder(tmp_path_factory.mktemp("random"))
    dataset = stored(folder, [table.slice(start, batch) for start in range(0, rows, batch)], shard_size=20_000)
    assert dataset.schema == table.schema
    assert bits(dataset.to_table()) == bits(table)
    assert sum(len(batch["c0"]) for batch in dataset.batches(64, shuffle=True)) == rows


@given(schema=schemas, seed=st.integers(0, 99), cut=st.integers(0, 40))
def test_a_digest_and_raw_sizes_depend_on_the_values_and_not_on_their_batches(schema, seed, cut):
    table, other = random_table(schema, 40, seed), random_table(schema, 40, seed + 1)

    def digest(*tables):
        digest = Digest()
        for table in tables:
            digest.update(table)
        return digest.name()

    assert digest(table) == digest(table.slice(0, cut), table.slice(cut))
    assert (digest(table) == digest(other)) == (bits(table) == bits(other))
    assert row_sizes(table[0]).tolist()[cut:] == row_sizes(table[0].slice(cut)).tolist()


def test_raw_size_is_dense_values_and_utf8_bytes(folder):
    data = {"x": np.zeros((2, 3, 4), "f4"), "s": ["é", "abc"], "l": [[1, 2], []], "b": [True, False]}
    assert shardmill.push(data, folder.location).raw_bytes == 96 + 5 + 16 + 2


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 3), (1, 2, 1, 2, 1, 2)])
def test_tensors_keep_dtype_and_shape_in_every_reader(folder, shape):
    random = np.random.default_rng(0)
    data = {name: random.integers(0, 100, (50, *shape)).astype(name) for name in NUMBERS}
    batch = first_batch(stored(folder, data))
    expected = {name: array.tolist() for name, array in data.items()}
    assert {name: (array.dtype, array.tolist()) for name, array in batch.items()} == {
        n: (n, v) for n, v in expected.items()
    }
    (file,) = folder.root.rglob("*.parquet")
    assert pl.read_parquet(file).to_dict(as_series=False) == expected
    assert duckdb.read_parquet(str(file), hive_partitioning=False).to_arrow_table().to_pydict() == expected
    assert load_dataset(folder, split="train").to_dict() == expected


@needs_null_tensors
def test_other_types_load_in_datasets(folder):
    table = pa.table(
        {
            "when": pa.array([dt.datetime(2026, 1, 5, 1, 2, 3), None], pa.timestamp("s", "Europe/Paris")),
            "day": [dt.date(2026, 1, 5), None],
            "price": [Decimal("1.10"), None],
            "blob": [b"\0\1", None],
            "nested": [{"a": [1, None], "b": {"c": "x"}}, None],
            "structs": [[{"k": "a", "v": 1.5}], []],
            "tensor": pa.array([[[1, 2]], None], pa.list_(pa.list_(pa.int16(), 2), 1)),
        }
    )
    assert stored(folder, table).to_table() == table
    assert load_dataset(folder, split="train").to_dict() == table.to_pydict()


def test_byte_order_memory_order_masks_and_zero_bytes_change_nothing(folder):
    plain = np.arange(24, dtype="<f4").reshape(2, 3, 4)
    data = {
        "big": plain.astype(">f4"),
        "fortran": np.asfortranarray(plain),
        "strided": plain.repeat(2, axis=2)[:, :, ::2],
        "masked": np.ma.array([1, 2], mask=[False, True]),
        "text": np.array(["a\0b", "c"]),
    }
    table = stored(folder, data).to_table().to_pydict()
    assert table == {
        **dict.fromkeys(["big", "fortran", "strided"], plain.tolist()),
        "masked": [1, None],
        "text": ["a\0b", "c"],
    }


def test_a_dataframe_keeps_nan_and_a_named_index(folder):
    frame = pd.DataFrame(
        {"x": [1.0, np.nan], "s": ["a", None], "n": pd.array([1, None]), "c": pd.Categorical(["u", "v"])}
    )
    table = stored(folder, frame.set_index(pd.Index([7, 8], name="key"))).to_table()
    assert table.drop_columns("x").to_pydict() == {"key": [7, 8], "s": ["a", None], "n": [1, None], "c": ["u", "v"]}
    assert table["x"].null_count == 0 and np.isnan(table["x"][1].as_py())


def test_polars_frames_and_arrow_tensors_are_batches_too(folder):
    tensor = np.arange(12, dtype="f4").reshape(2, 2, 3)
    for data in (pl.DataFrame({"x": tensor}), pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(tensor)})):
        assert np.array_equal(first_batch(stored(folder.another(), data))["x"], tensor)


def test_a_generator_may_refill_one_buffer(folder):
    def batches(buffer=np.zeros(1000, int)):  # noqa: B008
        for number in range(50):
            buffer[:] = number
            yield {"id": buffer}

    shardmill.push(batches(), folder.location, "p")
    assert ids(folder) == np.arange(50).repeat(1000).tolist()


@pytest.mark.parametrize("rows", [np.full((4, 2, 3), 0.1), [[[0.1] * 3] * 2] * 4, list(np.full((4, 2, 3), 0.1))])
def test_declared_float32_is_stored_as_float32_however_it_arrives(folder, rows):
    batch = first_batch(stored(folder, {"x": rows}, columns={"x": {"dtype": "float32", "shape": [2, 3]}}))
    assert batch["x"].dtype == "float32" and np.array_equal(batch["x"], np.full((4, 2, 3), 0.1, "f4"))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", [1.0, 1e39]),
        ("float16", [1.0, 65520.0]),
        ("int8", [1, 128]),
        ("uint8", [1, -1]),
        ("int64", [1.0, 1.5]),
        ("bool", [1, 2]),
        ("int32", ["1", "one"]),
        ("date32", [dt.datetime(2026, 1, 5), dt.datetime(2026, 1, 5, 12)]),
    ],
)
def test_a_value_that_does_not_fit_its_declared_dtype_is_an_error(folder, dtype, values):
    with pytest.raises(ShardmillError, match=f'row 1: column "x" is declared {dtype}'):
        shardmill.push({"x": values}, folder.location, columns={"x": dtype})
    assert folder.head() is None


def test_float64_that_fits_float32_draws_a_warning_with_the_saving(folder, caplog):
    random = np.random.default_rng(0)
    outcome = shardmill.push(
        {"wide": random.random(2000, "f4").astype("f8"), "fine": random.random(2000)}, folder.location
    )
    (warning,) = outcome.warnings
    assert '"wide"' in warning and "save 8 kB" in warning and warning in caplog.text


@pytest.mark.parametrize("form", [lambda rows: rows, lambda rows: [row.tolist() for row in rows]])
def test_rows_of_the_wrong_shape_are_named_and_a_ragged_column_round_trips(folder, form):
    rows = [np.arange(3 * length, dtype="f4").reshape(length, 3) for length in (2, 1, 3)]
    with pytest.raises(ShardmillError, match=r'row 1: column "x" is declared float32\[2, 3\] but this row is \[1, 3\]'):
        shardmill.push({"x": form(rows)}, folder.location, columns={"x": {"dtype": "float32", "shape": [2, 3]}})
    dataset = stored(folder, {"x": [*form(rows), None]}, columns={"x": {"dtype": "float32", "shape": [None, 3]}})
    *found, null = first_batch(dataset)["x"]
    assert null is None and [(row.dtype, row.tolist()) for row in found] == [("f4", row.tolist()) for row in rows]
    assert load_dataset(folder, split="train").features["x"].shape == (None, 3)


@pytest.mark.parametrize("columns", [{}, {"x": {"shape": [125, 64]}}])
def test_a_transposed_row_is_never_reshaped(folder, columns):
    batches = [
        {"x": np.zeros((10, 125, 64), "f4")},
        {"x": [np.zeros((125, 64), "f4")] * 7 + [np.zeros((64, 125), "f4")]},
    ]
    with pytest.raises(ShardmillError, match=r"row 17: .*float32\[125, 64\] but this row is \[64, 125\]"):
        shardmill.push(batches, folder.location, columns=columns)
    with pytest.raises(ShardmillError, match=r"row 10: .*\[64, 125\]"):
        shardmill.push([batches[0], {"x": np.zeros((1, 64, 125), "f4")}], folder.location, columns=columns)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1, 2], "b": [1]}, '"a" has 2, "b" has 1'),
        ([{"a": "text"}], 'column "a" is a single str'),
        ({"a": [1, "two"]}, 'row 1: column "a" cannot hold .two.'),
        ({"a": [1.5, True]}, "mixes bool and float"),
        ({"a": [1.5, 2**60 + 1]}, "row 1"),
        ({"a": np.ones(2, complex)}, "complex128"),
        ({"a": [np.ones(2, "f4"), np.ones(2, "i8")]}, "starts as float32 but this row is int64"),
        ({1: [1]}, "names must be text"),
        (b"bytes", "a batch, an iterable of batches, or files"),
        ("a/path.npy", "matches no data files"),
        ({"a": []}, "found 0"),
    ],
)
def test_rows_that_cannot_be_stored_faithfully_are_refused(folder, data, message):
    with pytest.raises(ShardmillError, match=message):
        shardmill.push(data, folder.location)


def test_a_declared_column_that_never_comes_is_an_error(folder):
    with pytest.raises(
        ShardmillError, match='"featurs" is declared under `columns`, but the rows have only "features"'
    ):
        shardmill.push({"features": [1.0]}, folder.location, columns={"featurs": "float32"})


def test_a_type_that_nests_too_deep_is_refused(folder):
    value = 1
    for _ in range(40):
        value = [value]
    with pytest.raises(ShardmillError, match="nests more than 32 deep"):
        shardmill.push({"a": value}, folder.location)


def test_paths_in_media_columns_become_bytes_and_do_not_leak(folder, tmp_path):
    (secret := tmp_path / "private-folder").mkdir()
    Image.new("RGB", (3, 2), "red").save(secret / "red.png")
    with wave.open(str(secret / "beep.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(160))
    columns = {"image": "image", "audio": "audio"}
    data = {"image": [secret / "red.png", None], "audio": [str(secret / "beep.wav")] * 2}
    row = stored(folder, data, columns=columns).to_table().to_pylist()[0]
    assert row["audio"] == {"bytes": (secret / "beep.wav").read_bytes(), "path": "beep.wav"}
    assert "private-folder" not in str(pq.read_table(next(folder.root.rglob("*.parquet"))).to_pylist())

    loaded = load_dataset(folder, split="train")
    assert [type(feature).__name__ for feature in loaded.features.values()] == ["Image", "Audio"]
    assert loaded.select_columns("image")[0]["image"].getpixel((0, 0)) == (255, 0, 0)
    with pytest.raises(ShardmillError, match=r'row 1: column "image" names .*gone.png, which is not a file'):
        shardmill.push({**data, "image": [secret / "red.png", secret / "gone.png"]}, folder.location, columns=columns)


@pytest.mark.parametrize("name", [name for name in dir(ml_dtypes) if name.startswith("float8_")])
def test_every_value_of_every_float8_is_stored(folder, name):
    values = np.arange(256, dtype="u1").view(getattr(ml_dtypes, name))
    shardmill.push({"x": values}, folder.location)
    assert np.array_equal(next(shardmill.load(folder.location).batches(256))["x"], values.astype("f4"), equal_nan=True)


def test_numbers_of_under_eight_bits_are_refused_with_what_to_convert_them_to(folder):
    with pytest.raises(shardmill.ShardmillError, match="Convert them to int8 or float32"):
        shardmill.push({"x": np.ones(2, ml_dtypes.int4)}, folder.location)
