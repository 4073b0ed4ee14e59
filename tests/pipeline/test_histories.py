"""A few seeded histories of a user with a drop folder. `make soak` runs many."""

import pytest

from shardmill.pipeline import absent_inputs
from shardmill.provenance.recognition import Recognition
from shardmill.repo import guards
from shardmill.repo.ledgers import Ledger
from tests.histories.__main__ import fault_of


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_no_row_is_doubled_lost_or_stale_unnoticed(seed):
    assert fault_of(seed) is None


def a_file_is_known_only_at_its_path(monkeypatch):
    monkeypatch.setattr(Recognition, "_at_new_place", lambda *_: None)
    monkeypatch.setattr(Recognition, "_changed", lambda *_: None)


def a_rerun_forgets_what_is_archived(monkeypatch):
    monkeypatch.setattr(absent_inputs, "_check_none_lost", lambda *_: None)


def a_commit_takes_any_input(monkeypatch):
    monkeypatch.setattr(guards.InputsHeldOnce, "check", lambda *_: None)
    monkeypatch.setattr("shardmill.pipeline.spec_plan.inputs_of_live_plans", lambda *_, **__: {})
    monkeypatch.setattr("shardmill.pipeline.planning._check_inputs_are_free", lambda *_: None)


def nobody_hears_of_a_correction(monkeypatch):
    monkeypatch.setattr(Ledger, "corrections", lambda _: [])


@pytest.mark.parametrize(
    ("remove_guard", "fault"),
    [
        (a_file_is_known_only_at_its_path, "AssertionError: doubled"),
        (a_rerun_forgets_what_is_archived, "is lost"),
        (a_commit_takes_any_input, "AssertionError: doubled"),
        (nobody_hears_of_a_correction, "healthy, though"),
    ],
)
@pytest.mark.slow
def test_the_histories_notice_when_a_guard_is_taken_out(remove_guard, fault, monkeypatch):
    remove_guard(monkeypatch)
    seed = next(seed for seed in range(200) if fault in (fault_of(seed) or ""))
    monkeypatch.undo()
    assert fault_of(seed) is None
