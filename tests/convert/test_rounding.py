"""`keep_bits` and `max_error` keep their bounds, say what they have cost, and `inspect` says what they would save."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import Repository, ShardmillError
from shardmill.convert.rounding import round_floats
from tests.support.places import parquet_bytes
from tests.support.projects import opened, write

MEL = np.random.default_rng(0).normal(-5, 3, (500, 8, 16)).astype("f4")


def read(place, name="x"):
    return next(shardmill.load(place.location).batches(100_000))[name]


def stats_of(place, name):
    (manifest,) = opened(place.location).current_snapshot().manifests()
    return manifest.splits["train"].columns[name]


def card(place):
    return place.files()["README.md"].decode()


@given(seed=st.integers(0, 999), dtype=st.sampled_from(["f2", "f4", "f8"]), keep=st.integers(1, 9))
def test_rounding_keeps_special_values_and_its_bound(seed, dtype, keep):
    info = np.finfo(dtype)
    special = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, info.max, -info.max, info.smallest_subnormal], dtype)
    values = np.concatenate([special, np.frombuffer(np.random.default_rng(seed).bytes(4000), dtype)])
    result, loss = round_floats(values, np.dtype(dtype), keep)
    finite, raw = np.isfinite(values), f"u{values.itemsize}"
    assert np.array_equal(result[~finite].view(raw), values[~finite].view(raw))
    assert np.isfinite(result[finite]).all() and np.array_equal(np.signbit(result), np.signbit(values))
    assert not (result[finite].view(raw) % (1 << (info.nmant - keep))).any()
    errors = np.abs(result[finite].astype("f8") - values[finite]) / np.maximum(
        np.abs(values[finite].astype("f8")), info.tiny
    )
    assert loss.relative == pytest.approx(errors.max(), rel=1e-6) and errors.max() <= loss.bound == 2.0 ** -(keep + 1)


def test_ten_kept_bits_round_exactly_as_float16_does():
    values = np.random.default_rng(0).uniform(1, 1000, 100_000).astype("f4")
    assert np.array_equal(round_floats(values, np.dtype("f4"), 10)[0], values.astype("f2"))


@pytest.mark.parametrize("column", [{"keep_bits": 10}, {"dtype": "float16"}])
def test_loss_is_opt_in_per_column_and_written_on_the_card(folder, column):
    values = np.random.default_rng(0).uniform(1, 2, (1000, 8)).astype("f4")
    shardmill.push({"lossy": values, "exact": values}, folder.location, columns={"lossy": column})
    error = np.abs(read(folder, "lossy") - values).max()
    assert np.array_equal(read(folder, "exact"), values) and 0 < error == stats_of(folder, "lossy").loss.absolute
    assert stats_of(folder, "lossy").stored < 0.55 * stats_of(folder, "exact").stored
    assert f"Column lossy is rounded. The largest error is {error:.3g} absolute" in card(folder)


@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from(["f2", "f4", "f8"]),
    bound=st.sampled_from([5e-324, 1e-46, 1e-9, 0.01, 0.25, 1, 77, 3e4, 1e38, 1.7e308]),
)
def test_max_error_holds_for_any_bits_and_rounding_again_changes_nothing(seed, dtype, bound):
    info, raw = np.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    special = np.array([np.nan, np.inf, -np.inf, -0.0, info.max, -info.max, info.smallest_subnormal], dtype)
    values = np.concatenate([special, np.frombuffer(np.random.default_rng(seed).bytes(4000), dtype)])
    result, loss = round_floats(values, np.dtype(dtype), max_error=bound)
    finite = np.isfinite(values)
    assert np.array_equal(result[~finite].view(raw), values[~finite].view(raw))
    assert np.abs(result[finite].astype("f8") - values[finite]).max() == loss.absolute <= bound
    assert np.array_equal(round_floats(result, np.dtype(dtype), max_error=bound)[0].view(raw), result.view(raw))


def test_max_error_rounds_to_the_coarsest_power_of_two_and_the_card_has_its_bound(folder):
    rows = [[0.004, -0.004, 0.01, None], None, [float("nan"), float("-inf"), 3.14159, 1e30]]
    shardmill.push({"x": rows}, folder.location, columns={"x": {"max_error": 0.01}})
    found = shardmill.load(folder.location).to_table()["x"].to_pylist()
    assert repr(found) == "[[0.0, 0.0, 0.015625, None], None, [nan, -inf, 3.140625, 1e+30]]"
    assert "Column x is rounded. The largest error is 0.00562 absolute, against a bound of 0.01." in card(folder)


@pytest.mark.parametrize("typed", ["0.01", "1e-2", ".01", "1.0E-2"])
def test_a_spec_a_push_and_alter_round_alike_however_the_bound_is_typed(cli, project, folder, typed):
    pushed, altered, expected = folder.another(), folder.another(), np.rint(MEL * 64) / 64
    np.save(file := project.folder / "mel.npy", MEL)
    spec = f"name: mel\nsource: {{files: mel.npy}}\ncolumns: {{data: {{max_error: {typed}}}}}\n"
    write(project.path, spec + f"destinations: {{a: {folder.location}}}")
    cli.json("run", project.path, "--partition", "p")
    cli.json("push", file, "--to", pushed.location, "--max-error", f"data={typed}")
    cli.json("push", file, "--to", altered.location)
    advised = cli.json("alter", altered.location, "--max-error", f"data={typed}")["spec"]["columns"]
    assert advised == {"data": {"max_error": 0.01}}
    for place in folder, pushed, altered:
        assert np.array_equal(read(place, "data"), expected) and "against a bound of 0.01." in card(place)


@pytest.mark.parametrize(
    ("second", "bound"), [({"max_error": 0.25}, "against a bound of 0.26."), ({"keep_bits": 2}, "relative.")]
)
def test_the_card_of_a_column_that_was_rounded_twice_covers_both(folder, second, bound):
    shardmill.push({"x": MEL}, folder.location, columns={"x": {"max_error": 0.01}})
    Repository(folder.location).alter(columns={"x": second})
    assert 0.01 < np.abs(read(folder) - MEL).max() <= stats_of(folder, "x").loss.absolute
    assert bound in card(folder)


def test_rows_are_not_doubled_by_pushing_them_with_another_bound(folder):
    shardmill.push({"x": MEL}, folder.location, columns={"x": {"max_error": 0.01}})
    with pytest.raises(ShardmillError, match="already holds other rows"):
        shardmill.push({"x": MEL}, folder.location, columns={"x": {"max_error": 1}})
    shardmill.push({"x": MEL}, folder.location, replace=True, columns={"x": {"max_error": 1}})
    assert np.array_equal(read(folder), np.rint(MEL / 2) * 2)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ({"dtype": "float16", "max_error": 0.01}, r"row 1: .*cannot hold 1000.25: .*`max_error` is 0.01"),
        ({"dtype": "int8", "max_error": 1}, "needs a float dtype"),
        ({"keep_bits": 3, "max_error": 1}, "not both"),
        ({"max_error": 0}, "greater than 0"),
        ({"max_error": float("inf")}, "finite"),
        ({"max_error": True}, "number"),
    ],
)
def test_a_bound_that_cannot_be_kept_is_refused(folder, column, cause):
    with pytest.raises(ShardmillError, match=cause):
        shardmill.push({"x": [1.5, 1000.25]}, folder.location, columns={"x": column})
    assert not folder.shards()


def test_inspect_foretells_the_size_and_error_of_each_rounding(cli, folder):
    shardmill.push({"x": MEL, "id": range(len(MEL))}, folder.location)
    assert cli.json("inspect", folder.location)["rounding"] == []
    ways = cli.json("inspect", folder.location, "--sample")["rounding"]
    assert [way["keep_bits"] or way["max_error"] for way in ways] == [10, 7, 0.01, 0.1]
    for way in ways:
        place, declared = folder.another(), {key: way[key] for key in ("keep_bits", "max_error")}
        shardmill.push({"x": MEL}, place.location, columns={"x": declared})
        assert way["stored_bytes"] == pytest.approx(stats_of(place, "x").stored, rel=0.02)
        assert way["saving"] == pytest.approx(1 - way["stored_bytes"] / stats_of(folder, "x").stored, abs=0.01)
        assert way["absolute_error"] == np.abs(read(place) - MEL).max()


def test_inspect_does_not_count_on_repeats_between_partitions(folder):
    for partition in "abcd":
        shardmill.push({"x": MEL.ravel()[:20_000]}, folder.location, partition)
    repository = Repository(folder.location)
    (way,) = (one for one in repository.inspect(sample=True).rounding if one.max_error == 0.01)
    repository.alter(columns={"x": {"max_error": 0.01}})
    assert way.stored_bytes == pytest.approx(repository.inspect().columns[0].stored_bytes, rel=0.02)


def test_inspect_offers_no_rounding_that_saves_nothing(folder):
    odd = {"nan": [float("nan")] * 999, "null": pa.nulls(999, pa.float32()), "huge": [1e308, -1e308, None] * 333}
    folder.put("a.parquet", parquet_bytes(odd | {"x": MEL.ravel()[:999].astype("f2")}))
    ways = Repository(folder.location).inspect().rounding
    assert {way.column for way in ways} - {"huge"} == {"x"} and all(way.saving > 0 for way in ways)
