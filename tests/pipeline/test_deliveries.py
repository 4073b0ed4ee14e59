"""What becomes of a drop folder's files when they are sent twice, corrected, corrupt or archived."""

import gzip
import shutil
from contextlib import suppress

import pytest

import shardmill
from shardmill import Repository
from shardmill.errors import CheckError, DataError, RemovalError, ShardmillError, SpecError
from tests.pipeline.test_drop_folders import DAYS, deliver, held
from tests.support.pictures import png
from tests.support.projects import ITEMS_GENERATOR, ids, write

CORRUPT = 'id\n7\n"an open quote\n'
SKIPPING = """
def generate(chunk):
    for item in chunk.items:
        text = item.read_bytes().decode()
        if text == "skip":
            chunk.skip(item, "it says so")
        else:
            yield {"id": [int(text)]}
"""


@pytest.fixture
def drop(project, folder):
    """Return a function that writes the spec with these keys of its source, and gives the project."""

    def spec(incremental=False, **keys):
        items = "items" in keys and {"python": "rows.py:generate"}
        source = (items or {"files": "in/**/*.csv*"}) | keys
        return project.spec(folder, source=source, incremental=incremental)

    return spec


def put(project, path, text):
    write(project.folder / "in" / path, text)
    return project


def move(project, old, new):
    source, target = project.folder / "in" / old, project.folder / "in" / new
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(gzip.compress(source.read_bytes()) if new.endswith(".gz") else source.read_bytes())
    source.unlink()
    return project


def notes(project, kind):
    return [note.text for note in Repository(project.path).status().notes if note.kind == kind]


def outdated(project):
    findings = Repository(project.path).status().attention
    return [name for one in findings if one.kind == "outdated" for name in one.partitions]


@pytest.mark.parametrize("name", ["b.csv", "a.csv.gz", "done/a.csv", "done/other.csv.gz"])
def test_a_table_is_held_under_any_name_and_a_rerun_finds_it(drop, folder, name):
    deliver(project := drop(), a=1).run(DAYS[0])
    assert move(project, "a.csv", name).run(DAYS[1]).rows == 0
    deliver(project, a=2).run(DAYS[2])  # its old path is free again
    project.run(DAYS[0], force=True)
    assert held(folder) == {DAYS[0]: [1], DAYS[1]: [], DAYS[2]: [2]}


def test_a_twin_is_passed_over_and_named_once(drop, folder):
    first = deliver(project := drop(), a=1, **{"a (1)": 1}).run(DAYS[0])
    second, third = deliver(project, b=1).run(DAYS[1]), project.run(DAYS[2])
    assert ids(folder) == [1] and "b.csv" not in str(third.warnings)
    assert "a (1).csv" in first.warnings[0] and f"partition {DAYS[0]} holds already" in second.warnings[0]


@pytest.mark.parametrize(
    "kind", ["gcs", pytest.param("hub", marks=pytest.mark.slow), pytest.param("minio", marks=pytest.mark.s3)]
)
def test_a_remote_table_is_known_when_it_is_moved_or_compressed(project, folder, request, kind):
    remote = request.getfixturevalue(kind)
    shardmill.push({"id": [0]}, remote.location, private=True) if kind == "hub" else None
    project.spec(folder, source={"files": f"{remote.location}/in/**/*.csv*"})
    remote.put("in/a.csv", b"id\n1\n")
    project.run(DAYS[0])
    for day, path in zip(DAYS[1:], ["in/done/b.csv", "in/c.csv.gz"], strict=False):
        remote.put(path, gzip.compress(b"id\n1\n") if path.endswith(".gz") else b"id\n1\n")
        assert project.run(day).rows == 0
    remote.put("in/a.csv", None)
    remote.put("in/d.csv", b"id\n2\n")
    project.run(DAYS[3])
    assert ids(folder) == [1, 2]


