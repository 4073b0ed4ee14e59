"""No chunk is made twice without need, and none is dropped without a word."""

import random

import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.projects import GENERATOR, ids

TEN = [[number] for number in range(10)]


def crash(project, place, chunks=4, **keys):
    """Leave all but the last chunk finished."""
    project.spec(place, chunks=chunks, **keys).upstream("p", *TEN, fail_at=chunks - 1)
    with pytest.raises(ShardmillError, match="upstream service is down"):
        project.run("p")
    project.upstream().calls()


def edit_code(project, comment="mended"):
    (project.folder / "rows.py").write_text(f"{GENERATOR}\n# {comment}\n")


def test_more_chunks_leave_the_finished_ones_alone(project, place):
    crash(project, place, chunks=8)
    assert project.spec(place, chunks=10).run("p").warnings == ()
    assert project.calls() == [7, 8, 9] and ids(place) == list(range(10))


@pytest.mark.parametrize(
    ("keys", "options", "made", "warning"),
    [
        ({"code": GENERATOR + "#"}, {}, 4, "3 finished chunks, because of a change to the generator's code. If that"),
        ({"params": {"n": 1}}, {}, 4, "3 finished chunks, because of a change to the params."),
        ({"params": {"n": 1}}, {"keep_finished": True}, 4, "3 finished chunks, because of a change to the params."),
        ({"columns": {"id": "int8"}, "effort": "fast"}, {}, 4, "because of a change to `columns` and `effort`."),
        ({}, {"force": True}, 4, "3 finished chunks, because the run is forced."),
        ({"chunks": 2}, {}, 0, "1 finished chunk, because `chunks` is now lower."),
    ],
)
def test_finished_work_is_not_dropped_without_a_word(project, place, caplog, keys, options, made, warning):
    crash(project, place)
    (said,) = project.spec(place, **{"chunks": 4, **keys}).run("p", **options).warnings
    assert warning in said and said in caplog.text and len(project.calls()) == made


def test_work_that_another_writer_has_overtaken_is_named(project, folder):
    shardmill.push({"id": [98]}, folder.location, "first")  # or the later push would change the default seed
    crash(project, folder)
    shardmill.push({"id": [99]}, folder.location, "p")
    assert "3 finished chunks, because the partition has changed since" in project.run("p", replace=True).warnings[0]


def test_the_user_can_vouch_for_mended_code_even_after_starting_without(cli, project, place):
    crash(project, place)
    edit_code(project)
    with pytest.raises(ShardmillError, match="the upstream service is down"):
        project.upstream(fail_at=1).run("p")
    project.upstream().calls()
    outcome = cli.json("run", project.path, "--partition", "p", "--keep-finished")
    assert project.calls() == [3] and ids(place) == [0, 1, 2, 3] and outcome["warnings"] == []


def test_the_users_word_outlasts_another_crash(project, place):
    crash(project, place)
    edit_code(project)
    with pytest.raises(ShardmillError, match="the upstream service is down"):
        project.upstream(fail_at=3).run("p", keep_finished=True)
    assert project.upstream().run("p").warnings == () and project.calls() == [3, 3]


def test_a_version_stands_for_the_code(project, folder):
    source = {"python": "rows.py:generate", "chunks": 4, "version": 1}
    crash(project, folder, source=source, incremental=True)
    edit_code(project)
    assert project.run("p").warnings == () and project.calls() == [3]
    outcome = project.spec(folder, source=source | {"version": 2}, incremental=True).run("p")
    assert "4 published chunks, because of a change to `source.version`" in outcome.warnings[0]
    assert project.calls() == [0, 1, 2, 3]


def test_force_and_keep_finished_exclude_each_other(project, folder):
    with pytest.raises(ShardmillError, match="cannot both be forced"):
        project.spec(folder).run("p", [1], force=True, keep_finished=True)


def test_an_incremental_run_makes_and_sends_only_what_has_changed(project, gcs, hub):
    halves = {"splits": {"train": 0.5, "test": 0.5}, "split_by": "id"}
    project.items(gcs, hub, per_chunk=2, incremental=True, **halves).files(**{f"f{n}": n for n in range(20)})
    first = project.upstream().run("p")
    project.calls()
    again = project.run("p")
    assert (again.changed, again.snapshot, again.reused_chunks, project.calls()) == (False, first.snapshot, 10, [])

    before = gcs.stamps(), hub.stamps()
    outcome = project.files(f0a=100, f5=50, f13=None).run("p")
    assert project.calls() == [10, 11] and outcome.warnings == ()
    for place, stamps in zip((gcs, hub), before, strict=True):
        sent = {path for path, stamp in place.stamps().items() if stamps.get(path) != stamp}
        assert {int(path.rpartition("/")[2][:5]) for path in sent} == {10, 11}
        assert sorted(place.globbed()) == sorted({*range(20), 50, 100} - {5, 13})
    assert shardmill.Repository(project.path).verify(deep=True).ok


