"""The report and the page of rows in Chromium. They leave screenshots, for whoever changes a page to look at."""

import numpy as np
import pytest
from PIL import Image

import shardmill
from benchmarks import data
from tests.e2e.chromium import blank_page, shoot
from tests.support.nights import NIGHTLY, night
from tests.support.pictures import wav
from tests.support.places import store_partitions

pytestmark = pytest.mark.e2e
LONG_NAME = "speech_features_of_all_our_recordings_" * 2


@pytest.mark.parametrize(("nights", "columns"), [(3, 1), (500, 4), (30, 300)])
@pytest.mark.parametrize("is_healthy", [True, False])
def test_the_page_leads_with_its_verdict_and_fits_a_phone(project, folder, tmp_path, nights, columns, is_healthy):
    random = np.random.default_rng(0)
    rows = {ago: int(random.integers(90, 110)) for ago in range(nights)}
    if not is_healthy:
        rows = {ago + 2: count for ago, count in rows.items()} | {3: 5}
    column = "level" if is_healthy else LONG_NAME
    latest, *earlier = (
        {f"{column}{number}": random.random(count) for number in range(columns)} for count in rows.values()
    )
    if not is_healthy:
        latest[f"{column}0"] *= np.nan
    names = list(map(night, rows))
    store_partitions(folder, earlier, names[1:])
    shardmill.push(latest, folder.location, names[0])  # which also writes the card
    places = [folder] if is_healthy else [folder, folder.another()]
    project.spec(*places, name="speech" if is_healthy else LONG_NAME, schedule=NIGHTLY)
    status = shardmill.Repository(project.path).report(file := tmp_path / "report.html")
    assert status.ok == is_healthy

    with blank_page() as page:
        page.set_content(file.read_text())
        for width in (1200, 360):
            page.set_viewport_size({"width": width, "height": 800})
            shoot(page, f"report-{nights}-{'healthy' if is_healthy else 'unhealthy'}-{width}", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.inner_text("body").startswith(status.verdict)


def test_the_page_of_rows_plays_and_draws_all_that_it_has_and_fits_a_phone(folder, tmp_path):
    speech, random = data.log_mel()["x"], np.random.default_rng(0)
    for ago in (1, 0):
        mel = speech[20 * ago : 20 * ago + 20].copy()
        if not ago:
            mel[::2, 70:] = mel.min()  # recordings that were cut short
            mel[1::2, 30:33] = np.nan
        shapes = [Image.effect_mandelbrot((480, 360), (x - 1, -0.4, x, 0.4), 50) for x in random.uniform(-0.8, 0.9, 20)]
        rows = {"mel": mel, "loudness": mel.mean(axis=2), "speaker": random.integers(3, size=20)}
        rows |= {"audio": [{"bytes": wav(pitch, 60), "path": "a.wav"} for pitch in range(300, 320)], "image": shapes}
        shardmill.push(
            rows,
            folder.location,
            night(ago),
            columns={"speaker": {"dtype": "label", "names": ["alto", "tenor", "bass"]}},
        )
    shardmill.Repository(folder.location).show_html(file := tmp_path / "rows.html")

    with blank_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url[:5]))
        page.set_content(file.read_text())
        page.wait_for_function("[...document.querySelectorAll('audio')].every(one => one.duration > 1)")
        assert page.evaluate("[...document.images].filter(one => one.naturalWidth).length") == 20
        for width in (1200, 360):
            page.set_viewport_size({"width": width, "height": 800})
            shoot(page, f"rows-{width}", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert set(requests) <= {"data:"}
