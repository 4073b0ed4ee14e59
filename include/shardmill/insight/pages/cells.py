"""One value as something to look at or listen to, within so many bytes."""

import base64
import io
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageOps

from shardmill.runtime.units import human_size

Numbers = NDArray[Any]
COLOURS = ("#140b34", "#31508f", "#1f9a8a", "#8fd14f", "#fdf0a0")  # from the lowest value to the highest
_LACKING = 255  # the palette's last colour, which is magenta
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # none of which runs another program
_SIDES = (320, 160, 80, 40, 20)  # in pixels. The largest that fits is used
_MOST_POINTS = 300
_POINT_BYTES = 16


@dataclass(frozen=True)
class Cell:
    form: Literal["text", "picture", "coarse", "heat", "curve", "sound"]  # a coarse picture is enlarged
    content: str  # text, a data URL, or the path of a curve
    caption: str = ""
    width: int = 0  # of a curve
    lacking: str = ""  # the path that marks where a curve has no value


@dataclass(frozen=True)
class Scale:
    """The range that all the tensors of one column share."""

    column: str
    low: float
    high: float
    has_maps: bool

    def share(self, numbers: Numbers) -> Numbers:
        """From 0 to 1. Halves are subtracted, so that the widest range does not overflow."""
        width = self.high / 2 - self.low / 2
        return np.asarray((numbers / 2 - self.low / 2) / width if width else numbers * 0 + 0.5)


def picture(data: bytes, most_bytes: int) -> Cell | None:
    """Return None if the bytes are no picture."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image: Image.Image = Image.open(io.BytesIO(data), formats=[one for one in _FORMATS if one in _known()])
        caption = f"{image.format}, {image.width} x {image.height}"
        image.draft(None, (_SIDES[0], _SIDES[0]))
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # deeper than a byte, which `convert` would clip to white
            deep = np.nan_to_num(np.asarray(image, np.float64))
            image = Image.fromarray((255 * Scale("", deep.min(), deep.max(), False).share(deep)).astype(np.uint8))
        return _thumbnail(image, caption, most_bytes)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning):
        return None


def _known() -> set[str]:
    return set(Image.registered_extensions().values())


def sound(data: bytes, mime_type: str, most_bytes: int) -> Cell:
    """A browser plays the start of a recording that is cut off."""
    start = data[: most_bytes * 3 // 4]
    caption = (
        human_size(len(data)) if start == data else f"the first {human_size(len(start))} of {human_size(len(data))}"
    )
    return Cell("sound", _url(start, mime_type), caption)


def is_picture(tensor: Numbers) -> bool:
    has_channels = tensor.ndim == 3 and bool({tensor.shape[0], tensor.shape[2]} & {1, 3, 4})
    return tensor.dtype == np.uint8 and (tensor.ndim == 2 or has_channels)


def tensor_picture(tensor: Numbers, caption: str, most_bytes: int) -> Cell:
    if tensor.ndim == 3:
        tensor = tensor if tensor.shape[2] in (1, 3, 4) else tensor.transpose(1, 2, 0)
        tensor = tensor[:, :, 0] if tensor.shape[2] == 1 else tensor
    return _thumbnail(Image.fromarray(np.ascontiguousarray(tensor)), caption, most_bytes)


def heat_map(tensor: Numbers, scale: Scale, caption: str, most_bytes: int) -> Cell:
    """The longer axis runs to the right, as time does in a spectrogram, and the other one upward."""
    plane = tensor.squeeze()
    if plane.ndim > 2:  # the two longest axes
        longest = np.argsort(plane.shape, kind="stable")[-2:]
        plane, caption = (
            plane[tuple(slice(None) if axis in longest else 0 for axis in range(plane.ndim))],
            f"{caption}; one slice",
        )
    shares = scale.share((plane.T if plane.shape[0] > plane.shape[1] else plane)[::-1].astype(np.float64))
    stops = np.array([ImageColor.getrgb(colour) for colour in COLOURS])
    ramp = [np.interp(np.linspace(0, 1, _LACKING), np.linspace(0, 1, len(stops)), channel) for channel in stops.T]
    palette = np.vstack([np.column_stack(ramp), [255, 0, 255]]).astype(np.uint8).tobytes()
    for side in _SIDES:
        means = _block_means(_block_means(shares, side).T, side).T
        image = Image.fromarray(np.where(np.isfinite(means), means * (_LACKING - 1), _LACKING).astype(np.uint8))
        image.putpalette(palette)
        if len(url := _image_url(image, "png")) <= most_bytes:
            return Cell("heat", url, caption)
    return Cell("text", caption)


def curve(tensor: Numbers, scale: Scale, caption: str, most_bytes: int) -> Cell:
    """Where several values share a point, it reaches from the lowest to the highest, as in a waveform."""
    depths = 98 - 96 * scale.share(tensor.ravel().astype(np.float64))
    starts = _block_starts(len(depths), min(_MOST_POINTS, most_bytes // _POINT_BYTES))
    tops, bottoms = np.minimum.reduceat(depths, starts), np.maximum.reduceat(depths, starts)
    is_known = np.isfinite(tops) & np.isfinite(bottoms)
    path = "L".join(f"{x} {tops[x]:.0f}V{bottoms[x]:.0f}" for x in np.flatnonzero(is_known))
    lacking = "".join(f"M{x} 0V100" for x in np.flatnonzero(~is_known))
    return Cell("curve", path and f"M{path}", caption, max(1, len(starts) - 1), lacking)


def _block_starts(length: int, most: int) -> Numbers:
    return np.linspace(0, length, min(length, most), endpoint=False).astype(np.intp)


def _block_means(rows: Numbers, most: int) -> Numbers:
    """A block with a NaN is NaN, so that even one is seen."""
    starts = _block_starts(len(rows), most)
    return np.asarray(np.add.reduceat(rows, starts) / np.diff(starts, append=len(rows))[:, None])


def _thumbnail(image: Image.Image, caption: str, most_bytes: int) -> Cell:
    is_coarse = max(image.size) <= _SIDES[2]
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    for side in _SIDES:
        image.thumbnail((side, side))
        if len(url := _image_url(image, "png" if is_coarse else "webp")) <= most_bytes:
            return Cell("coarse" if is_coarse else "picture", url, caption)
    return Cell("text", caption)


def _image_url(image: Image.Image, kind: str) -> str:
    image.save(file := io.BytesIO(), kind)
    return _url(file.getvalue(), f"image/{kind}")


def _url(data: bytes, mime_type: str) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"
