"""Small pictures, each known by its shade, and tones."""

import io
import wave

import numpy as np
from PIL import Image


def png(shade):
    Image.new("L", (3, 2), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


def with_images(place, *names, first_shade=0):
    for shade, name in enumerate(names, first_shade):
        place.put(name, png(shade))
    return place


def shades(rows, column="image"):
    return [row[column].getpixel((0, 0)) for row in rows]


def wav(pitch, seconds=0.1):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(np.arange(8000 * seconds) * pitch * 2 * np.pi / 8000)).astype("<i2").tobytes())
    return file.getvalue()
