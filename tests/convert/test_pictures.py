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
from tests.support.places import load_dataset

Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")

ORIENTATION, ARTIST = 274, 315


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


def photo(orientation, kind="JPEG"):
    exif, file = Image.Exif(), io.BytesIO()
    exif.update({ORIENTATION: orientation, ARTIST: "A. Private"})
    noise().save(file, kind, exif=exif)
    return Image.open(file)


def displayed(cell):
    return pixels(ImageOps.exif_transpose(Image.open(io.BytesIO(cell["bytes"]))))


def decoded(image):
    image.load()
    return image


_STEPS = {
    "unloaded": lambda image: image,
    "loaded": decoded,
    "to grey": lambda image: image.convert("L"),
    "to a palette": lambda image: image.quantize(5),
    "to CMYK": lambda image: image.convert("CMYK"),
    "turned upright": ImageOps.exif_transpose,
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("step", _STEPS.values(), ids=_STEPS)
def test_a_photo_is_displayed_as_its_orientation_says(folder, kind, step):
    orientations = range(1, 9)
    shardmill.push({"picture": [step(photo(number, kind)) for number in orientations]}, folder.location)
    expected = [pixels(ImageOps.exif_transpose(step(photo(number, kind)))) for number in orientations]
    assert [size for _, size, _ in expected] == [(8, 4)] * 4 + [(4, 8)] * 4
    assert list(map(displayed, stored(folder))) == expected


def test_an_encoded_photo_keeps_its_pixels_and_no_exif_data_but_its_orientation(folder):
    image = decoded(photo(6))
    shardmill.push({"picture": [image]}, folder.location)
    (cell,) = stored(folder)
    assert pixels(cell) == pixels(image)
    assert dict(Image.open(io.BytesIO(cell["bytes"])).getexif()) == {ORIENTATION: 6}
    assert pixels(load_dataset(folder, split="train")[0]["picture"]) == pixels(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("step", ["unloaded", "loaded"])
def test_an_orientation_that_was_changed_outranks_the_files(tmp_path, folder, step):
    noise().save(tmp_path / "photo.jpg")
    with Image.open(tmp_path / "photo.jpg") as image:
        _STEPS[step](image).getexif()[ORIENTATION] = 8
        shardmill.push({"picture": [image]}, folder.location)
        assert list(map(displayed, stored(folder))) == [pixels(image.transpose(Image.Transpose.ROTATE_90))]


def test_damaged_exif_data_is_no_orientation(folder):
    image = noise()
    image.info["exif"] = b"Exif\0\0damaged!"
    shardmill.push({"picture": [image]}, folder.location)
    assert list(map(displayed, stored(folder))) == [pixels(noise())]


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
