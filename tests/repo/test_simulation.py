"""A short batch of the simulation, and proof that it can fail. `make soak` runs many more."""

import math
import os
import subprocess
import sys

import pytest

from shardmill.repo import commit, guards, head_file, removals, replication
from shardmill.repo.backends import timed_deleter
from shardmill.repo.backends.conditional_deleter import ConditionalDeleter
from shardmill.repo.backends.timed_deleter import TimedDeleter
from shardmill.repo.erasing.eraser import Eraser
from shardmill.repo.lineage import Precedence
from shardmill.repo.repair.lost_head import LostHead
from shardmill.repo.repair.salvage import Salvage
from shardmill.repo.transaction import Transaction
from shardmill.upkeep import sync
from shardmill.upkeep.altering.altered_manifests import Alter
from tests.simulation.schedule import failure_of, failures_of
from tests.support.projects import ROOT


@pytest.mark.parametrize("first", [0, 100])
@pytest.mark.slow
def test_no_schedule_breaks_a_guarantee_or_a_rule(first):
    assert failures_of(range(first, first + 100)) == []


def test_rare_schedules_that_have_broken_an_invariant_break_none():
    assert failures_of([649, 1077, 2041, 6445, 6774, 8311]) == []


@pytest.mark.slow
def test_a_seed_gives_the_same_schedule_in_any_process():
    command = [sys.executable, "-m", "tests.simulation", "--replay", "7"]
    first, second = (
        subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": salt}) for salt in "12"
    )
    assert first == second and first.count(b"\n") > 100


def gc_deletes_what_it_first_listed(monkeypatch):
    def sweep(self, garbage, look_again):
        return [entry for entry in garbage if self.storage.delete(entry.path)]

    monkeypatch.setattr(ConditionalDeleter, "sweep", sweep)


def sync_copies_what_it_first_read(monkeypatch):
    copy = Transaction.copy

    def stale_copy(self, read_source, *arguments):
        source = read_source()
        return copy(self, lambda: source, *arguments)

    monkeypatch.setattr(Transaction, "copy", stale_copy)
    monkeypatch.setattr(sync, "precedence_of", lambda *_: Precedence.DIVERGED)


def a_drop_passes_over_a_replica_that_lacks_the_partition(monkeypatch):
    transitions = commit._transitions

    def without_lineages(base, proposal):
        return {name: change for name, change in transitions(base, proposal).items() if change.changes_manifest}

    monkeypatch.setattr(commit, "_transitions", without_lineages)
    monkeypatch.setattr(replication, "_has_changed", lambda *_: False)


def nothing_guards_removals(monkeypatch):
    monkeypatch.setattr(removals, "_at_stake", lambda *_: ())


def a_night_trusts_its_plan(monkeypatch):
    monkeypatch.setattr(guards.InputsHeldOnce, "check", lambda *_: None)
    monkeypatch.setattr("shardmill.pipeline.spec_plan.inputs_of_live_plans", lambda *_: {})
    monkeypatch.setattr("shardmill.pipeline.planning._check_inputs_are_free", lambda *_: None)


def only_a_delete_obeys_its_rule(monkeypatch):
    clean = Eraser.clean
    monkeypatch.setattr(
        Eraser, "clean", lambda self, base, wanted, added: clean(self, base, wanted, added) if added else wanted
    )


def an_alter_commits_what_it_first_saw(monkeypatch):
    monkeypatch.setattr(Alter, "at_primary", lambda self, primary: self._wanted)


def repair_believes_data_without_asking(monkeypatch):
    monkeypatch.setattr(LostHead, "_is_data_enough", lambda *_: True)


def repair_passes_over_pending_records(monkeypatch):
    monkeypatch.setattr(LostHead, "_was_prepared", lambda *_: False)