@pytest.mark.parametrize(("keep_twins", "rows"), [(False, [1]), (True, [1, 1])])
def test_an_item_in_two_folders_is_refused_until_the_spec_says_what_it_means(drop, folder, keep_twins, rows):
    project = put(drop(items="in/**/*.txt"), "x/a.txt", "1")
    write(project.folder / "rows.py", SKIPPING)
    project.run(DAYS[0])
    with pytest.raises(SpecError, match="y/a.txt has the same name and content as .*x/a.txt.*keep_twins"):
        put(project, "y/a.txt", "1").run(DAYS[1])
    drop(items="in/**/*.txt", keep_twins=keep_twins).run(DAYS[1])
    assert ids(folder) == rows


def test_a_picture_under_another_label_is_a_correction(cli, drop, folder):
    project = drop(files="in", changed_files="correction")
    for shade, path in enumerate(["cat/a.png", "cat/b.png", "dog/c.png"]):
        put(project, path, "")
        (project.folder / "in" / path).write_bytes(png(shade))
    project.run(DAYS[0])
    assert move(project, "cat/b.png", "dog/b.png").run(DAYS[1]).rows == 0
    cli.json("run", project.path, "--missing")
    assert ids(folder, column="label") == [0, 1, 1]


@pytest.mark.parametrize("name", ["b.tmp.csv", "b.csv.tmp", "b.csv.part", "b.csv.crdownload"])
def test_an_unfinished_file_is_left_for_later(drop, folder, name):
    outcome = put(deliver(project := drop(), a=1), name, "id\n2\n").run(DAYS[0])
    assert name in " ".join(outcome.warnings)
    move(project, name, "b.csv").run(DAYS[1])
    assert held(folder) == {DAYS[0]: [1], DAYS[1]: [2]}


@pytest.mark.parametrize(
    ("changed_files", "text", "after_night", "after_rerun"),
    [
        ("refuse", "id\n5\n", None, None),
        ("refuse", "id\n1\n5\n", None, [1, 5]),
        ("correction", "id\n5\n", [1], [5]),
        ("new", "id\n5\n", [1, 5], None),
        ("new", "id\n1\n5\n", [1], [1, 5]),
    ],
)
@pytest.mark.parametrize("incremental", [False, True])
def test_a_changed_file_follows_the_spec(drop, folder, incremental, changed_files, text, after_night, after_rerun):
    deliver(project := drop(incremental, changed_files=changed_files), a=1).run(DAYS[0])
    put(project, "a.csv", text)
    if after_night:
        project.run(DAYS[1])
        assert ids(folder) == after_night and outdated(project) == ([DAYS[0]] if after_rerun else [])
    else:
        with pytest.raises(SpecError, match="a.csv has changed.*`correction` or to `new`"):
            project.run(DAYS[1])
    if after_rerun:
        project.run(DAYS[0])
    else:
        with suppress(SpecError, RemovalError):  # an incremental one may keep what it has
            project.run(DAYS[0])
    assert ids(folder) == (after_rerun or after_night or [1]) and outdated(project) == []


def test_a_file_at_a_path_that_has_been_vacant_is_no_correction(drop, folder):
    deliver(project := drop(changed_files="correction"), a=1, b=2).run(DAYS[0])
    deliver(project, a=None).run(DAYS[1])
    with pytest.raises(SpecError, match="a.csv has changed"):
        deliver(project, a=3).run(DAYS[2])
    move(project, "a.csv", "c.csv").run(DAYS[2])
    assert ids(folder) == [1, 2, 3]


@pytest.mark.parametrize("incremental", [False, True])
def test_a_correction_that_is_archived_before_it_is_taken_ends_by_accept(cli, drop, folder, incremental):
    deliver(project := drop(incremental, changed_files="correction"), a=1).run(DAYS[0])
    deliver(project, a=2).run(DAYS[1])
    deliver(project, a=None, b=3).run(DAYS[2])
    result = cli("run", project.path, "--missing")
    assert result.code and cli.follow(result.out + result.err) == 1
    assert ids(folder) == [1, 3] and outdated(project) == []


def test_a_rerun_leaves_a_late_file_to_the_next_night_unless_it_is_the_latest(drop, folder):
    deliver(project := drop(), a=1).run(DAYS[0])
    deliver(project, b=2).run(DAYS[1])
    assert "Left to the next night" in deliver(project, c=3).run(DAYS[0]).warnings[0]
    project.run(DAYS[1])
    assert held(folder) == {DAYS[0]: [1], DAYS[1]: [2, 3]}


