"""A run takes its input only once that is complete."""

import os
import time

from shardmill.inputs.waiting import awaited_input
from shardmill.spec.keys import SourceSettings
from tests.support.projects import ids, write


def test_without_a_marker_the_wait_lasts_until_the_files_have_been_still(place, monkeypatch):
    source = SourceSettings(files=f"{place.location}/{{partition}}/*.csv", wait={"timeout": "6h", "then": "fail"})
    place.put("a/part-1.csv", b"id\n1\n")
    assert awaited_input(source, "b", {}) == f"{place.location}/b/*.csv"
    assert "to stay unchanged for 5m" in awaited_input(source, "a", {})

    later = time.time() + 301
    monkeypatch.setattr(time, "time", lambda: later)
    assert awaited_input(source, "a", {}) is None


def test_a_file_that_arrives_with_an_old_time_is_still_new(tmp_path):
    write(file := tmp_path / "a.csv", "id\n1\n")
    os.utime(file, (0, 0))  # as `rsync -t` leaves it
    source = SourceSettings(files=str(file), wait={"timeout": "6h", "then": "fail", "still_for": "1h"})
    assert "to stay unchanged for 1h" in awaited_input(source, "a", {})


def test_the_command_line_honours_a_marker(cli, project, folder):
    wait = {"timeout": "6h", "then": "skip", "marker": "in/{partition}/_SUCCESS"}
    project.spec(folder, source={"files": "in/{partition}/*.csv", "wait": wait})
    write(project.folder / "in/a/1.csv", "id\n1\n")
    assert "in/a/_SUCCESS is not there" in cli.error("run", project.path, "--partition", "a")
    assert folder.files() == {}

    write(project.folder / "in/a/_SUCCESS", "")
    project.run("a")
    assert ids(folder) == [1]