def repair_gives_up_the_records_below_a_gap(monkeypatch):
    segments_below = Salvage.segments_below

    def only_the_newest(salvage, number):
        return segments_below(salvage, number)[:1] if number > salvage.last_number else []

    monkeypatch.setattr(Salvage, "segments_below", only_the_newest)


@pytest.mark.parametrize(
    ("remove_guard", "kinds", "broken_rule", "first_seed"),
    [
        (gc_deletes_what_it_first_listed, ["push", "gc"], "the head is whole", 160),
        (sync_copies_what_it_first_read, ["run", "drop", "sync"], "a copy is never stale", 1252),
        (a_drop_passes_over_a_replica_that_lacks_the_partition, ["run", "drop"], "destinations agree: ({}, {'a'", 983),
        (
            repair_believes_data_without_asking,
            ["push", "drop", "repair"],
            "a repair loses no rows and brings none back",
            0,
        ),
        (nothing_guards_removals, ["run"], "rows are destroyed only on request", 0),
        (nothing_guards_removals, ["push", "sync"], "rows are destroyed only on request", 225),
        (a_night_trusts_its_plan, ["night"], "an input belongs to one partition", 0),
        (only_a_delete_obeys_its_rule, ["run", "delete", "restore"], "no commit has a deleted row", 14),
        (an_alter_commits_what_it_first_saw, ["push", "alter"], "all of an alter or none of it", 0),
        (repair_passes_over_pending_records, ["push", "drop", "repair"], "a repair loses no rows", 0),
        (repair_gives_up_the_records_below_a_gap, ["push", "tag", "repair"], "a repair uses every sound record", 0),
    ],
)
@pytest.mark.slow
def test_the_simulation_notices_when_a_guard_is_taken_out(
    remove_guard, kinds, broken_rule, first_seed, monkeypatch, tmp_path
):
    remove_guard(monkeypatch)
    seeds = range(first_seed, first_seed + 2000)  # some races take one schedule in several hundred
    seed = next(seed for seed in seeds if broken_rule in (failure_of(seed, tmp_path, kinds) or ""))
    monkeypatch.undo()
    assert failure_of(seed, tmp_path, kinds) is None


def gc_stores_the_head_again_unchanged(monkeypatch):
    monkeypatch.setattr(head_file, "pad", lambda sealed: sealed)


def a_writer_does_not_wait_for_gc(monkeypatch):
    monkeypatch.setattr(TimedDeleter, "take_back", lambda *_: None)
    monkeypatch.setattr(TimedDeleter, "lasting_entries", lambda self, folder: self.storage.entries(folder))


def a_move_is_a_bare_copy_and_delete(monkeypatch):
    def move_shards(self, targets):
        for source, target in targets.items():
            self._copy_if_there(source, target)
            self.storage.delete(source)

    monkeypatch.setattr(TimedDeleter, "move_shards", move_shards)


def an_overdue_process_goes_on_deleting(monkeypatch):
    monkeypatch.setattr(timed_deleter, "SECONDS_TO_DELETE", math.inf)


@pytest.mark.parametrize(
    ("remove_guard", "kinds", "first_seed"),
    [
        (gc_stores_the_head_again_unchanged, ["push", "gc"], 6),
        (a_writer_does_not_wait_for_gc, ["push", "restore", "gc"], 66),
        (a_move_is_a_bare_copy_and_delete, ["push", "restore"], 404),
        (an_overdue_process_goes_on_deleting, ["push", "restore", "gc"], 512),
    ],
)
@pytest.mark.slow
def test_a_storage_without_generations_loses_shards_when_a_guard_is_taken_out(
    remove_guard, kinds, first_seed, monkeypatch, tmp_path
):
    def failure(seed):
        return failure_of(seed, tmp_path, kinds, "objects-copying") or ""

    remove_guard(monkeypatch)
    seed = next(seed for seed in range(first_seed, first_seed + 2000) if "the head is whole" in failure(seed))
    monkeypatch.undo()
    assert failure(seed) == ""
