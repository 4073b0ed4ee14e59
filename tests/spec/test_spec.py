"""A spec's errors give the file, the key and what is allowed."""

import datetime as dt

import pytest

from shardmill import ShardmillError
from shardmill.spec import load_spec

BASE = "name: n\nsource: {python: 'rows.py:generate'}\ndestinations: {to: out}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
        return load_spec(tmp_path / "my.yaml")

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "shardsize: 1MB", r"shardsize: unknown key\. Did you mean `shard_size`\? Allowed: after, .*splits"),
        (
            BASE + "columns: {x: {dtyp: int8}}",
            r"columns\.x\.dtyp: unknown key.*Allowed: dtype, keep_bits, max_error, names, shape",
        ),
        (
            BASE + "airflow: {stages: {build: {pol: p}}}",
            r"airflow\.stages\.build\.pol: .*Allowed: executor_config, pool, queue",
        ),
        (BASE + "tokens: {tokeniser: gpt2}", r"tokens\.tokeniser: unknown key"),
        (BASE + "mode: fast", "mode: expected 'staged' or 'streaming', found 'fast'"),
        (BASE + "transfers: true", "transfers: expected a valid integer, found True"),
        (BASE + "checks: 5", "checks: expected the keys min_rows, max_size_ratio"),
        (BASE + "checks: {max_size_ratio: '1,05'}", r"checks\.max_size_ratio: expected a valid number"),
        (BASE + "shard_size: 1,5GB", "shard_size: expected a size such as 500MB"),
        (BASE + "columns: {x: float}", r"columns\.x\.dtype: found 'float'; allowed: bool"),
        (BASE + "columns: {x: {shape: [2, null]}}", "only the first dimension"),
        (BASE + "columns: {x: {dtype: int8, keep_bits: 3}}", "`keep_bits` needs a float dtype"),
        (BASE + "splits: {train: 0.9, test: 0.2}", "splits: the fractions must add up to 1, found 1.1"),
        (BASE + "splits: {all: 1}", "split 'all' is not allowed"),
        (BASE + "timezone: Mars/Olympus", "timezone: expected a time zone"),
        (BASE + "start_date: 05/01/2026", "start_date: expected a date as year-month-day, such as 2026-01-31"),
        (BASE + "name: again", "`name` is given twice"),
        (BASE.replace("out", "ftp://b/x"), r"destinations\.to\.url: found 'ftp://b/x'; allowed: a folder, gs://"),
        (BASE.replace("out", "'${NOT_SET}'"), r"destinations\.to: the variable NOT_SET is not set"),
        (BASE.replace("out}", "out, again: ./out/}"), "two of them are the same place"),
        (BASE.replace("'}", "', files: x}"), "source: give `python"),
        (BASE.replace("'}", "', delimiter: ';'}"), "`delimiter` does not go with `python`"),
        (BASE.replace("'}", "', chunks: 10001}"), r"source\.chunks: expected less than or equal to 10000"),
        (BASE.replace("name: n\n", ""), "name: this key is required"),
        (BASE + "description: !!python/object/apply:os.getcwd []", "is not valid YAML"),
        (BASE + "#" * 1_000_000, "at most 1,000,000 bytes"),
        (BASE + "x: " + "[" * 40 + "]" * 40, "nests at most 32 deep"),
        (
            BASE + "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "at most 100,000 values",
        ),
        ("", "expected keys such as"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(ShardmillError, match=rf"(?s)my\.yaml.*{message}"):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_reads_the_same_however_it_was_saved(load, encoding):
    assert load((BASE + "description: été\n").replace("\n", "\r\n"), encoding).description == "été"


def test_scalars_are_read_as_typed(load):
    params = load(
        BASE.replace("'}", "', params: {a: 010, b: no, c: 1:30, d: 1e-3, e: 2026-01-05, f: 1_000}}")
    ).source.params
    assert params == {"a": "010", "b": "no", "c": "1:30", "d": 0.001, "e": "2026-01-05", "f": 1000}


def test_variables_expand_and_folders_start_at_the_spec(load, tmp_path, monkeypatch):
    monkeypatch.setenv("BUCKET", "acme")
    monkeypatch.setenv("EMPTY", "")
    spec = load(BASE.replace("{to: out}", "{a: 'gs://${BUCKET}/x/', b: '${EMPTY:-../out}'}") + "transfers: ${UNSET:-8}")
    assert [entry.url for entry in spec.destinations.values()] == ["gs://acme/x", str(tmp_path.parent / "out")]
    assert spec.transfers == 8


def test_the_partition_is_the_day_in_the_specs_time_zone_plus_its_offset(load):
    spec = load(BASE + "timezone: Asia/Tokyo\nday_offset: -1")
    assert spec.partition(None, dt.datetime(2026, 1, 5, 20, tzinfo=dt.UTC)) == "2026-01-05"
    assert spec.partition(None, dt.date(2026, 1, 1)) == "2025-12-31"
    assert spec.partition("v1", dt.date(2026, 1, 1)) == "v1"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": {"files": "in", "media_root": "gs://b/pictures"}}, "expected a folder on this machine"),
        (
            {"source": {"files": "in", "wait": {"timeout": "1h", "then": "fail", "marker": "_OK", "still_for": "1m"}}},
            "either `marker` or `still_for`",
        ),
        ({"refresh": True, "splits": {"train": 0.9, "test": 0.1}}, "several splits need `split_by`"),
    ],
)
def test_keys_that_could_not_work_together_are_refused(project, folder, keys, message):
    with pytest.raises(ShardmillError, match=message):
        load_spec(project.spec(folder, **keys).path)


def test_a_spec_takes_quoted_values_and_empty_keys(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        'name: a\ndescription:\ncolumns:\nincremental: "False"\nchecks: {max_size_ratio: "0.5"}\n'
        'source: {python: "a.py:f", chunks: "2", params: }\ndestinations: {main: out}\n'
    )
    spec = load_spec(file)
    assert (spec.description, spec.columns, spec.incremental, spec.checks.max_size_ratio) == ("", {}, False, 0.5)
    assert (spec.source.chunks, spec.source.params) == (2, {})
