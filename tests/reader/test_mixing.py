"""A mix has exact proportions, and no row of a source repeats before its pass is complete."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from tests.support.places import Folder
from tests.support.training import as_a_loader, ids_of, push_ids

IDS = {"web": range(1000, 1157), "code": range(2000, 2031), "tiny": range(3000, 3003)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    found = {}
    for name, ids in IDS.items():
        push_ids(folder := Folder(tmp_path_factory.mktemp(name)), ids, "a", shard_size="16kB")
        found[name] = shardmill.load(folder.location)
    return found


def mixed(sources, **weights):
    return shardmill.mix({name: sources[name] for name in weights}, weights)


def of_source(batch, name):
    assert np.array_equal(batch["x"][:, 0, 0] // 2, batch["id"])
    return batch["id"][batch["source"] == name].tolist()


def test_proportions_are_exact_and_each_pass_has_a_new_order(sources):
    batches = list(mixed(sources, web=0.7, code=0.3).batches(4, steps=100))
    for start in range(0, 100, 5):
        assert Counter(np.concatenate([batch["source"] for batch in batches[start : start + 5]])) == {
            "web": 14,
            "code": 6,
        }
    code = [row for batch in batches for row in of_source(batch, "code")]
    assert sorted(code[:31]) == sorted(code[31:62]) == list(IDS["code"]) and code[:31] != code[31:62]
    assert ids_of(batches) == ids_of(mixed(sources, code=3, web=7).batches(4, 100))
    assert ids_of(batches) != ids_of(mixed(sources, code=3, web=7).batches(4, 100, seed=1))


STAGES = st.fixed_dictionaries(
    {
        "world_size": st.integers(1, 5),
        "workers": st.integers(0, 3),
        "batch_size": st.integers(1, 9),
        "shuffle_bytes": st.sampled_from(["10kB", "1GB"]),
        "steps": st.integers(0, 14),
        "weights": st.dictionaries(st.sampled_from(list(IDS)), st.sampled_from([1, 2, 7]), min_size=1),
    }
)


def check_passes(sources, stages):
    pytest.importorskip("torch")
    unseen = {name: set(ids) for name, ids in IDS.items()}
    state, done = None, 0
    for stage in stages:
        world, steps = stage["world_size"], stage["steps"]
        mix = mixed(sources, **stage["weights"])
        ranks = [
            mix.to_torch(
                stage["batch_size"], done + steps + 1, 5, rank, world, shuffle_bytes=stage["shuffle_bytes"], prefetch=1
            )
            for rank in range(world)
        ]
        for rank in ranks if state else ():
            rank.resume(json.loads(state))
        loaded = [list(as_a_loader(rank, stage["workers"])) for rank in ranks]
        assert {len(batch["id"]) for batches in loaded for batch in batches} == {stage["batch_size"]}
        assert set(map(len, loaded)) == {steps + 1}
        for step in islice(zip(*loaded, strict=True), steps):
            for name in stage["weights"]:
                rows = Counter(row for batch in step for row in of_source(batch, name))
                while rows.total() >= len(unseen[name]):  # this step ends a pass
                    assert unseen[name] <= rows.keys()
                    rows, unseen[name] = rows - Counter(unseen[name]), set(IDS[name])
                assert rows.keys() <= unseen[name] and rows.total() == len(rows)
                unseen[name] -= rows.keys()
        (state,) = {json.dumps(rank.state_after(steps)) for rank in ranks}
        done += steps


@settings(max_examples=6)
@given(stages=st.lists(STAGES, min_size=2, max_size=3))
def test_no_row_is_lost_or_repeated_within_a_pass_whatever_changes(sources, stages):
    check_passes(sources, stages)


@pytest.mark.slow
@settings(max_examples=25)
@given(stages=st.lists(STAGES, min_size=3, max_size=5))
def test_no_row_is_lost_or_repeated_in_many_more_runs(sources, stages):
    check_passes(sources, stages)


def test_with_the_same_settings_a_mix_resumes_in_its_order_with_the_same_random_numbers(sources):
    def start(seed):
        def noisy(batch, rng):
            return batch["id"].tolist(), rng.random()

        return mixed(sources, web=2, code=1).batches(7, 40, seed, rank=1, world_size=3, transform=noisy)

    found, state = [], start(3).state_dict()
    for steps in (3, 11, 1, 25, 1):
        (batches := start(0)).load_state_dict(json.loads(json.dumps(state)))
        found += islice(batches, steps)
        state = batches.state_dict()
    assert found == list(start(3)) and len({number for _, number in found}) == 40


@pytest.mark.parametrize("workers", [0, 2])
def test_each_pass_over_a_loader_has_the_next_steps(sources, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def start(steps):
        return stateful.StatefulDataLoader(
            mixed(sources, web=2, code=1).to_torch(5, steps), batch_size=None, num_workers=workers
        )

    first, second = start(7), start(7)
    seen = ids_of(first) + ids_of(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert seen + ids_of(second) == ids_of(start(14))


def test_a_source_ends_its_pass_in_the_states_snapshot_and_starts_the_next_in_todays(folder):
    def start():
        return shardmill.mix({"a": shardmill.load(folder.location)}, {"a": 1}).batches(5, steps=5)

    push_ids(folder, range(10), "a")
    seen = ids_of([next(first := start())])
    push_ids(folder, range(10, 15), "b")
    (second := start()).load_state_dict(first.state_dict())
    seen += ids_of(second)
    assert (sorted(seen[:10]), sorted(seen[10:])) == (list(range(10)), list(range(15)))


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        ({"id": [1]}, {"web": 1, "other": 1}, 'column "x" is missing in "other" but float32'),
        ({"id": [1], "source": ["a"]}, {"web": 1, "other": 1}, 'adds the column "source"'),
        ({"id": [1]}, {"web": 1}, "needs a number for each of web, other"),
        ({"id": [1]}, {"web": 1, "other": float("nan")}, 'the weight of "other" must be'),
        ({"id": [1]}, {"web": 0, "other": 0}, "whose weight is above 0"),
    ],
)
def test_sources_that_do_not_fit_are_refused(sources, folder, other, weights, message):
    shardmill.push(other, folder.location)
    datasets = {"web": sources["web"], "other": shardmill.load(folder.location)}
    with pytest.raises(shardmill.ShardmillError, match=message):
        shardmill.mix(datasets, weights).batches(2, 1)
    assert len(next(shardmill.mix(datasets, {"web": 1, "other": 1}).batches(2, 1, columns=["id"]))["id"]) == 2


def test_a_state_of_other_datasets_or_of_later_steps_is_refused(sources):
    list(batches := mixed(sources, web=1).batches(2, 3))
    with pytest.raises(shardmill.ShardmillError, match="saved after step 3, but `steps` is 2"):
        mixed(sources, web=1).batches(2, 2).load_state_dict(batches.state_dict())
    with pytest.raises(shardmill.ShardmillError, match='source "web": .*give it another name'):
        shardmill.mix({"web": sources["code"]}, {"web": 1}).batches(2, 9).load_state_dict(batches.state_dict())
    with pytest.raises(shardmill.ShardmillError, match="not the state of a mix"):
        batches.load_state_dict(sources["web"].batches(2).state_dict())
