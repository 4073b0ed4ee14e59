"""Batches of rows of like length, and `pad`."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.id_tables import checked_ids, id_table, small_cuts
from tests.support.training import ids_of


def tokens_of(row, length):
    return (np.arange(length, dtype="i4") + 1) * 1000 + row


def push_lengths(location, lengths, partition="a", first=0, **options):
    ids = range(first, first + len(lengths))
    rows = pa.array(list(map(tokens_of, ids, lengths)), pa.list_(pa.int32()))
    shardmill.push({"id": np.array(ids), "ids": rows, "n": np.array(lengths)}, location, partition, **options)


def checked(batch, lengths, budget):
    """Return a padded batch's ids, after comparing each of its values."""
    rows = batch["id"].tolist()
    assert rows and batch["ids"].shape == (len(rows), max(lengths[row] for row in rows)) and batch["ids"].size <= budget
    for row, ids, mask in zip(rows, batch["ids"], batch["ids_mask"], strict=True):
        padding = len(ids) - lengths[row]
        assert ids.tolist() == [*tokens_of(row, lengths[row]), *[-1] * padding]
        assert mask.tolist() == [True] * lengths[row] + [False] * padding
    return rows


@pytest.mark.slow
def test_each_row_comes_once_in_a_known_number_of_steps_whatever_the_lengths_budgets_ranks_and_resumes(tmp_path):
    outcomes = Counter()
    for seed in range(40):
        draw, folder = random.Random(seed), tmp_path / str(seed)
        longest = draw.choice([1, 5, 40, 300])
        lengths = [int(longest * draw.random() ** draw.choice([1, 4])) for _ in range(draw.choice([3, 40, 250]))]
        push_lengths(folder, sorted(lengths) if seed % 4 == 0 else lengths, shard_size="4kB", effort="fast")
        lengths = sorted(lengths) if seed % 4 == 0 else lengths
        wanted = [row for row in range(len(lengths)) if row % 5 or seed % 3]
        common = {"shuffle": seed % 5 > 0, "seed": seed, "length": draw.choice(["ids", "n"]), "pad": -1}
        common["filter"] = None if seed % 3 else pc.field("id").isin(wanted)
        dataset, seen, state = shardmill.load(folder), [], None
        for resumes_left in reversed(range(draw.randint(1, 4))):
            world, budget = draw.randint(1, 5), max(1, *lengths) * draw.choice([1, 2, 7, 50])
            options = common | {"max_tokens": budget, "world_size": world, "batch_size": draw.choice([None, None, 6])}
            options["shuffle_bytes"] = draw.choice(["2kB", "20kB", "1GB"])
            ranks = [dataset.batches(rank=rank, **options) for rank in range(world)]
            assert len(dataset.batches(epoch=1, **options)) == len(ranks[0])
            for batches in ranks * bool(state):
                batches.load_state_dict(state)
            steps = [batches.steps_left for batches in ranks]
            stop = draw.randint(0, min(steps)) if resumes_left else None
            taken = [[checked(batch, lengths, budget) for batch in islice(batches, stop)] for batches in ranks]
            seen += [row for batches in taken for rows in batches for row in rows]
            state = json.loads(json.dumps(draw.choice(ranks).state_dict()))
            if resumes_left:  # with the same settings, the order is the same
                (again := dataset.batches(rank=world - 1, **options)).load_state_dict(state)
                assert ids_of(again) == ids_of(ranks[-1])
                outcomes["resumed"] += 0 < stop < min(steps)
        assert list(map(len, taken)) == steps and len(set(seen)) == len(seen) and set(seen) <= set(wanted)
        if len(seen) == len(wanted) and len(set(steps)) == 1:
            outcomes["whole and even"] += 1
        else:  # which cannot be had where no two rows fit in a batch, and the ranks do not divide the rows
            assert all(len(rows) == 1 for batches in taken for rows in batches)
            assert (len(set(steps)) == 1 and len(wanted) - len(seen) < world) if seed % 5 else len(seen) == len(wanted)
    assert outcomes["whole and even"] >= 25 and outcomes["resumed"] >= 20, outcomes


@pytest.fixture
def lengths(folder):
    lengths = np.random.default_rng(0).lognormal(3.5, 0.9, 4000).clip(1, 900).astype(int).tolist()
    for night in range(8):
        push_lengths(folder.location, lengths[500 * night :][:500], f"night{night}", 500 * night, effort="fast")
    return lengths