def test_an_incremental_rerun_keeps_the_chunk_of_an_archived_item(drop, folder):
    project = drop(incremental=True, items="in/*.txt", items_per_chunk=1, changed_files="correction")
    write(project.folder / "rows.py", ITEMS_GENERATOR)
    project.upstream().files(a=1, b=2).run(DAYS[0])
    project.calls()
    project.files(a=None, b=20).run(DAYS[0])
    assert sorted(ids(folder)) == [1, 20] and len(project.calls()) == 1


def test_a_corrupt_file_is_named_and_fails_the_night_beyond_the_budget(drop, folder):
    project = put(put(deliver(drop(), a=1), "b.csv", CORRUPT), "c.csv", CORRUPT + "8")
    with pytest.raises(DataError, match="b.csv"):
        project.run(DAYS[0])
    with pytest.raises(CheckError, match=r"2 inputs would be skipped \(.*b.csv.*c.csv\).*allows 1"):
        drop(max_skipped=1).run(DAYS[0])
    assert [name[-5:] for name in drop(max_skipped=0.5).run(DAYS[0]).skipped] == ["b.csv", "c.csv"]
    assert ids(folder) == [1] and "b.csv" in notes(project, "skipped")[0]

    assert project.run(DAYS[1]).rows == 0
    deliver(project, b=2, c=3).run(DAYS[2])
    assert ids(folder) == [1, 2, 3] and notes(project, "skipped") == []


def test_a_generator_skips_an_item_and_its_error_names_the_one_that_it_opened_last(drop, folder):
    project = drop(items="in/*.txt", items_per_chunk=3).files(a=1, b="skip", c="three")
    write(project.folder / "rows.py", SKIPPING)
    with pytest.raises(CheckError, match="b.txt.*`source.max_skipped` is not set.*it says so"):
        project.run(DAYS[0])
    with pytest.raises(ShardmillError, match="c.txt"):
        drop(items="in/*.txt", items_per_chunk=3, max_skipped=1).run(DAYS[0])
    assert len(project.files(c=3).run(DAYS[0]).skipped) == 1 and ids(folder) == [1, 3]


@pytest.mark.parametrize("torn", ['id,word\n1,a\n2,"b', "id,word\n1,a\n2,", "id,word\n1,a\n2", ""])
def test_a_torn_copy_of_a_published_file_costs_no_row(cli, drop, folder, torn):
    project = put(drop(changed_files="correction", max_skipped=5), "a.csv", 'id,word\n1,a\n2,"b c"\n3,d\n')
    put(project, "b.csv", "id,word\n4,e\n5,f\n6,g\n7,h\n").run(DAYS[0])
    put(project, "a.csv", torn).run(DAYS[1])
    cli("run", project.path, "--missing")
    with pytest.raises(ShardmillError, match="a.csv"):
        project.run(DAYS[0])
    assert ids(folder, column="word") == ["a", "b c", "d", "e", "f", "g", "h"]


@pytest.mark.slow
def test_a_month_of_bad_deliveries_needs_nothing_but_run_missing(cli, drop, folder):
    project, expected = drop(changed_files="correction", max_skipped=2), {}

    def send(number, value):
        expected[number] = value
        put(project, f"{number}.csv", f"id,value\n{number},{value}\n")

    for number, day in enumerate(DAYS):
        if number % 7 == 3:  # late: it comes with the next
            put(project, f"empty-{number}.csv", "id,value\n")
        elif number % 5 == 2:
            put(project, f"{number}.csv", f'id,value\n{number},"')
        else:
            send(number, number)
        if number % 7 == 4 or number % 5 == 3:
            send(number - 1, number - 1)
        if number % 4 == 1:
            shutil.copy(project.folder / "in/0.csv", project.folder / f"in/retry {number}.csv")
        if number % 10 == 6:
            send(number - 5, -number)
        project.run(day)
        if outdated(project):
            cli.json("run", project.path, "--missing")
        rows = shardmill.load(folder.location).to_table().to_pydict()
        assert sorted(zip(rows["id"], rows["value"], strict=True)) == sorted(expected.items())
    assert len(expected) == 30 and outdated(project) == []