def test_plain_chunks_are_added_and_dropped_as_in_a_clean_run(project, place, folder):
    project.upstream("p", *TEN)
    for chunks, made in [(8, list(range(8))), (10, [8, 9]), (7, [])]:
        outcome = project.spec(place, chunks=chunks, incremental=True).run("p")
        assert project.calls() == made and ids(place) == list(range(chunks))
    assert outcome.snapshot == project.spec(folder.another(), chunks=7, incremental=True).run("p").snapshot


def test_input_files_are_incremental(project, folder):
    def write(name, first):
        (project.folder / f"{name}.csv").write_text("id\n" + "".join(f"{n}\n" for n in range(first, first + 3000)))

    for name, first in {"b": 3000, "c": 6000, "d": 9000}.items():
        write(name, first)
    project.spec(folder, source={"files": "*.csv"}, shard_size="1kB", incremental=True).run("p")
    write("a", 0)
    write("c", 12_000)
    (project.folder / "d.csv").unlink()
    assert project.run("p").reused_chunks == 1
    assert sorted(ids(folder)) == [*range(6000), *range(12_000, 15_000)]


def test_the_same_rows_from_new_code_are_made_once_more_and_not_for_ever(project, folder):
    project.spec(folder, chunks=2).run("p", [1], [2])
    outcome = project.spec(folder, chunks=2, incremental=True).run("p")
    assert "published without `incremental`" in outcome.warnings[0] and not outcome.replaced
    edit_code(project)
    assert "2 published chunks, because of a change to the generator's code" in project.run("p").warnings[0]
    project.calls()
    edit_code(project, "again")
    project.run("p", keep_finished=True)
    assert not project.run("p").changed and project.calls() == []


def test_what_chunks_were_made_from_survives_restore_and_sync(project, place, folder):
    project.items(place, per_chunk=1, incremental=True).files(a=1, b=2).upstream()
    snapshot = project.run("p").snapshot
    repository = shardmill.Repository(place.location)
    repository.drop("p")
    repository.restore(snapshot)
    repository.sync((copy := folder.another()).location)
    project.calls()
    for target in (place, copy):
        assert not project.items(target, per_chunk=1, incremental=True).run("p").changed
    assert project.calls() == []


def test_a_damaged_shard_is_made_again_and_a_new_replica_gets_the_kept_ones(project, folder, remote):
    project.items(folder, per_chunk=1, incremental=True).files(a=1, b=2, c=3).upstream().run("p")
    folder.flip_byte(sorted(folder.shards())[1], 20)
    project.calls()
    project.items(folder, remote, per_chunk=1, incremental=True).run("p")
    assert project.calls() == [1] and ids(folder) == ids(remote) == [1, 2, 3]
    assert shardmill.Repository(project.path).verify(deep=True).ok


def test_a_trial_neither_uses_nor_disturbs_published_chunks(project, folder):
    project.items(folder, per_chunk=1, incremental=True).files(a=1, b=2).upstream().run("p")
    project.calls()
    assert project.run("p", limit=1).rows == 1 and project.calls() == [0]
    assert not project.run("p").changed and project.calls() == []


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_any_history_of_edits_and_crashes_ends_with_the_rows_of_the_files(project, folder, seed):
    choice, files = random.Random(seed), {"first": 0}
    project.files(**files)
    for step in range(1, 13):
        edits = {f"f{choice.randrange(15)}": choice.choice([None, 100 * step + n, 100 * step + n]) for n in range(4)}
        files = {name: value for name, value in (files | edits).items() if value is not None}
        project.items(folder, per_chunk=choice.randint(1, 3), incremental=choice.random() < 0.9).files(**edits)
        try:
            project.upstream(fail_at_item=f"f{choice.randrange(15)}").run("p", replace=True)
        except ShardmillError as error:
            assert "upstream service is down" in str(error)
        else:
            assert sorted(ids(folder)) == sorted(folder.globbed()) == sorted(files.values())
    project.upstream().run("p", replace=True)
    assert sorted(ids(folder)) == sorted(files.values()) and shardmill.Repository(folder.location).verify().ok
