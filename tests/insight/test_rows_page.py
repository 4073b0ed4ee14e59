"""`show --html`."""

import base64
import html
import io
import re

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardmill
from tests.support.health import Page
from tests.support.pictures import png, wav

NIGHTS = ["2026-01-05", "2026-01-06", "2026-01-07"]


@pytest.fixture
def show(cli, tmp_path):
    def page(location, *options):
        file = tmp_path / "rows.html"
        assert cli.json("show", location, "--html", file, *options) == {"file": str(file)}
        return file.read_text()

    return page


def cells(page, name):
    return re.findall(rf"<dt>{re.escape(name)}</dt><dd>(.*?)</dd>", page, re.DOTALL)


def embedded(cell):
    return base64.b64decode(re.search(r'src="data:[^,]*,([^"]*)"', cell)[1])


def pixels(cell):
    return np.asarray(Image.open(io.BytesIO(embedded(cell))).convert("RGB"))


def test_last_night_stands_beside_the_night_before_whatever_was_published_last(folder, show, cli):
    for name in reversed(NIGHTS):
        shardmill.push({"word": [name] * 50}, folder.location, name)
    assert cells(show(folder.location), "word") == [NIGHTS[1]] * 5 + [NIGHTS[2]] * 5
    assert cells(show(folder.location, "--partition", NIGHTS[1], "--rows", "1"), "word") == NIGHTS[:2]
    assert cli.json("show", folder.location, "--partition", NIGHTS[1], "--rows", "1")["rows"] == [{"word": NIGHTS[1]}]
    assert "Did you mean" in cli.error(
        "show", folder.location, "--html", folder.root.parent / "a.html", "--partition", "v1"
    )


def test_pictures_sounds_and_labels_are_what_was_stored_and_text_stays_text(folder, show, tmp_path):
    hostile = '<img src=x onerror="alert(1)">'
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["owl", hostile])}
    rows = {"image": [{"bytes": png(shade), "path": None} for shade in (10, 200)], "label": [0, 1]}
    rows |= {"audio": [{"bytes": wav(pitch), "path": "a.wav"} for pitch in (440, 880)], hostile: [hostile, None]}
    shardmill.push(
        datasets.Dataset.from_dict(rows)
        .cast_column("image", features["image"])
        .cast_column("label", features["label"]),
        folder.location,
    )
    page = show(folder.location)
    assert [pixels(cell)[0, 0, 0] for cell in cells(page, "image")] == [10, 200]
    assert [embedded(cell) for cell in cells(page, "audio")] == [wav(440), wav(880)]
    assert list(map(html.unescape, cells(page, "label"))) == ["owl", hostile] and "<img src=x" not in page
    assert set(re.findall(r'(?:src|href)="(\w*)', page)) == {"data"}
    assert "owl" not in Page(folder.location, tmp_path / "report.html").text.partition("Columns")[0]


def test_tensors_of_both_nights_share_one_scale_and_a_single_nan_is_seen(folder, show):
    for name, level in zip(NIGHTS, (0, 8), strict=False):
        tensor = np.full((1, 1000, 16), level, np.float32)
        tensor[0, 500, 3] = np.nan
        shardmill.push({"mel": tensor, "wave": tensor[:, :, 3]}, folder.location, name)
    page = show(folder.location)
    low, high = map(pixels, cells(page, "mel"))
    assert (low[0, 0].tolist(), high[0, 0].tolist()) == ([0x14, 0x0B, 0x34], [0xFD, 0xF0, 0xA0])
    assert np.argwhere((high == [255, 0, 255]).all(axis=2)).tolist() == [[12, 160]]
    assert [re.search(r'<path d="M0 (\d+)', cell)[1] for cell in cells(page, "wave")] == ["98", "2"]


def test_any_type_is_shown_in_plain_parquet_too(tmp_path, show):
    columns = {
        "ids": [[1, 2, 3]],
        "ragged": [[[1.5], [2.5, None]]],
        "nothing": pa.array([[]], pa.list_(pa.float32())),
        "blob": [b"\x00\x01"],
        "turns": [[{"who": "a", "said": ""}]],
        "when": pa.array([1], pa.timestamp("ns", "+05:30")),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "small": pa.array([0.1], pa.float32()),
        "video": [np.arange(120.0).reshape(2, 3, 4, 5).tolist()],
    }
    pq.write_table(pa.table(columns), file := tmp_path / "plain.parquet")
    page = show(file)
    assert cells(page, "ids") == ["[1, 2, 3]<small>3 items</small>"] and cells(page, "small") == ["0.1"]
    assert cells(page, "ragged")[0].startswith("[[1.5], [2.5, null]]") and cells(page, "blob") == [
        "<small>2 bytes</small>"
    ]
    assert cells(page, "turns[0 of 1].said") == ["<small>empty</small>"] and pixels(*cells(page, "video")).shape == (
        4,
        5,
        3,
    )


def test_the_page_stays_under_five_megabytes(folder, show):
    random = np.random.default_rng(0)
    for name in NIGHTS[:2]:
        rows = {f"{'<' * 200}{number}": ['"' * 10_000] * 20 for number in range(10)}
        rows |= {"photo": random.integers(255, size=(20, 400, 400, 3), dtype=np.uint8)}
        rows |= {"audio": [{"bytes": random.bytes(500_000), "path": "a.mp3"}] * 20}
        shardmill.push(rows, folder.location, name, effort="fast")
    page = show(folder.location, "--rows", "20")
    assert len(page.encode()) < 5_000_000 and page.count("<audio") == page.count("<img") == 40


def test_only_the_pieces_that_are_shown_are_fetched(gcs, show):
    shardmill.push({"x": np.random.default_rng(0).random((2000, 125, 64), np.float32)}, gcs.location, effort="fast")
    stored = sum(map(len, gcs.files().values()))
    gcs.server.requests.clear()
    assert len(cells(show(gcs.location), "x")) == 5
    assert sum(request.sent for request in gcs.server.requests) < stored / 3
