"""A derived generator's columns keep their features, as long as they keep their values."""

import datasets
import numpy as np
import pyarrow as pa
import pytest
import yaml

import shardmill
from shardmill import ShardmillError
from shardmill.arrow.schemas import DTYPE
from shardmill.convert.normalizer import Normalizer
from tests.support.pictures import png, shades
from tests.support.places import Folder, load_dataset

NAMES = ["cat", "dog", "owl"]
LABEL = datasets.ClassLabel(names=NAMES)
INTEGER = datasets.Value("int64")
FEATURES = {"id": INTEGER, "image": datasets.Image(), "kind": LABEL, "meta": {"tags": [LABEL], "n": INTEGER}}
CODE = """
import pathlib
import polars as pl, pyarrow as pa, pyarrow.compute as pc

def generate(chunk):
    with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
        print(chunk.index, file=calls)
    for b in chunk.batches():
        odd = b.filter(pc.equal(pc.bit_wise_and(b["id"], 1), 1))
        {}
"""
ALL, ODD = list(range(12)), list(range(1, 12, 2))


def kind_of(number):
    return number // 2 % 3


class Pair:
    def __init__(self, project):
        self.project, self.path = project, project.folder / "derived.yaml"
        self.upstream, self.place = Folder(project.folder / "up"), Folder(project.folder / "down")

    def push(self, partition, ids=ALL, **options):
        rows = {
            "id": ids,
            "image": [{"bytes": png(number), "path": None} for number in ids],
            "kind": [kind_of(number) for number in ids],
            "meta": [{"tags": [kind_of(number), 2], "n": number} for number in ids],
        }
        rows = datasets.Dataset.from_dict(rows, datasets.Features(FEATURES))
        shardmill.push(rows, self.upstream.location, partition, **options)
        return self

    def run(self, statement, partition="a", **keys):
        (self.project.folder / "derive.py").write_text(CODE.format(statement))
        source = {"dataset": "up", "python": "derive.py:generate"}
        self.path.write_text(yaml.safe_dump({"name": "d", "source": source, "destinations": {"to": "down"}, **keys}))
        return shardmill.run(self.path, partition)

    def loaded(self, split="train"):
        return load_dataset(self.place, split=split)


@pytest.fixture
def pair(project):
    return Pair(project).push("a")


@pytest.mark.parametrize(
    ("statement", "ids"),
    [
        ("yield {name: b[name] for name in b.schema.names}", ALL),
        ("yield {name: odd[name] for name in b.schema.names}", ODD),
        ("yield b.to_pydict()", ALL),
        ("yield from (b.slice(n, 1).to_pydict() for n in range(len(b)))", ALL),
        ("yield odd", ODD),
        ("yield pa.table(odd.columns, names=odd.schema.names)", ODD),
        ("yield odd.to_pandas()[::-1].reset_index(drop=True)", ODD[::-1]),
        ("yield pl.from_arrow(b).reverse()", ALL[::-1]),
    ],
)
def test_features_are_kept_in_any_form_of_batch(pair, statement, ids):
    pair.run(statement)
    rows = pair.loaded()
    assert rows.features == datasets.Features(FEATURES)
    assert list(rows["id"]) == shades(rows) == ids
    assert list(rows["kind"]) == [kind_of(number) for number in ids]
    assert list(rows["meta"]) == [{"tags": [kind_of(number), 2], "n": number} for number in ids]


@pytest.mark.parametrize(("batch", "ids"), [("b", ALL), ("odd", ODD)])
def test_features_follow_a_column_to_another_name_or_out_of_a_struct(pair, batch, ids):
    columns = "'id': r['id'], 'photo': r['image'], 'y': r['kind'], 'tags': r['meta'].field('tags')"
    pair.run(f"r = {batch}; yield {{{columns}}}")
    rows = pair.loaded()
    assert rows.features == datasets.Features({"id": INTEGER, "photo": datasets.Image(), "y": LABEL, "tags": [LABEL]})
    assert shades(rows, "photo") == ids and list(rows["y"]) == [kind_of(number) for number in ids]
    assert list(rows["tags"]) == [[kind_of(number), 2] for number in ids]


@pytest.mark.parametrize(
    ("statement", "ids"),
    [
        ("yield {'kind': pc.subtract(2, b['kind'])}", ALL),
        ("yield {'id': odd['id'], 'kind': pc.subtract(2, odd['kind'])}", ODD),
        ("yield b.set_column(2, b.schema.field('kind'), pc.subtract(2, b['kind']))", ALL),
        ("yield pl.from_arrow(odd).with_columns(kind=2 - pl.col('kind'))", ODD),
    ],
)
def test_recomputed_numbers_get_no_class_names(pair, statement, ids):
    pair.run(statement)
    rows = pair.loaded()
    assert rows.features["kind"] == INTEGER and list(rows["kind"]) == [2 - kind_of(number) for number in ids]


def test_a_shard_of_one_class_tells_a_renamed_label_from_a_constant(project):
    pair = Pair(project).push("a", [2, 3])
    pair.run("yield {'y': b['kind'], 'weight': [1] * len(b)}")
    assert pair.loaded().features == {"y": LABEL, "weight": INTEGER}
    assert pair.loaded().to_dict() == {"y": [1, 1], "weight": [1, 1]}


