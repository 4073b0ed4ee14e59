"""PIL images as values are stored without loss."""

import io
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest

import shardmill
from shardmill import ShardmillError
from tests.places import load_dataset

Image = pytest.importorskip("PIL.Image")


def noise(mode="RGB"):
    size = len(Image.new(mode, (8, 4)).tobytes())
    return Image.frombytes(mode, (8, 4), np.random.default_rng(0).bytes(size))


def stored(folder):
    return shardmill.load(folder.location).to_table()["picture"].to_pylist()


def pixels(image):
    image = Image.open(io.BytesIO(image["bytes"])) if isinstance(image, dict) else image
    return image.mode, image.size, image.tobytes()


@pytest.mark.parametrize("columns", [None, {"picture": "image"}])
def test_every_pixel_comes_back(folder, columns):
    images = [noise(mode) for mode in ("1", "L", "LA", "RGB", "RGBA", "CMYK", "I", "I;16", "F")] + [noise().quantize(5)]
    shardmill.push({"picture": images}, folder.location, columns=columns)
    assert list(map(pixels, stored(folder))) == list(map(pixels, images))


def test_a_file_is_kept_as_it_is_unless_the_image_was_changed(tmp_path, folder):
    file = tmp_path / "photo.jpg"
    noise().save(file)
    with Image.open(file) as closed, Image.open(file) as decoded, Image.open(file) as drawn_on:
        decoded.load()
        drawn_on.putpixel((0, 0), (1, 2, 3))
    in_memory = Image.open(io.BytesIO(file.read_bytes()))
    shardmill.push({"picture": [closed, decoded, file, in_memory, drawn_on]}, folder.location)
    *originals, unnamed, changed = stored(folder)
    assert originals == [{"bytes": file.read_bytes(), "path": "photo.jpg"}] * 3
    assert unnamed == {"bytes": file.read_bytes(), "path": None}
    assert pixels(changed) == pixels(drawn_on)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_of_images_is_left_as_it_was(folder, library):
    image = noise()
    if library == "pandas":
        frame = pd.DataFrame({"picture": [image, np.nan], "id": [1, 2]})
    else:
        polars = pytest.importorskip("polars")
        frame = polars.DataFrame({"picture": polars.Series([image, None], dtype=polars.Object), "id": [1, 2]})
    shardmill.push(frame, folder.location)
    first, second = stored(folder)
    assert (pixels(first), second) == (pixels(image), None)
    assert frame["picture"][0] is image


def test_datasets_decodes_images_at_any_depth(folder):
    image = noise()
    batches = [
        {"picture": [None], "scene": [{"crops": [], "n": 0}]},
        {"picture": [image], "scene": [{"crops": [None, image], "n": 2}]},
    ]
    shardmill.push(batches, folder.location)
    loaded = load_dataset(folder, split="train")
    scene = {"crops": datasets.List(datasets.Image()), "n": datasets.Value("int64")}
    assert loaded.features == {"picture": datasets.Image(), "scene": scene}
    assert pixels(loaded[1]["picture"]) == pixels(loaded[1]["scene"]["crops"][1]) == pixels(image)


@pytest.mark.parametrize(("second", "message"), [(noise("HSV"), "of mode HSV"), (5, "this row has 5")])
def test_what_has_no_exact_form_is_refused(folder, second, message):
    with pytest.raises(ShardmillError, match=f'row 1: column "picture" .*{message}'):
        shardmill.push({"picture": [noise(), second]}, folder.location)


def test_a_push_does_not_import_pillow(folder):
    script = "import sys, shardmill; shardmill.push({'a': [b'x']}, sys.argv[1], columns={'a': 'image'})"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'PIL' not in sys.modules", folder.location], check=True)
