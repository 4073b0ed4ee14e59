"""A column that is declared `label` takes names or numbers, and `datasets` sees a `ClassLabel`."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.places import load_dataset


def pushed(folder, data, names=("cat", "dog")):
    batch = data if isinstance(data, pa.Table) else {"kind": data}
    shardmill.push(batch, folder.location, columns={"kind": {"dtype": "label", "names": names}})
    return shardmill.load(folder.location).to_table()["kind"].to_pylist()


def labelled(names, numbers):
    return pa.table({"kind": numbers}, datasets.Features({"kind": datasets.ClassLabel(names=names)}).arrow_schema)


@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        (["dog", None, "cat"], [1, None, 0]),
        (["dog", "0", "", "-1"], [1, 0, None, -1]),
        (np.array([1, 0], np.uint8), [1, 0]),
        ([1.0, None, -1.0], [1, None, -1]),
        (pd.Series(["dog", "cat"], dtype="category"), [1, 0]),
        ([["dog", "cat"], [], None], [[1, 0], [], None]),
        (labelled(["dog", "cat"], [0, 1, -1]), [1, 0, -1]),
        (labelled(["LABEL_0", "LABEL_1"], [0, 1]), [0, 1]),
        (labelled(["0", "1"], [0, 1]), [0, 1]),
        (labelled(["dog", "cat"], [0, 1]).set_column(0, "kind", [[0.0, None]]), [1, None]),
    ],
)
def test_names_and_numbers_are_stored_as_numbers(folder, values, numbers):
    assert pushed(folder, values) == numbers


def test_names_that_are_numerals_are_never_taken_for_positions(folder):
    with pytest.raises(ShardmillError, match="could be a name or a position"):
        pushed(folder, [1, 2], names=[1, 2, 3])
    with pytest.raises(ShardmillError, match='has "0", which is not one of its labels'):
        pushed(folder, ["0"], names=[1, 2, 3])
    assert pushed(folder, ["1", "3"], names=[1, 2, 3]) == [0, 2]
    assert pushed(folder.another(), [1, 2], names=[0, 1, 2]) == [1, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["cat", "cow"], 'row 1: column "kind" has "cow", which is not one of its labels'),
        ([["cat", "dog"], [], ["cow"]], 'row 2: column "kind" has "cow"'),
        ([0, 2], 'row 1: column "kind" has 2, .* from 0 to 1'),
        ([0.5], 'row 0: column "kind" has 0.5'),
        ([True], "takes names or numbers, but it is bool"),
        (labelled(["cat", "cow"], [0, 1]), 'row 1: column "kind" has "cow"'),
        (labelled(["Dog", "Cat"], [0, 1]), r'row 0: column "kind" has "Dog", .* as the input does \("Dog"'),
        (labelled(["hund", "katze"], [-1, 1]), 'row 1: column "kind" has "katze"'),
        (labelled(["LABEL_1", "LABEL_0"], [0, 1]), 'row 0: column "kind" has "LABEL_1"'),
    ],
)
def test_a_value_that_is_no_label_is_refused(folder, values, message):
    with pytest.raises(ShardmillError, match=message):
        pushed(folder, values)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("label", "needs `names`"),
        ({"dtype": "int8", "names": ["a"]}, "goes only with"),
        ({"dtype": "label", "names": ["a", "a"]}, "'a' twice"),
        ({"dtype": "label", "names": {"a", "b"}}, "a set has no order"),
    ],
)
def test_a_label_is_declared_with_its_names_in_order(folder, column, message):
    with pytest.raises(ShardmillError, match=message):
        shardmill.push({"kind": [0]}, folder.location, columns={"kind": column})


@pytest.mark.parametrize("columns", [{}, {"kind": "int64"}])
@pytest.mark.parametrize("names", [["dog", "cat"], ["Dog", "Cat"]])
def test_labels_with_other_names_than_the_datasets_are_refused(folder, names, columns):
    shardmill.push(labelled(["cat", "dog"], [0]), folder.location, "monday")
    with pytest.raises(ShardmillError, match=f'other class labels ."{names[0]}".* earlier rows ."cat".*as `label`'):
        shardmill.push(labelled(names, [0]), folder.location, "tuesday", columns=columns)
    assert shardmill.load(folder.location).to_table()["kind"].to_pylist() == [0]


def test_labels_in_another_order_join_a_dataset_once_they_are_declared(folder):
    shardmill.push(labelled(["cat", "dog"], [0]), folder.location, "a")
    assert pushed(folder, labelled(["dog", "cat"], [0, 0])) == [0, 1, 1]


def test_datasets_sees_a_label_from_the_command_line(cli, tmp_path, folder):
    (tmp_path / "in.jsonl").write_text('{"kind": "dog", "tags": ["no"]}\n{"kind": 0, "tags": []}\n')
    columns = ["--column", "kind=label[cat, dog]", "--column", "tags=label[yes,no]"]
    cli.json("push", tmp_path / "in.jsonl", "--to", folder.location, *columns)
    loaded = load_dataset(folder, split="train")
    assert loaded.to_dict() == {"kind": [1, 0], "tags": [[1], []]}
    assert loaded.features == {
        "kind": datasets.ClassLabel(names=["cat", "dog"]),
        "tags": datasets.List(datasets.ClassLabel(names=["yes", "no"])),
    }


def test_a_csv_file_gives_names_or_numbers(cli, tmp_path, folder):
    (tmp_path / "in.csv").write_text("id,kind\n1,dog\n2,0\n3,\n")
    cli.json("push", tmp_path / "in.csv", "--to", folder.location, "--column", "kind=label[cat,dog]")
    assert shardmill.load(folder.location).to_table()["kind"].to_pylist() == [1, 0, None]