def test_labels_whose_rows_cannot_be_told_must_be_declared(pair):
    statement = "yield {'kind': odd['kind'][1:].to_pylist()}"
    with pytest.raises(ShardmillError, match=r'no column shows.*\{dtype: label, names: \["cat", "dog", "owl"\]\}'):
        pair.run(statement)
    pair.run(statement, columns={"kind": {"dtype": "label", "names": NAMES}})
    assert pair.loaded().features["kind"] == LABEL and list(pair.loaded()["kind"]) == [1, 2, 0, 1, 2]


def test_numbers_that_agree_in_one_chunk_only_are_refused(project):
    pair = Pair(project).push("a", [0, 1]).push("a", [2, 4], split="test")
    statement = "yield {'id': b['id'], 'kind': pc.divide(b['kind'], 2)}"
    with pytest.raises(ShardmillError, match="class names could be wrong"):
        pair.run(statement)
    pair.run(statement, columns={"kind": "int64"})
    assert pair.loaded("test").features["kind"] == INTEGER and list(pair.loaded("test")["kind"]) == [0, 1]


def test_a_later_night_cannot_put_other_numbers_under_the_names(pair):
    pair.push("b", [12, 14]).push("c", [16, 17]).run("yield b.to_pydict()")
    pair.run("yield b.to_pydict()", "b")
    with pytest.raises(ShardmillError, match="class names could be wrong"):
        pair.run("yield b.to_pydict() | {'kind': [0, 0]}", "c")
    assert list(pair.loaded()["kind"]) == [kind_of(number) for number in [*ALL, 12, 14]]


@pytest.mark.parametrize("partition", ["a", "b"])
def test_a_dataset_without_the_features_goes_on_as_it_is(pair, monkeypatch, partition):
    statement = "yield {name: b[name] for name in ('id', 'image', 'kind')}"
    with monkeypatch.context() as without_features:
        without_features.setattr(Normalizer, "mark", property(lambda _: lambda rows: rows, lambda *_: None), False)
        pair.run(statement, incremental=True)
    before = pair.loaded().features
    assert before["kind"] == INTEGER and pair.project.calls() == [0]
    assert not pair.run(statement, incremental=True).changed and pair.project.calls() == []

    pair.push(partition, [12, 14], split="test").run(statement, partition, incremental=True)
    assert len(pair.project.calls()) == 1
    assert pair.loaded("test").features == before and list(pair.loaded("test")["kind"]) == [0, 1]


def test_bfloat16_is_marked_only_where_the_values_still_are(project):
    pair, values = Pair(project), np.arange(4, dtype=np.float32)
    fields = [pa.field(name, pa.float32(), metadata={DTYPE: b"bfloat16"}) for name in ("x", "y")]
    table = pa.table([np.arange(4), values, values], schema=pa.schema([("id", pa.int64()), *fields]))
    shardmill.push(table, pair.upstream.location, "a")
    third = "pc.divide(odd['y'], pa.scalar(3, pa.float32()))"
    pair.run(f"yield odd.set_column(2, b.schema.field('y'), {third}).drop_columns('x').append_column('z', odd['x'])")
    rows = shardmill.load(pair.place.location).to_table()
    assert [field.name for field in rows.schema if DTYPE in (field.metadata or {})] == ["z"]
    assert rows.to_pydict() == {"id": [1, 3], "y": (values[1::2] / 3).tolist(), "z": [1, 3]}


def test_a_rounded_column_that_is_passed_on_keeps_its_error_on_the_card(project):
    pair, values = Pair(project), np.arange(8) * 0.3
    rounded = {name: {"max_error": 0.5} for name in "xy"}
    shardmill.push({"id": range(8), "x": values, "y": values + 9}, pair.upstream.location, "a", columns=rounded)
    pair.run("yield {'z': odd['x'], 'y': pc.add(odd['y'], 0.25)}", columns={"z": {"max_error": 0.001}})
    card = pair.place.files()["README.md"].decode()
    assert "Column z is rounded. The largest error is 0.5 absolute, against a bound of 0.501." in card
    assert "Column y is rounded" not in card


def test_a_new_column_that_equals_the_label_on_two_classes_gets_no_names(project):
    pair = Pair(project).push("a", [0, 1, 2, 3])
    pair.run("yield {'id': b['id'], 'is_wild': pc.greater(b['kind'], 0).cast('int64')}")
    assert pair.loaded().features["is_wild"] == INTEGER


@pytest.mark.parametrize(
    "statement",
    [
        "yield {'id': b['id'], 'kind': b['kind']}",
        "yield pl.from_arrow(odd.select(['id', 'kind']))",
        "yield {'id': b['id'], 'kind': pc.subtract(2, b['kind'])}",
    ],
)
def test_a_label_that_is_declared_in_another_order_keeps_each_rows_class(pair, statement):
    pair.run(statement, columns={"kind": {"dtype": "label", "names": NAMES[::-1]}})
    rows = pair.loaded()
    assert [rows.features["kind"].int2str(kind) for kind in rows["kind"]] == [NAMES[kind_of(n)] for n in rows["id"]]