def test_runs_that_start_together_share_the_files_out(drop, folder):
    from shardmill.pipeline.local import complete

    first = deliver(project := drop(), a=1).planned(DAYS[0])
    assert f"run of partition {DAYS[0]}" in deliver(project, b=2).run(DAYS[1]).warnings[0]
    complete(first)
    assert held(folder) == {DAYS[0]: [1], DAYS[1]: [2]}


def test_a_restore_cannot_bring_back_a_file_that_a_later_night_has_taken(drop, folder):
    before = deliver(project := drop(), a=1, b=2).run(DAYS[0]).snapshot
    deliver(project, b=None).run(DAYS[0], replace=True)
    deliver(project, b=2).run(DAYS[1])
    with pytest.raises(SpecError, match=f"input that partition {DAYS[1]} has taken"):
        Repository(project.path).restore(before, DAYS[0])
    assert ids(folder) == [1, 2]


def test_a_copy_by_a_spec_knows_the_files_of_its_original(drop, folder):
    deliver(project := drop(), a=1).run(DAYS[0])
    project.spec(copy := folder.another(), source={"dataset": folder.location}).run(DAYS[0])
    deliver(project.spec(copy, source={"files": "in/*.csv"}), b=2).run(DAYS[1])
    assert held(copy) == {DAYS[0]: [1], DAYS[1]: [2]}


def test_saved_folders_are_taken_once_however_the_glob_is_narrowed(project, folder):
    import datasets

    def save(name, value):
        datasets.Dataset.from_dict({"id": [value]}).save_to_disk(project.folder / "in" / name)

    save("part_0", 1)
    project.spec(folder, source={"files": "in/part_*/**"}).run(DAYS[0])
    save("part_1", 2)
    project.run(DAYS[1])
    assert project.spec(folder, source={"files": "in/part_1/**"}).run(DAYS[2]).rows == 0
    save("part_1", 3)
    with pytest.raises(SpecError, match=f"has changed since partition {DAYS[1]}"):
        project.spec(folder, source={"files": "in/part_*/**"}).run(DAYS[3])
    assert ids(folder) == [1, 2]


@pytest.mark.slow
def test_with_a_lasting_cache_the_requests_do_not_grow_with_the_datasets_age(project, gcs):
    project.spec(gcs, source={"files": "in/*.csv"})
    repository, counts = Repository(project.path), []
    for number, day in enumerate(DAYS[:12]):
        deliver(project, **{day: number})
        repository.status() if number else None
        gcs.server.requests.clear()
        project.run(day)
        repository.status()
        counts.append(len(gcs.server.requests))
    assert counts[-1] <= counts[7] < 100


def test_a_torn_copy_is_a_finding_wherever_it_lies_and_until_it_has_gone(drop, folder):
    put(project := drop(changed_files="correction"), "a.csv", "id\n11\n22\n33\n").run(DAYS[0])
    put(project, "a.csv", "id\n11\n2").run(DAYS[1])
    move(project, "a.csv", "done/a.csv").run(DAYS[2])
    assert ids(folder) == [11, 22, 33] and outdated(project) == [DAYS[0]]
    deliver(project, **{"done/a": None}).run(DAYS[3])
    assert outdated(project) == []


@pytest.mark.parametrize(("changed_files", "rows"), [("new", [1, 2, 3, 4, 5]), ("correction", [4, 5])])
def test_a_sender_that_never_ends_its_last_line_has_no_torn_files(cli, drop, folder, changed_files, rows):
    put(project := drop(changed_files=changed_files), "latest.csv", "id\n1\n2\n3").run(DAYS[0])
    project.run(DAYS[0])
    put(project, "latest.csv", "id\n4\n5").run(DAYS[1])
    cli.json("run", project.path, "--missing")
    assert ids(folder) == rows


