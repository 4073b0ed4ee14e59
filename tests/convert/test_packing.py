"""Packing drops no token, and marks where each document starts."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill


def packed(batches, length, **options):
    found = list(shardmill.pack(batches, "ids", length, **options))
    return {name: np.concatenate([batch[name] for batch in found]).tolist() for name in found[0]} if found else {}


@pytest.mark.parametrize("kind", [dict, pa.table, pd.DataFrame])
def test_a_document_goes_on_in_the_next_row(kind):
    assert packed(kind({"ids": [[1, 2, 3], [], None, [4, 5, 6], [7]], "other": list("abcde")}), 4, pad=9) == {
        "ids": [[1, 2, 3, 4], [5, 6, 7, 9]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 0, 0]],
        "segment_ids": [[1, 1, 1, 2], [1, 1, 2, 0]],
    }


@given(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=5), st.integers(1, 7))
def test_every_token_keeps_its_order_and_its_document_wherever_the_batches_end(sizes, length):
    numbers = iter(range(1, 100))
    batches = [[[next(numbers)] * size for size in batch] for batch in sizes]  # a token is its document's number
    rows = packed(({"ids": batch} for batch in batches), length)
    tokens = [token for batch in batches for document in batch for token in document]
    assert [token for row in rows.get("ids", ()) for token in row] == tokens + [0] * (-len(tokens) % length)
    for ids, positions, segments in zip(*rows.values(), strict=True):
        assert positions == [place - ids.index(token) if token else 0 for place, token in enumerate(ids)]
        assert segments == [sorted(set(ids) - {0}).index(token) + 1 if token else 0 for token in ids]


@pytest.mark.parametrize("kind", [dict, pa.table, pd.DataFrame])
def test_other_columns_go_along_with_their_tokens(kind):
    documents = [[[1, 2, 3], []], [[4, 5], [6]]]
    batches = [
        kind(
            {
                "ids": ids,
                "labels": [[-token for token in row] for row in ids],
                "weights": [[token / 2 for token in row] for row in ids],
                "attention_mask": [[1] * len(row) for row in ids],
                "topics": [[7], [8]],
            }
        )
        for ids in documents
    ]
    rows = packed(batches, 4, along={"labels": -100, "weights": 0, "attention_mask": None})
    assert list(rows) == ["ids", "labels", "weights", "position_ids", "segment_ids"]
    assert rows["labels"] == [[-1, -2, -3, -4], [-5, -6, -100, -100]]
    assert rows["weights"] == [[0.5, 1, 1.5, 2], [2.5, 3, 0, 0]]


def test_the_rows_of_a_scan_are_pushed_as_tensors_of_their_dtype(folder):
    shardmill.push({"ids": [np.arange(size, dtype=np.uint16) for size in (3, 4)]}, folder.location)
    shardmill.push(
        shardmill.pack(shardmill.load(folder.location).scan(), "ids", 4), (out := folder.another()).location, "a"
    )
    ids = next(shardmill.load(out.location).batches(9))["ids"]
    assert (ids.dtype, ids.tolist()) == ("uint16", [[0, 1, 2, 0], [1, 2, 3, 0]])


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"tokens": [[1]]}, {}, 'no column "ids" to pack. There are tokens'),
        ({"ids": [1, 2]}, {}, "must hold lists of integers"),
        ({"ids": [[1, None]]}, {}, "without nulls"),
        ({"ids": np.ones((1, 2), "u2")}, {"pad": -100}, '"ids" of uint16 cannot hold'),
        ({"ids": [[1, 2]], "labels": [[-100, 2]]}, {}, 'along={"labels": -100}'),
        (pa.table({"ids": [[1, 2]], "words": [["a", "b"]]}), {}, '"words" has a value for each token'),
        ({"ids": np.ones((2, 3), int), "mask": np.ones((2, 3), bool)}, {}, '"mask" has a value for each token'),
        ({"ids": [[1, 2], [3]], "labels": [[1], [2, 3]]}, {"along": {"labels": 0}}, "not as long as those of"),
        ({"ids": [[1]], "labels": np.ones((1, 1), "u1")}, {"along": {"labels": -100}}, "of uint8 cannot hold"),
        ({"ids": [[1]]}, {"along": {"labels": -100}}, 'no column "labels"'),
        ({"ids": [[5, 0]], "ids_mask": [[True, False]]}, {}, "rows without padding"),
        ({"ids": [[5, 0]], "attention_mask": [[1, 0]]}, {"along": {"attention_mask": None}}, "rows without padding"),
        ({"ids": [[1]]}, {"along": ["labels"]}, "gives other columns their padding"),
    ],
)
def test_what_cannot_be_packed_is_refused(batch, options, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        packed(batch, 4, **options)