def test_little_is_padding_and_batches_are_mixed_and_differ_between_epochs(folder, lengths):
    dataset = shardmill.load(folder.location)
    first, second = (
        list(dataset.batches(shuffle=True, epoch=epoch, max_tokens=1000, length="ids", pad=-1)) for epoch in (0, 1)
    )
    assert sum(lengths) / sum(batch["ids"].size for batch in first) > 0.92
    assert np.mean([len(set(batch["id"] // 500)) for batch in first if len(batch["id"]) >= 16]) > 6
    widths = [batch["ids"].shape[1] for batch in first]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.3
    assert len({frozenset(one["id"]) for one in first} & {frozenset(one["id"]) for one in second}) < len(first) / 5


def test_the_lengths_are_read_once_and_a_rank_then_fetches_only_its_part(gcs, tmp_path):
    for night in range(12):
        push_lengths(gcs.location, list(range(1, 41)) * 2, f"night{night:02d}", 80 * night, effort="fast")

    def shards_read():
        for piece in tmp_path.glob("cache/*.piece"):  # as when the rows that stream through have pushed them out
            piece.unlink()
        dataset = shardmill.load(gcs.location, cache_dir=tmp_path / "cache")
        assert len(ids_of(dataset.batches(None, True, rank=1, world_size=4, max_tokens=99, length="ids"))) == 240
        return len(list(tmp_path.glob("cache/*.piece")))

    assert shards_read() >= 12 and shards_read() <= 5


def test_every_kind_of_column_keeps_its_values(folder):
    columns = ["number_nulls", "rank_2", "ragged_nulls", "ragged_matrices", "text", "struct", "map"]
    with small_cuts():
        shardmill.push(id_table(columns, range(300)), folder.location)
        batches = shardmill.load(folder.location).batches(
            shuffle=True, max_tokens=12, length="ragged_nulls", shuffle_bytes="40kB"
        )
        assert sorted(row for batch in batches for row in checked_ids(batch, columns)) == list(range(300))


def test_text_is_as_long_as_its_characters(folder):
    shardmill.push({"text": ["äöü", "abc", "a", "ß", "x"]}, folder.location)
    batches = shardmill.load(folder.location).batches(max_tokens=6, length="text")
    assert [batch["text"].tolist() for batch in batches] == [["äöü", "abc"], ["a", "ß", "x"]]


@pytest.mark.parametrize("length", ["ids", "n"])
def test_a_row_beyond_the_budget_is_named_and_the_advised_filter_leaves_it_out(folder, length):
    push_lengths(folder.location, [3, 4], "a")
    push_lengths(folder.location, [5, 11, 2], "b", first=2)
    dataset = shardmill.load(folder.location)
    with pytest.raises(ShardmillError, match=r"row 3, in .*parquet, has the length 11 .* which is 10") as refusal:
        next(dataset.batches(max_tokens=10, length=length))
    advised = eval(str(refusal.value).partition("filter=")[2])
    assert sorted(ids_of(dataset.batches(max_tokens=10, length=length, filter=advised))) == [0, 1, 2, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`batch_size` must be an integer"),
        ({"max_tokens": 9}, "go together"),
        ({"batch_size": 2, "length": "ids"}, "go together"),
        ({"max_tokens": 0, "length": "ids"}, "`max_tokens` must be an integer"),
        ({"max_tokens": 9, "length": "score"}, "lists, text or integers"),
        ({"max_tokens": 9, "length": "count"}, "row 1, .* is no length"),
        ({"max_tokens": 9, "length": "ids", "drop_last": True}, "do not apply"),
        ({"batch_size": 2, "pad": -1, "columns": ["ids"]}, '"ids" has uint8, which cannot be padded with -1'),
        ({"batch_size": 2, "pad": {"ids": 0.5}}, "cannot be padded with 0.5"),
        ({"batch_size": 2, "pad": {"score": 0}}, "numbers of different lengths"),
        ({"batch_size": 2, "pad": 0, "columns": ["score"]}, "numbers of different lengths"),
        ({"batch_size": 2, "pad": {"bins_first": 0}}, "more than its first axis differs"),
        ({"batch_size": 2, "pad": {"x": 0}}, '"x_mask", which exists'),
    ],
)
def test_what_has_no_meaning_is_refused(folder, options, message):
    rows = {"ids": [np.ones(size, "u1") for size in (1, 2)], "score": [0.5, 1.5], "count": [1, None]}
    rows |= {
        "bins_first": [np.ones((3, size)).tolist() for size in (1, 2)],
        "x": [[1], [1, 2]],
        "x_mask": [True, False],
    }
    shardmill.push(rows, folder.location)
    with pytest.raises(ShardmillError, match=message):
        list(shardmill.load(folder.location).batches(**options))


def test_a_state_by_length_and_one_of_equal_batches_are_not_taken_for_each_other(folder):
    push_lengths(folder.location, [1, 2, 3])
    dataset = shardmill.load(folder.location)
    pair = [dataset.batches(2), dataset.batches(max_tokens=4, length="ids")]
    for one, other in (pair, reversed(pair)):
        with pytest.raises(ShardmillError, match="the state was saved with length="):
            one.load_state_dict(other.state_dict())


@pytest.mark.parametrize("declared", [{}, {"mel": {"dtype": "float32", "shape": [None, 2]}}])
def test_spectrograms_are_padded_along_their_frames_and_each_column_with_its_own_value(folder, declared):
    mels = [np.array([[1, 2], [3, 4]], "f4"), None, np.array([[5, 6]], "f4")]
    shardmill.push(
        {"mel": mels, "labels": [[7], [8, None], []], "kept": [[1], [], []]}, folder.location, columns=declared
    )
    dataset = shardmill.load(folder.location)
    (batch,) = dataset.batches(3, pad={"mel": -9, "labels": -100})
    assert batch["mel"].dtype == "float32" and batch["kept"].dtype == object
    assert batch["mel"].tolist() == [[[1, 2], [3, 4]], [[-9, -9], [-9, -9]], [[5, 6], [-9, -9]]]
    assert batch["mel_mask"].tolist() == [[True, True], [False, False], [True, False]]
    assert batch["labels"].tolist() == [[7, -100], [8, None], [-100, -100]]
    assert [one["labels_mask"].shape for one in dataset.batches(1, pad=0)] == [(1, 1), (1, 2), (1, 0)]
