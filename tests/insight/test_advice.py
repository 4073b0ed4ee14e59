"""Each command that a finding advises ends that finding, and no other."""

import shutil

import pytest

import shardmill
from tests.support.health import advice_in, publish
from tests.support.nights import NIGHTLY, night


def a_short_night(project, places, **keys):
    project.spec(*places, schedule=NIGHTLY, **keys).run(night(1), range(3))
    project.upstream(night(1), range(100))


def a_short_incremental_night(project, places):
    a_short_night(project, places, incremental=True)


def a_long_night(project, places):
    publish(project, 1, rows=1000).upstream(night(1), range(100))


def good_rows_replaced(project, places):
    publish(project, 1, rows=100).run(night(1), [None] * 100)
    project.upstream(night(1), range(100))


def a_missing_night(project, places):
    project.upstream(night(1), range(100))


def a_failed_night(project, places):
    with pytest.raises(shardmill.ShardmillError):
        project.upstream(night(1), range(100), fail_at=0).run(night(1))
    project.upstream()


def a_new_column(project, places):
    project.spec(*places, schedule=NIGHTLY, allow_new_columns=True).run(night(1), {"id": [*range(100)], "x": [1] * 100})


def a_lost(part):
    def lose(project, places):
        publish(project, 1, rows=100)
        shutil.rmtree(places[1].root / part)

    return lose


@pytest.mark.parametrize(
    ("mishap", "verbs"),
    [
        (a_short_night, ["run", "accept"]),
        (a_short_incremental_night, ["run", "accept"]),
        (a_long_night, ["run", "accept"]),
        (good_rows_replaced, ["restore", "run", "accept"]),
        (a_missing_night, ["run", "accept"]),
        (a_failed_night, ["run", "accept"]),
        (a_new_column, ["accept"]),
        *[(a_lost(part), ["sync"]) for part in ("", "data")],
    ],
)
def test_an_advised_command_ends_its_own_finding_and_no_other(cli, project, folder, tmp_path, mishap, verbs):
    places = [folder, folder.another()]
    publish(project.spec(*places, schedule=NIGHTLY), 6, 5, 4, 3, 0, rows=100)
    publish(project, 2, rows=4)  # the finding that must stay
    (other,) = [one for one in shardmill.Repository(project.path).status().attention if night(2) in one.partitions]
    mishap(project, places)
    attention = shardmill.Repository(project.path).status()
    advice = [words for finding, words in advice_in(attention) if finding.partitions != other.partitions]
    assert [words[0] for words in advice] == verbs and len(attention.attention) == 2, str(attention)

    shutil.copytree(tmp_path, saved := tmp_path.with_name(f"{tmp_path.name}-saved"))
    for words in advice:
        result = cli(*words)
        assert result.code == 0, result.err
        (left,) = shardmill.Repository(project.path).status().attention
        assert left.partitions == other.partitions, words
        shutil.rmtree(tmp_path)
        shutil.copytree(saved, tmp_path)


def test_an_acceptance_is_for_one_version_of_one_partition_at_every_destination(cli, project, place, folder):
    replica = folder.another()
    publish(publish(project.spec(place, replica), 5, 4, 3, 2, rows=100), 1, 0, rows=3)
    shards = place.stamps()
    assert cli.json("accept", project.path, "--partition", night(1)) == {"partition": night(1), "rows": 3}
    for target in (project.path, replica.location):
        assert [one.partitions for one in shardmill.Repository(target).status().attention] == [(night(0),)]
    assert place.stamps() == shards and not shardmill.Repository(project.path).tags()
    publish(project, 1, rows=4)
    assert len(shardmill.Repository(project.path).status().attention) == 2


def test_a_day_that_was_never_to_come_can_still_be_published(cli, project, folder):
    publish(project.spec(folder, schedule=NIGHTLY), 2, 0)
    assert "no partition" in cli("accept", project.path, "--partition", night(1)).out
    status = shardmill.Repository(project.path).status()
    assert status.ok and "is absent, and that has been accepted" in status.notes[0].text
    assert shardmill.Repository(publish(project, 1).path).status().notes == ()
    assert "v9" in cli.error("accept", project.path, "--partition", "v9")
