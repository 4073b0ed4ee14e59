"""What is unusual in stored nights, and what accepting it covers and teaches."""

import datetime as dt

import numpy as np
import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.locations import Location
from shardmill.pipeline.last_publish import LastPublish, remember_publish
from tests.support.health import Page
from tests.support.places import store_partitions

DAYS = [str(dt.date(2026, 1, 5) + dt.timedelta(number)) for number in range(70)]  # from a Monday


def rows(number, count=200, nan=False):
    random = np.random.default_rng(number)
    return {
        "x": random.normal(size=count) * (np.nan if nan else 1),
        "code": random.choice(["DE", "FR"], count).tolist(),
    }


def store(folder, nights):
    """Only the last is pushed, which also writes the card."""
    store_partitions(folder, nights[:-1], DAYS[: len(nights) - 1])
    return more(folder, len(nights) - 1, nights[-1])


def more(folder, first, *nights):
    for name, night in zip(DAYS[first:], nights, strict=False):
        shardmill.push(night, folder.location, name)
    return shardmill.Repository(folder.location)


def found(repository):
    """The first and the last night of each finding, by their numbers, and its columns."""
    attention = repository.status().attention
    return [(DAYS.index(one.partitions[0]), DAYS.index(one.partitions[-1]), *one.columns) for one in attention]


def test_thirty_nights_of_nan_from_the_third_on_are_one_finding_with_one_command(cli, folder):
    repository = store(folder, [rows(number, nan=number >= 2) for number in range(32)])
    (finding,) = repository.status().attention
    assert finding.commands == (f"shardmill accept {folder.location} --first {DAYS[2]} --last {DAYS[31]}",)
    assert finding.text.startswith(
        f'30 partitions from {DAYS[2]} to {DAYS[31]} are unusual. In the first, column "x" has 200 NaNs'
    )
    cli.follow(finding.text)
    assert repository.status().ok and len(repository.status().notes) == 1
    assert more(folder, 32, rows(32, nan=True)).status().ok


def test_a_bad_first_night_is_the_finding_and_hides_no_later_one(folder):
    assert found(store(folder, [rows(number, nan=number in (0, 12)) for number in range(14)])) == [
        (12, 12, "x"),
        (0, 0, "x"),
    ]


@pytest.mark.parametrize("sound_nights", [0, 2])
def test_one_accepted_night_does_not_make_its_like_usual(folder, sound_nights):
    store(folder, [rows(number, nan=number == 8) for number in range(9)]).accept(DAYS[8])
    first = 9 + sound_nights
    nights = [rows(number, nan=number >= first) for number in range(9, first + 4)]
    assert found(more(folder, 9, *nights)) == [(first, first + 3, "x")]


def test_after_an_accepted_outage_the_old_usual_still_holds(folder):
    repository = store(folder, [rows(number, 200 if number < 8 else 20) for number in range(11)])
    repository.accept(first=DAYS[8], last=DAYS[10])
    assert found(more(folder, 11, rows(11, 20), rows(12), rows(13), rows(14, 20))) == [(14, 14)]


def test_three_accepted_weekends_teach_a_rhythm_that_has_begun_late(folder):
    def night(number):
        return rows(number, 40 if number > 14 and number % 7 >= 5 else 200)

    repository = store(folder, list(map(night, range(36))))
    assert found(repository) == [(19, 34)]
    repository.accept(first=DAYS[19], last=DAYS[34])
    assert more(folder, 36, *map(night, range(36, 43))).status().ok


def test_an_acceptance_covers_only_what_its_finding_said(cli, folder):
    repository = store(
        folder, [rows(number, 20 if number == 10 else 200, nan=8 <= number < 13) for number in range(14)]
    )
    holiday, nans = repository.status().attention
    for _ in range(2):
        cli.follow(holiday.text)
        assert found(repository) == [(8, 12, "x")]
    shardmill.push(rows(10, 21, nan=True), folder.location, DAYS[10], replace=True)
    for _ in range(2):
        cli.follow(nans.text)
        assert found(repository) == [(10, 10)]


def test_a_holiday_is_said_to_have_nans_too_and_accepting_it_hides_no_later_ones(folder):
    repository = store(folder, [*map(rows, range(8)), rows(8, 20, nan=True)])
    (said,) = repository.accept(DAYS[8]).findings
    assert "it has 20 rows" in said and '"x" has 20 NaNs' in said
    assert found(more(folder, 9, rows(9), rows(10, nan=True))) == [(10, 10, "x")]


def test_accepting_a_sound_night_covers_nothing_and_a_renamed_column_stays_accepted(folder):
    repository = store(folder, [rows(number, nan=number == 3) for number in range(5)])
    commits = len(repository.log())
    assert "nothing to accept" in str(repository.accept(DAYS[1])) and len(repository.log()) == commits
    repository.accept(first=DAYS[0])
    repository.alter(rename={"x": "y"})
    assert repository.status().ok and '"y" has 200 NaNs' in repository.status().notes[0].text
    with pytest.raises(ShardmillError, match="that range has no partition"):
        repository.accept(first="2030-01-01", last="2030-01-09")


def test_text_of_one_length_that_turns_constant_is_found(folder):
    assert found(store(folder, [*map(rows, range(4)), rows(4) | {"code": ["DE"] * 200}])) == [(4, 4, "code")]


@pytest.mark.parametrize("splits", [{"train": 1}, {"train": 0.8, "test": 0.2}])
def test_the_same_rows_night_after_night_are_found_however_they_are_split(project, folder, splits):
    project.spec(folder, splits=splits)
    for name in DAYS[:4]:
        project.run(name, {"x": rows(0)["x"].tolist()})
    repository = shardmill.Repository(project.path)
    assert found(repository) == [(1, 3)] and f"the very same rows as {DAYS[0]}" in str(repository.status())


