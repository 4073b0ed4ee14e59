"""Any sequence of appends, replacements, drops, crashes, gc and sync agrees with a dict."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import shardmill
from shardmill import ShardmillError
from tests.support.faults import Outage
from tests.support.projects import opened

partitions = st.sampled_from("abc")
rows = st.lists(st.integers(0, 2), min_size=1, max_size=2)  # few values, so that old content comes back


@pytest.mark.slow
def test_a_dataset_agrees_with_a_simple_model(place, folder, monkeypatch):
    outage = Outage(place, monkeypatch)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.place, self.model, self.settled = place.another(), {"a": [9]}, True
            self.repository = shardmill.Repository(self.place.location)
            shardmill.push({"id": [9]}, self.place.location, "a")

        def read(self, location):
            found = {}
            if opened(location).current_snapshot().head.partitions:
                for row in shardmill.load(location).to_table(["partition", "id"]).to_pylist():
                    found.setdefault(row["partition"], []).append(row["id"])
            return found

        @rule(partition=partitions, ids=rows)
        def publish(self, partition, ids):
            shardmill.push({"id": ids}, self.place.location, partition, replace=True)
            self.model[partition], self.settled = ids, True

        @rule(partition=partitions, ids=rows, step=st.integers(0, 40), after_applying=st.booleans())
        def crash(self, partition, ids, step, after_applying):
            outage.begin(step if place.server else step % 10, after_applying)
            try:
                self.publish(partition, ids)
            except ShardmillError:
                self.settled = False
            outage.end()
            if self.read(self.place.location).get(partition) == ids:
                self.model[partition] = ids

        @rule(partition=partitions)
        def drop(self, partition):
            if self.model.pop(partition, None):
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
            self.repository.sync((copy := folder.another()).location)
            assert self.read(copy.location) == self.model

        @invariant()
        def agrees(self):
            assert self.read(self.place.location) == self.model
            if self.settled:
                assert self.place.globbed() == [row for name in sorted(self.model) for row in self.model[name]]
                assert self.repository.verify().problems == []

    run_state_machine_as_test(Machine, settings=settings(max_examples=6, stateful_step_count=14))