def test_a_torn_picture_does_not_replace_a_whole_one(cli, drop, folder):
    project = put(drop(files="in", changed_files="correction"), "a.png", "")
    for day, data in zip(DAYS, [png(1), png(1)[:30]], strict=False):
        (project.folder / "in/a.png").write_bytes(data)
        project.run(day)
    assert "seems to be torn" in cli.error("run", project.path, "--missing")
    assert [cell["bytes"] for cell in ids(folder, column="image")] == [png(1)]


def test_a_corrected_caption_is_a_correction_and_a_further_column_is_none(cli, drop, folder):
    project = put(drop(files="in", changed_files="correction"), "metadata.csv", "file_name,text\na.png,wrong\n")
    (project.folder / "in/a.png").write_bytes(png(1))
    project.run(DAYS[0])
    for day, cells, due in [(1, "wrong,", []), (2, "other,", DAYS[:1]), (3, "wrong,", [])]:
        put(project, "metadata.csv", f"file_name,text,note\na.png,{cells}\n").run(DAYS[day])
        assert outdated(project) == due
    put(project, "metadata.csv", "file_name,text\na.png,right\n").run(DAYS[4])
    cli.json("run", project.path, "--missing")
    assert ids(folder, column="text") == ["right"] and project.run(DAYS[5]).rows == 0 and outdated(project) == []


def test_a_picture_that_is_copied_to_another_label_and_then_removed_is_a_correction(drop, folder):
    project = drop(files="in", changed_files="correction", keep_twins=False)
    for shade, path in enumerate(["cat/a.png", "cat/b.png", "dog/c.png"]):
        put(project, path, "")
        (project.folder / "in" / path).write_bytes(png(shade))
    project.run(DAYS[0])
    shutil.copy(project.folder / "in/cat/b.png", project.folder / "in/dog")
    assert project.run(DAYS[1]).rows == project.run(DAYS[2]).rows == 0 and outdated(project) == []
    (project.folder / "in/cat/b.png").unlink()
    assert project.run(DAYS[3]).rows == 0 and outdated(project) == [DAYS[0]]


def test_a_correction_that_has_moved_and_is_undone_is_not_taken_for_new(drop, folder):
    before = deliver(project := drop(changed_files="correction"), a=1).run(DAYS[0]).snapshot
    deliver(project, a=2).run(DAYS[0])
    move(project, "a.csv", "done/b.csv").run(DAYS[1])
    Repository(project.path).restore(before, DAYS[0])
    project.run(DAYS[2])
    assert ids(folder) == [1] and outdated(project) == [DAYS[0]]
    Repository(project.path).accept(DAYS[0])
    assert "outdated" not in str(project.run(DAYS[3]).warnings)


def test_a_rotated_log_is_refused_until_the_new_one_has_a_name_of_its_own(cli, drop, folder):
    deliver(project := drop(changed_files="correction"), log=1).run(DAYS[0])
    with pytest.raises(SpecError, match="both seem to be other versions.*a name of its own"):
        put(deliver(project, log=3), "log.1.csv", "id\n1\n2\n").run(DAYS[1])
    move(project, "log.csv", "log.2.csv").run(DAYS[1])
    cli.json("run", project.path, "--missing")
    assert held(folder) == {DAYS[0]: [1, 2], DAYS[1]: [3]}


def test_a_push_knows_that_a_nights_file_has_only_grown(drop, folder):
    deliver(project := drop(), a=1).run(DAYS[0])
    with pytest.raises(SpecError, match="an earlier or shorter version of .*a.csv"):
        shardmill.push(put(project, "a.csv", "id\n1\n2\n").folder / "in/a.csv", folder.location)


def test_a_pulled_copy_knows_the_files_of_a_dropped_partition(project, folder):
    deliver(project.spec(folder, source={"files": "in/*.csv"}), a=1).run(DAYS[0])
    deliver(project, b=2).run(DAYS[1])
    Repository(project.path).drop(DAYS[0])
    for _ in range(2):
        Repository(project.path).pull((copy := type(folder)(project.folder / "copy")).location)
    project.spec(copy, source={"files": "in/*.csv"}).run(DAYS[2])
    assert ids(copy) == [2]
