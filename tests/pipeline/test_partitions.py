"""How runs name their partitions, and what is done about a name or a schedule that would double or lose rows."""

from datetime import UTC, datetime, timedelta

import pytest

import shardmill
from shardmill.errors import GeneratorError, SpecError
from shardmill.pipeline.local import complete
from shardmill.spec import load_spec
from shardmill.spec.loading import load_folder
from shardmill.spec.schedules import due_partitions
from tests.support.projects import Project, ids

NIGHTLY = "0 2 * * *"


@pytest.mark.parametrize(
    ("keys", "partition"),
    [
        ({}, "2026-03-01"),
        ({"partition_by": "hour"}, "2026-03-01T03"),
        ({"partition_by": "hour", "timezone": "America/New_York"}, "2026-02-28T22"),
        ({"partition_by": "hour", "day_offset": -1}, "2026-02-28T03"),
        ({"partition_by": "month"}, "2026-03"),
        ({"partition_by": "month", "day_offset": -1}, "2026-02"),
    ],
)
def test_a_run_is_named_after_its_period(project, folder, keys, partition):
    spec = load_spec(project.spec(folder, **keys).path)
    assert spec.partition(None, datetime(2026, 3, 1, 3, 30, tzinfo=UTC)) == partition


@pytest.mark.parametrize("day", [datetime(2026, 3, 7, tzinfo=UTC), datetime(2026, 10, 31, tzinfo=UTC)])
@pytest.mark.parametrize("offset", [0, -1])
def test_every_hour_has_a_partition_of_its_own_when_the_clocks_change(project, folder, day, offset):
    keys = {"schedule": "0 * * * *", "partition_by": "hour", "timezone": "America/New_York", "day_offset": offset}
    spec = load_spec(project.spec(folder, **keys).path)
    names = [spec.partition(None, day + timedelta(hours=hour)) for hour in range(96)]
    assert names == sorted(set(names))
    assert due_partitions(spec, names[0], day + timedelta(hours=95.5)) == names


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"schedule": "@hourly"}, "set `partition_by: hour`"),
        ({"schedule": "0 2,14 * * 1"}, "set `partition_by: hour`"),
        ({"schedule": "@hourly", "partition_by": "day"}, "set `partition_by: hour`"),
        ({"schedule": "0 0 1,31 * *", "partition_by": "month"}, "set `partition_by: day`"),
        ({"schedule": "@monthly", "partition_by": "month", "day_offset": -30}, "set `partition_by: day`"),
        ({"schedule": "*/30 * * * *", "partition_by": "hour"}, "run at most once an hour"),
    ],
)
def test_a_schedule_that_fires_twice_in_a_partition_is_refused_unless_it_refreshes(project, folder, keys, advice):
    with pytest.raises(SpecError, match=f"{advice}. If replacing is meant, set `refresh: true`"):
        project.spec(folder, **keys).run("2026-01-05", [1])
    assert folder.files() == {}
    project.spec(folder, refresh=True, **keys).run("2026-01-05")
    assert ids(folder) == [1]


@pytest.mark.parametrize(
    "keys",
    [
        {"schedule": "@hourly", "partition_by": "hour", "timezone": "America/New_York"},
        {"schedule": "@monthly", "partition_by": "month", "day_offset": -1},
        {"schedule": NIGHTLY},
        {"schedule": "0 2 30 2 *"},
    ],
)
def test_a_schedule_that_fires_once_in_a_partition_needs_no_key(project, folder, keys):
    assert project.spec(folder, **keys).run("v1", [1]).warnings == ()


@pytest.mark.parametrize(
    "other",
    [
        "2026-1-5",
        "20260105",
        "2026_01_05",
        "2026.01.05",
        "05-01-2026",
        "26-01-05",
        "2026-01",
        "2026-01-05T03",
        "2026010503",
    ],
)
def test_a_name_for_a_time_that_a_partition_covers_is_refused(cli, project, folder, other):
    project.spec(folder).run("2026-01-05", [1])
    copy = folder.another()
    shardmill.push({"id": [2]}, copy.location, other)
    files = folder.files()
    for write_other in (
        lambda: project.run(other, [2]),
        lambda: shardmill.push({"id": [2]}, folder.location, other),
        lambda: shardmill.Repository(copy.location).sync(folder.location),
    ):
        with pytest.raises(SpecError, match="covers the same time as partition 2026-01-05") as refusal:
            write_other()
    assert folder.files() == files

    cli.follow(str(refusal.value))
    project.run(other)
    assert ids(folder) == [2]


