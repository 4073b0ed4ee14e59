"""Each command that a finding advises ends that finding, and no other."""

import shutil

import pytest

import shardmill
from tests.support.health import advice_in, publish
from tests.support.nights import NIGHTLY, night


def a_short_night(project, places):
    publish(project, 1, rows=3)


def short_nights(project, places):
    for ago in (1, 0):
        project.run(night(ago), range(3), replace=True)
    shardmill.Repository(project.path).gc(0)


def good_rows_replaced(project, places):
    publish(project, 1, rows=100)
    for ago in (1, 0):
        project.run(night(ago), [None] * (100 + ago))


def two_split_rules(project, places):
    publish(project, 1, rows=100).spec(*places, schedule=NIGHTLY, splits={"train": 0.999, "test": 0.001}, split_by="id")
    project.run(night(0), replace=True)


def shards_lost_everywhere(project, places):
    publish(project, 1, rows=100)
    for place in places:
        for path in sorted(place.shards())[-7:]:
            place.put(path, None)


def a_missing_night(project, places):
    project.upstream(night(1), range(1, 101))


def a_failed_night(project, places):
    with pytest.raises(shardmill.ShardmillError):
        project.upstream(night(1), range(1, 101), fail_at=0).run(night(1))
    project.upstream()


def a_new_column(project, places):
    project.spec(*places, schedule=NIGHTLY, allow_new_columns=True).run(night(1), {"id": [*range(100)], "x": [1] * 100})


def a_lost(part, at=1):
    def lose(project, places):
        publish(project, 1, rows=100)
        shutil.rmtree(places[at].root / part)

    return lose


@pytest.mark.parametrize(
    ("mishap", "verb"),
    [
        (a_short_night, "accept"),
        (short_nights, "accept"),
        (good_rows_replaced, "restore"),
        (a_missing_night, "run"),
        (a_failed_night, "run"),
        (a_new_column, "accept"),
        *[(a_lost(part), "sync") for part in ("", "data", "_shardmill")],
        (a_lost("_shardmill", at=0), "sync"),
        (a_lost("_shardmill/log"), "verify"),
    ],
)
@pytest.mark.slow
def test_the_advised_command_ends_its_own_finding_and_no_other(cli, project, folder, mishap, verb):
    places = [folder, folder.another()]
    publish(project.spec(*places, schedule=NIGHTLY), 6, 5, 4, 3, 0, rows=100)
    project.run(night(2), [7] * 100)  # the finding that must stay
    mishap(project, places)
    status = shardmill.Repository(project.path).status()
    (words,) = [words for finding, words in advice_in(status) if finding.partitions != (night(2),)]
    assert words[0] == verb and len(status.attention) == 2, str(status)

    result = cli(*words)
    assert result.code == 0, result.err
    assert [one.partitions for one in shardmill.Repository(project.path).status().attention] == [(night(2),)]


@pytest.mark.parametrize("mishap", [two_split_rules, shards_lost_everywhere])
@pytest.mark.slow
def test_one_command_makes_any_number_of_partitions_again(cli, project, folder, mishap):
    mishap(publish(project.spec(folder, schedule=NIGHTLY), *range(2, 9), 0, rows=100), [folder])
    ((finding, words),) = advice_in(shardmill.Repository(project.path).status())
    assert words.count("--partition") == len(finding.partitions) >= 7 and cli(*words).code == 0
    assert shardmill.Repository(project.path).status().ok


def test_a_range_of_nights_is_run_again_once_the_source_is_mended(cli, project, folder):
    publish(publish(project.spec(folder), 5, 4, 3, rows=100), 2, 1, 0, rows=3)
    for ago in (2, 1, 0):
        project.upstream(night(ago), range(ago, 100))
    made = cli.json("run", project.path, "--first", night(2), "--last", night(0))["runs"]
    assert [run["rows"] for run in made] == [98, 99, 100] and shardmill.Repository(project.path).status().ok


def test_a_dataset_that_has_lost_its_only_records_is_advised_no_repair(folder):
    shardmill.push({"id": [1]}, folder.location)
    shutil.rmtree(folder.root / "_shardmill")
    (finding,) = shardmill.Repository(folder.location).status().attention
    assert finding.commands == () and "`push` the shards in its data/ to a new place" in finding.text


def test_an_acceptance_is_for_one_version_of_one_partition_at_every_destination(cli, project, place, folder):
    replica = folder.another()
    publish(publish(project.spec(place, replica), 5, 4, 3, 2, rows=100), 1, 0, rows=3)
    shards = place.stamps()
    accepted = cli.json("accept", project.path, "--partition", night(1))
    assert (accepted["partition"], accepted["rows"]) == (night(1), 3) and "it has 3 rows" in accepted["findings"][0]
    for target in (project.path, replica.location):
        assert [one.partitions for one in shardmill.Repository(target).status().attention] == [(night(0),)]
    assert place.stamps() == shards and not shardmill.Repository(project.path).tags()
    publish(project, 1, rows=4)
    assert [one.partitions for one in shardmill.Repository(project.path).status().attention] == [(night(1), night(0))]


def test_a_day_that_was_never_to_come_can_still_be_published(cli, project, folder):
    publish(project.spec(folder, schedule=NIGHTLY), 2, 0)
    assert "no partition" in cli("accept", project.path, "--partition", night(1)).out
    status = shardmill.Repository(project.path).status()
    assert status.ok and "is absent, and that has been accepted" in status.notes[0].text
    assert shardmill.Repository(publish(project, 1).path).status().notes == ()
    assert "v9" in cli.error("accept", project.path, "--partition", "v9")
