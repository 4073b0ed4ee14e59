"""Whether partitions are what their spec would make now, and making them so."""

import pytest

import shardmill
from shardmill import Repository
from tests.pipeline.test_drop_folders import DAYS, deliver
from tests.support.projects import ids, write

CODE = (
    "import helper\ndef generate(chunk): yield {'id': [int(chunk.partition[-2:]) * helper.SCALE + chunk.params['add']]}"
)


def stale(project):
    return [(note.partitions, note.text) for note in Repository(project.path).status().notes if note.kind == "stale"]


@pytest.fixture
def three_nights(project, folder):
    write(project.folder / "helper.py", "SCALE = 1")
    project.spec(folder, code=CODE, params={"add": 0})
    for day in DAYS[:3]:
        project.run(day)
    assert stale(project) == []
    return project


@pytest.mark.parametrize(
    ("helper", "keys", "reason", "rows"),
    [
        ("SCALE = 10", {}, "the generator's code", [10, 20, 30]),
        ("SCALE = 1", {"params": {"add": 5}}, "the params", [6, 7, 8]),
        ("SCALE = 1", {"columns": {"id": "int64"}}, "`columns`", [1, 2, 3]),
    ],
)
def test_a_change_makes_partitions_stale_until_they_are_made_again(
    cli, three_nights, folder, helper, keys, reason, rows
):
    write(three_nights.folder / "helper.py", helper)
    three_nights.spec(folder, **{"params": {"add": 0}, **keys})
    ((partitions, text),) = stale(three_nights)
    assert partitions == tuple(DAYS[:3]) and f"a change to {reason}." in text
    assert Repository(three_nights.path).status().ok
    assert cli.follow(text) == 1 and ids(folder) == rows and stale(three_nights) == []


def test_what_only_shapes_the_files_and_one_runs_params_make_nothing_stale(three_nights, folder):
    three_nights.spec(folder, params={"add": 0}, effort="fast", shard_size="1MB").run(DAYS[3], params={"add": 1})
    assert stale(three_nights) == []


def test_a_range_or_accept_leaves_a_partition_and_accept_holds_until_the_next_change(cli, three_nights, folder):
    write(three_nights.folder / "helper.py", "SCALE = 10")
    Repository(three_nights.path).accept(DAYS[0])
    cli.json("run", three_nights.path, "--stale", "--last", DAYS[1])
    assert ids(folder) == [1, 20, 3] and stale(three_nights)[0][0] == (DAYS[2],)
    write(three_nights.folder / "helper.py", "SCALE = 100")
    assert stale(three_nights)[0][0] == tuple(DAYS[:3])


def test_a_correction_reaches_the_end_of_a_chain_link_by_link(cli, project, folder):
    project.spec(folder, source={"files": "in/*.csv", "changed_files": "correction"})
    specs = [project.path]
    for name in ("second", "third"):
        write(
            spec := project.folder / f"{name}.yaml",
            f"name: {name}\nsource: {{dataset: {specs[-1].name}}}\ndestinations: {{main: {name}}}",
        )
        specs.append(spec)
    for day, value in zip(DAYS, [1, 2], strict=False):
        deliver(project, a=value)
        for spec in specs:
            shardmill.run(spec, day)

    for due in specs:
        (finding,) = Repository(specs[-1]).status().attention
        assert f"shardmill run {due} " in finding.text and cli.follow(finding.text) == 1
    assert Repository(specs[-1]).status().ok and shardmill.load(specs[-1]).to_table()["id"].to_pylist() == [2]


def test_another_way_to_read_the_files_makes_their_partitions_stale(project, folder):
    deliver(project.spec(folder, source={"files": "in/*.csv"}), a=1).run(DAYS[0])
    project.spec(folder, source={"files": "in/*.csv", "null_markers": ["1"]})
    assert "the way in which the input is read" in stale(project)[0][1]
