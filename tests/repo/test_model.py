"""Any sequence of appends, replacements, drops, alters, deletes, restores, crashes, gc and sync agrees with a dict."""

import copy
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import shardmill
from shardmill import ShardmillError
from shardmill.errors import ExpiredError
from tests.support.authors import everything_at
from tests.support.faults import Outage
from tests.support.projects import opened

partitions = st.sampled_from("abc")
values = st.integers(987654321000, 987654321002)  # few, so that old content comes back, and found in no digest
rows = st.lists(values, min_size=1, max_size=2)


@pytest.mark.slow
def test_a_dataset_agrees_with_a_simple_model(place, folder, monkeypatch):
    outage = Outage(place, monkeypatch)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.place, self.model, self.settled = place.another(), {"a": [9]}, True
            self.repository = shardmill.Repository(self.place.location)
            self.key, self.has_twice, self.deleted, self.versions = "id", False, set(), {}
            shardmill.push({"id": [9]}, self.place.location, "a")

        def read(self, location):
            found = {}
            if opened(location).current_snapshot().head.totals.rows:
                for row in shardmill.load(location).to_table(["partition", *self.columns([])]).to_pylist():
                    found.setdefault(row["partition"], []).append(row[self.key])
                    assert not self.has_twice or row["twice"] == 2 * row[self.key]
                assert set(shardmill.load(location).schema.names) == self.columns([]).keys()
            return found

        def columns(self, ids):
            return {self.key: ids} | ({"twice": [2 * one for one in ids]} if self.has_twice else {})

        def kept(self, model):
            left = {name: [one for one in ids if one not in self.deleted] for name, ids in model.items()}
            return {name: ids for name, ids in left.items() if ids}

        def crashing(self, step, after_applying, operation):
            outage.begin(step if place.server else step % 10, after_applying)
            try:
                operation()
            except ShardmillError:
                self.settled = False
            outage.end()

        @rule(partition=partitions, ids=rows)
        def publish(self, partition, ids):
            shardmill.push(self.columns(ids), self.place.location, partition, replace=True)
            self.model[partition], self.settled = ids, True

        @rule(partition=partitions, ids=rows, step=st.integers(0, 40), after_applying=st.booleans())
        def crash(self, partition, ids, step, after_applying):
            self.crashing(step, after_applying, lambda: self.publish(partition, ids))
            head = opened(self.place.location).current_snapshot().head
            if partition in head.partitions and self.read(self.place.location) == self.kept(
                self.model | {partition: ids}
            ):
                self.model[partition] = ids

        @precondition(lambda self: self.kept(self.model))
        @rule(renames=st.booleans(), step=st.integers(0, 60), after_applying=st.booleans())
        def alter(self, renames, step, after_applying):
            key, new_key = self.key, {"id": "key", "key": "id"}[self.key] if renames else self.key
            asked = {"drop": "twice"} if self.has_twice else {"add": lambda batch: {"twice": 2 * batch[0].to_numpy()}}
            asked |= {"rename": {key: new_key}} if renames else {}
            before = self.repository.log(1)[0].snapshot
            self.crashing(step, after_applying, lambda: self.repository.alter(**asked))
            if self.repository.log(1)[0].snapshot == before:
                self.agrees()
            self.repository.alter(**asked)
            self.key, self.has_twice, self.settled = new_key, not self.has_twice, True

        @precondition(lambda self: self.kept(self.model))
        @rule(value=values, purge=st.booleans())
        def delete(self, value, purge):
            self.repository.delete(self.key, value, purge)
            self.deleted.add(value)
            assert not purge or str(value).encode() not in everything_at(self.place)

        @rule(data=st.data())
        def restore(self, data):
            snapshot = data.draw(st.sampled_from(list(self.versions)))
            with suppress(ExpiredError):
                self.repository.restore(snapshot)
                self.model, self.key, self.has_twice = copy.deepcopy(self.versions[snapshot])

        @rule(partition=partitions)
        def drop(self, partition):
            if self.model.pop(partition, None) is not None:
                self.repository.drop(partition)
            else:
                with pytest.raises(ShardmillError, match="has no partition"):
                    self.repository.drop(partition)
            self.settled = True

        @rule(grace=st.sampled_from([0, 3600]))
        def gc(self, grace):
            self.repository.gc(grace)
            self.settled = True

        @precondition(lambda self: self.model)
        @rule()
        def sync(self):
            self.repository.sync((other := folder.another()).location)
            assert self.read(other.location) == self.kept(self.model)

        @invariant()
        def agrees(self):
            kept, snapshot = self.kept(self.model), opened(self.place.location).current_snapshot().head.snapshot
            assert self.read(self.place.location) == kept
            self.versions[snapshot] = copy.deepcopy((self.model, self.key, self.has_twice))
            if self.settled:
                assert self.place.globbed(self.key) == [row for name in sorted(kept) for row in kept[name]]
                assert self.repository.verify().problems == []

    run_state_machine_as_test(Machine, settings=settings(max_examples=6, stateful_step_count=14))
