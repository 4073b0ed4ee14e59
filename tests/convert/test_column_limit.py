"""More than 50,000 columns are refused, before any is converted."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError

NAMES = [f"c{number}" for number in range(50_001)]
BATCHES = {
    "dict": lambda: dict.fromkeys(NAMES, (object(),)),
    "pandas": lambda: pd.DataFrame(np.zeros((1, len(NAMES)))),
    "arrow": lambda: pa.table(dict.fromkeys(NAMES, pa.array([1]))),
    "numpy": lambda: np.zeros(1, [(name, "u1") for name in NAMES]),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_too_many_columns_are_refused(folder, kind):
    with pytest.raises(ShardmillError, match="there are 50,001 columns, but a dataset holds at most 50,000"):
        shardmill.push(BATCHES[kind](), folder.location)
    assert not folder.shards()


def test_the_fields_of_structs_count_as_columns(folder):
    half = pa.nulls(1, pa.list_(pa.struct(dict.fromkeys(NAMES[:25_001], pa.int8()))))
    with pytest.raises(ShardmillError, match="there are 50,002 columns.*counting the fields of structs"):
        shardmill.push(pa.table({"a": half, "b": half}), folder.location)
