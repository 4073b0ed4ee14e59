"""`report` writes only where nothing is lost by it."""

import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.places import Folder


def test_no_spec_and_no_file_of_a_dataset_is_written_over(cli, project, tmp_path):
    place = Folder(project.folder / "out")
    project.spec(place).run("a", [1, 2])
    (project.folder / "link.html").symlink_to(place.root / "README.md")
    (project.folder / "broken.yaml").write_text("name: [")
    in_dataset = [*place.files(), "data/train/page.html", "_shardmill/page.html"]
    names = ["spec.yaml", "new.yaml", "rows.py", "link.html", *(f"out/{name}" for name in in_dataset)]
    before = Folder(project.folder).files()
    for name in names:
        assert "such as report.html" in cli.error("report", project.path, "-o", project.folder / name), name
    assert "such as report.html" in cli.error("report", *(project.folder / "broken.yaml", "-o", project.path))
    for output in (project.path, "gs://bucket/page.html"):
        with pytest.raises(ShardmillError, match="Nothing was written"):
            shardmill.Repository(place.location).report(output)
    assert Folder(project.folder).files() == before


@pytest.mark.parametrize("name", ["page.html", "page", "dataset/report.html"])
def test_an_earlier_page_is_replaced(cli, folder, tmp_path, name):
    for partition in ("first", "second"):
        shardmill.push({"id": [1]}, folder.location, partition)
        assert cli("report", folder.location, "-o", tmp_path / name).code == 0
    assert "second" in (tmp_path / name).read_text()
