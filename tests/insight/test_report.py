"""The page and its charts."""

import json
import re
from datetime import datetime, timedelta

import pytest

import shardmill
from shardmill.insight.pages.charts import axis_of, chart
from shardmill.runtime.units import human_count
from tests.support.health import Page, publish
from tests.support.nights import night
from tests.support.places import store_partitions


def test_the_page_is_self_contained_and_users_text_stays_text(cli, project, gcs, hub, tmp_path):
    hostile = '<img src=x onerror="alert(1)">`<b>`'
    project.spec(gcs, hub, allow_new_columns=True, columns={"x": {"keep_bits": 4}})
    project.run("2026-01-01", {"x": [0.1]})
    project.run("2026-01-03", {"x": [0.3], hostile: [1]})
    cli.json("tag", project.path, "v1")
    page = Page(project.path, tmp_path / "report.html")
    assert hostile in page.text
    assert not {"img", "b", "script", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("rect") >= 4 and page.text.count("verified") == 2
    assert "rounded, by up to" in page.text and "tag  v1 on" in page.text


def test_a_chart_has_a_real_time_axis_and_true_labels():
    rows = {"2026-01-01": 12_000_000, "2026-01-02": 1, "2026-01-10": 6_000_000}
    drawn = chart("Rows", axis_of(rows), rows, {}, str, human_count)
    assert [tick.label for tick in drawn.y_ticks] == ["0", "5M", "10M", "15M"]
    assert [(round(bar.slot.left), round(bar.height)) for bar in drawn.bars] == [(1, 80), (11, 0), (91, 40)]
    ticks = {"2026-01-01": 5, "Jan 3": 25, "Jan 5": 45, "Jan 7": 65, "2026-01-10": 95}
    assert [(tick.label, tick.position) for tick in drawn.x_ticks] == list(ticks.items())


@pytest.mark.parametrize("pattern", ["%Y-%m-%dT%H", "%Y-%m-%d", "%Y-%m"])
def test_every_span_of_time_gets_a_few_labels(pattern):
    start = datetime(2026, 1, 30, 23)
    for hours in [0, *(round(1.3**power) for power in range(60))]:
        ticks = axis_of({f"{moment:{pattern}}" for moment in (start, start + timedelta(hours=hours))}).ticks
        assert 1 <= len(ticks) <= 8 and all(0 <= tick.position <= 100 for tick in ticks), hours


@pytest.mark.slow
def test_the_page_of_a_thousand_partitions_is_small(folder, tmp_path):
    store_partitions(folder, [{"id": [ago]} for ago in range(1000)], [night(ago) for ago in range(1000)])
    page = Page(folder.location, file := tmp_path / "report.html")
    assert page.tags.count("rect") == 2000 and file.stat().st_size < 300_000
    assert json.loads(page.status.model_dump_json())["partitions"] == 1000


def test_a_broken_spec_gives_a_page_that_says_so(cli, project, folder, tmp_path):
    publish(project.spec(folder, description="Walks <i>by</i> day"), 0)
    page = Page(project.path, file := tmp_path / "page.html")
    assert "Healthy" in page.text and "Walks <i>by</i> day" in page.text
    project.spec(folder, mode="quick")
    assert "mode: expected" in cli.error("report", project.path, "-o", file)
    assert "could not be checked" in file.read_text() and "mode: expected" in file.read_text()
    assert "Healthy" not in file.read_text()


def test_only_advised_commands_are_set_as_code(folder, tmp_path):
    name = "a`shardmill drop everything`b"
    for ago in range(5):
        shardmill.push(
            {"id": range(20 * ago, 20 * ago + 20), name: [None if not ago else 1.5] * 19 + [2.5]},
            folder.location,
            night(ago),
        )
    page = Page(folder.location, tmp_path / "page.html")
    (finding,) = page.status.attention
    assert finding.commands == (f"shardmill accept {folder.location} --partition {night(0)}",)
    assert f'column "{name}" has 19 nulls' in page.text and page.tags.count("code") == 1


def test_empty_damaged_and_undated_partitions_are_visible(project, folder, tmp_path):
    publish(project.spec(folder, checks={"min_rows": 0}), 3, 2)
    project.run(night(1), [])
    for name in ("v10", "v9"):
        project.run(name, range(10))
    folder.put(min(folder.shards()), None)
    Page(project.path, file := tmp_path / "page.html")
    bars = {
        title.split(":")[0]: style
        for style, title in re.findall(r'<rect class="(\w+)"[^>]*><title>([^<]*)', file.read_text())
    }
    assert bars == {night(3): "damaged", night(2): "plain", night(1): "empty", "v9": "plain", "v10": "plain"}
    assert list(bars)[-2:] == ["v9", "v10"]
