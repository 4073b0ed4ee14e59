"""Small pictures, each known by its shade."""

import io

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