def test_rows_that_differ_only_in_codes_of_one_length_are_no_repeats(project, folder):
    project.spec(folder, splits={"train": 0.8, "test": 0.2})
    for number, name in enumerate(DAYS[:4]):
        project.run(name, {"id": [*range(200)], "code": rows(number)["code"]})
    assert shardmill.Repository(project.path).status().ok


def test_a_declared_split_that_never_gets_a_row_is_found(project, folder):
    project.spec(folder, splits={"train": 0.9, "test": 0.1}, split_by="shop")
    for number, name in enumerate(DAYS[:28]):
        project.run(name, {"shop": ["a"] * 10, "x": rows(number, 10)["x"].tolist()})
    repository = shardmill.Repository(folder.location)
    assert found(repository) == [(0, 27)] and "has no rows, though it should get" in str(repository.status())


def test_a_dataset_that_airflow_knew_to_be_larger_is_not_started_anew_unasked(project, folder):
    project.spec(folder, schedule="0 2 * * *").upstream(DAYS[0], [1])
    remember_publish(Location.parse(folder.location), LastPublish(partition=DAYS[13], rows=9, partitions=14))
    (finding,) = shardmill.Repository(project.path).status().attention
    assert "holds nothing, but had 14 partitions" in finding.text and not finding.commands
    with pytest.raises(ShardmillError, match="To start it anew, run with --replace"):
        project.run(DAYS[0])
    assert project.run(DAYS[0], replace=True).rows == project.run(DAYS[1], [2]).rows == 1


def test_last_added_is_last_nights_whatever_was_repaired_since(folder, tmp_path):
    store(folder, [rows(number, 200 + number) for number in range(3)])
    shardmill.push(rows(9, 300), folder.location, DAYS[0], replace=True)
    assert f"Last added, in {DAYS[2]}+202" in Page(folder.location, tmp_path / "page.html").text


def test_odd_names_leave_a_finding_on_one_line_and_sound_columns_are_folded(folder, tmp_path):
    name = "a\n\x1b[2J\u202e" + "b" * 5000
    nights = [
        {f"c{n}": rows(number * 50 + n)["x"] for n in range(30)} | {name: rows(number, nan=number == 3)["x"]}
        for number in range(4)
    ]
    (finding,) = store(folder, nights).status().attention
    assert finding.columns == (name,) and finding.text.isprintable() and len(finding.text) < 600
    page = Page(folder.location, tmp_path / "page.html")
    assert "30 sound columns" in page.text and "\u202e" not in page.text and "b" * 100 not in page.text


def test_a_finding_tells_of_a_night_that_is_far_worse_than_its_first(folder):
    nights = [rows(number) for number in range(17)]
    for number in range(12, 17):
        nights[number]["x"][: 200 if number == 14 else 10] = np.nan
    (finding,) = store(folder, nights).status().attention
    assert finding.fact == (
        f'5 partitions from {DAYS[12]} to {DAYS[16]} are unusual. In the first, column "x" has 10 NaNs in 200 rows, '
        f'where 0 would be usual; on {DAYS[14]}, column "x" has 200 NaNs in 200 rows, where 0 would be usual.'
    )


def test_a_repeat_is_found_on_the_night_after_an_alter(folder):
    more(folder, 0, *map(rows, range(4))).alter(rename={"x": "z"})
    nights = [{"z": night["x"], "code": night["code"]} for night in (rows(3), rows(5))]
    assert found(more(folder, 4, *nights)) == [(4, 4)]


def test_a_broken_split_is_not_hidden_by_a_larger_one(folder):
    for number in range(6):
        shardmill.push(rows(number, 2000), folder.location, DAYS[number])
        test = rows(100 + number, 80) | ({"x": np.zeros(80)} if number == 5 else {})
        shardmill.push(test, folder.location, DAYS[number], split="test")
    repository = shardmill.Repository(folder.location)
    (finding,) = repository.status().attention
    assert f'{DAYS[5]} is unusual: in split test, column "x" is 0 throughout' in finding.text
    repository.accept(DAYS[5])
    assert repository.status().ok


def test_a_column_is_not_hidden_by_a_field_of_its_name(folder):
    def night(number):
        return {"a.b": rows(number)["x"] * (number != 8), "a": [{"b": one} for one in rows(50 + number)["x"]]}

    assert found(store(folder, list(map(night, range(9))))) == [(8, 8, "a.b")]


def test_rows_that_were_deleted_are_not_missed(folder):
    repository = more(folder, 0, *(rows(number) | {"id": np.arange(200) + 200 * number} for number in range(5)))
    repository.delete("id", list(range(800, 980)))
    assert found(repository) == []


def test_the_rerun_of_a_night_with_too_many_rows_is_advised_with_replace(cli, project, folder):
    more(folder, 0, *map(rows, range(4)))
    project.spec(folder)
    project.run(DAYS[4], {name: list(values) for name, values in rows(4, 2000).items()})
    (finding,) = shardmill.Repository(project.path).status().attention
    assert "run it again, with --replace." in finding.text
    project.run(DAYS[4], {name: list(values) for name, values in rows(4).items()}, replace=True)
    assert shardmill.Repository(project.path).status().ok


def test_a_short_night_is_found_where_all_earlier_ones_were_the_same(folder):
    assert found(more(folder, 0, *[rows(0)] * 4, rows(1, 30))) == [(4, 4), (1, 3)]