@pytest.mark.parametrize(
    ("partition", "warns"),
    [
        *((name, True) for name in ("2026-1-6", "2026-02-30", "20226-01-06")),
        *((name, False) for name in ("2026-01-06", "2026-01", "v1", "1.2.3", "2026", "2026-01-06-extra")),
    ],
)
def test_any_other_mistyped_date_draws_a_warning(project, folder, partition, warns):
    outcome = project.spec(folder, schedule=NIGHTLY).run(partition, [1])
    assert ["looks like a mistyped date" in warning for warning in outcome.warnings] == [True] * warns


def test_the_nightly_run_does_not_double_a_mistyped_day_and_its_advice_works(cli, project, folder):
    project.spec(folder, schedule=NIGHTLY).run("2026-1-5", [1])
    project.run("2026-1-5", [2])  # a name that is there already can always be run again
    project.upstream("2026-01-05", [2])
    assert cli.follow(cli.error("run", project.path, "--partition", "2026-01-05")) == 1
    project.run("2026-01-05")
    assert ids(folder) == [2]


def test_names_that_only_look_alike_are_not_refused(project, folder):
    names = [
        "05-02-2026",
        "02-05-2026",
        "2026-01-05",
        "2026-01-05-2",
        "2025-12",
        "20260106",
        "1000-2000",
        "1000-2000-1",
    ]
    assert [project.spec(folder).run(name, [1]).warnings for name in names] == [()] * len(names)


def test_of_two_runs_for_one_time_under_two_names_the_first_to_publish_wins(project, folder):
    run = project.spec(folder).upstream("2026-01", [1]).planned("2026-01")
    project.run("2026-01-05", [2])
    with pytest.raises(SpecError, match="covers the same time"):
        complete(run)
    assert ids(folder) == [2]


def test_after_excludes_a_schedule_and_a_circle(tmp_path):
    links = {"a": "b", "b": "a", "c": "c", "d": "a", "e": "elsewhere"}
    for name, after in links.items():
        text = f"{{name: {name}, after: {after}, source: {{python: 'x.py:y'}}, destinations: {{to: {name}}}}}"
        (tmp_path / f"{name}.yaml").write_text(text)
    (tmp_path / "f.yaml").write_text(text.replace("name: e", "name: f, schedule: '@daily'"))
    found = load_folder(tmp_path)
    assert list(found.specs) == ["d", "e"]
    assert "either on a `schedule` or `after`" in found.problems[0]
    assert ["would never end" in problem for problem in found.problems[1:]] == [True] * 3


def test_a_generators_error_is_one_line_with_its_own_innermost_line(project, folder):
    (project.folder / "helper.py").write_text("import json\n\ndef parse(text):\n    return json.loads(text)\n")
    project.spec(folder, code="import helper\ndef generate(chunk):\n    yield helper.parse('{')\n")
    with pytest.raises(GeneratorError, match=r"^chunk 0: the generator raised JSONDecodeError: .*helper.py, line 4\)$"):
        project.run("a")


def test_one_of_anything_is_singular(cli, project, folder, tmp_path):
    messages = []
    project.spec(folder).run("a", [1], progress=lambda event: messages.append(event.message))
    repository = shardmill.Repository(folder.location, progress=lambda event: messages.append(event.message))
    messages += map(str, [repository.status(), repository.verify(), repository.pull(tmp_path / "pulled")])
    text = "\n".join([*messages, cli("inspect", folder.location).out])
    assert not [noun for noun in ("shards", "rows", "files", "chunks", "partitions") if f" 1 {noun}" in text]
    assert "Chunk 0" not in text


def test_a_spec_can_be_loaded_in_place_of_its_primary(tmp_path, folder):
    project = Project(tmp_path / "other").spec(folder, folder.another())
    project.run("a", [1, 2])
    assert shardmill.load(project.path).to_table()["id"].to_pylist() == [1, 2]


def test_two_specs_with_one_name_are_both_named_and_neither_is_taken(tmp_path):
    for file, name in {"a.yaml": "same", "b.yml": "same", "c.yaml": "other"}.items():
        (tmp_path / file).write_text(f"{{name: {name}, source: {{python: 'x.py:y'}}, destinations: {{to: out}}}}")
    found = load_folder(tmp_path)
    (problem,) = found.problems
    assert list(found.specs) == ["other"] and "a.yaml" in problem and "b.yml" in problem
