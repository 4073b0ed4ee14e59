"""PIL images among the values of a batch, as encoded files. Pillow is used only if the caller has imported it."""

import io
import os
import struct
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.arrow.schemas import quoted
from shardmill.errors import RowError
from shardmill.metadata.features import Feature, list_key, struct_fields
from shardmill.names import MAX_DEPTH
from shardmill.spec import Column

_EXACT_AS_PNG = ("1", "L", "LA", "RGB", "RGBA")
_ORIENTATION = 274  # the EXIF tag
_UPRIGHT = 1
_PILLOW_ERRORS = (OSError, ValueError, EOFError, SyntaxError, SystemError, AttributeError, AssertionError)


def with_pictures_encoded(batch: Any, columns: Mapping[str, Column]) -> tuple[Any, dict[str, Feature]]:
    """Return the batch with `{"bytes", "path"}` for each PIL image, and the features of the columns that had any."""
    if "PIL.Image" not in sys.modules:
        return batch, {}
    encoded, features = {}, {}
    for key, values in _object_columns(batch).items():
        name = str(key)
        may_hold_pictures = name not in columns or columns[name].dtype in (None, "image")
        if may_hold_pictures and (feature := _where_pictures_are(values)):
            features[name] = feature
            encoded[key] = [_encode_pictures(value, feature, name, row) for row, value in enumerate(values)]
    return (_with_columns(batch, encoded) if encoded else batch), features


def _object_columns(batch: Any) -> dict[Any, Any]:
    """Return the columns of a dict or a DataFrame that hold Python objects."""
    if isinstance(batch, Mapping) or _is_from("pandas", batch):
        columns = batch.items()
    elif _is_from("polars", batch):
        columns = batch.to_dict().items()
    else:
        return {}
    found = {}
    for name, column in columns:
        if isinstance(column, list | tuple):
            found[name] = column
        elif isinstance(column, np.ndarray):
            if column.dtype == object and column.ndim:
                found[name] = column.tolist()
        elif _is_from("pandas", column, "Series") and column.dtype == object:
            found[name] = column.where(column.notna(), None).tolist()
        elif _is_from("polars", column, "Series") and column.dtype == sys.modules["polars"].Object:
            found[name] = column.to_list()
    return found


def _is_from(library: str, value: object, kind: str = "DataFrame") -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _with_columns(batch: Any, columns: dict[Any, list[Any]]) -> Any:
    """Return a batch with some columns replaced, leaving the caller's as it is."""
    if isinstance(batch, Mapping):
        return {**batch, **columns}
    if _is_from("polars", batch):
        return {**batch.to_dict(), **columns}
    frame = batch.copy(deep=False)
    for name, values in columns.items():
        frame[name] = np.fromiter(values, object, len(values))
    return frame


def _where_pictures_are(values: Iterable[Any], depth: int = 0) -> Feature | None:
    """Return a feature that marks the images in these values, or None if there are none."""
    picture = sys.modules["PIL.Image"].Image
    values = values if isinstance(values, list | tuple) else list(values)
    kinds = set(map(type, values)) - {type(None)}
    if any(issubclass(kind, picture) for kind in kinds):
        return {"dtype": "image"}
    if not kinds or depth > MAX_DEPTH:
        return None
    if all(issubclass(kind, list | tuple) for kind in kinds):
        lists = [value for value in values if value]
        first = next((item for item in chain.from_iterable(lists) if item is not None), None)
        if not isinstance(first, picture | list | tuple | dict):  # spares a look at every token of a corpus
            return None
        items = _where_pictures_are(chain.from_iterable(lists), depth + 1)
        return {"list": items} if items else None
    if all(issubclass(kind, dict) for kind in kinds):
        by_key: dict[Any, list[Any]] = {}
        for key, item in chain.from_iterable(value.items() for value in values if value):
            by_key.setdefault(key, []).append(item)
        fields = {key: _where_pictures_are(items, depth + 1) for key, items in by_key.items()}
        entries = [{"name": key, **feature} for key, feature in fields.items() if feature]
        return {"struct": entries} if entries else None
    return None


def _encode_pictures(value: Any, feature: Feature, name: str, row: int) -> Any:
    if value is None:
        return None
    if key := list_key(feature):
        return [_encode_pictures(item, feature[key], name, row) for item in value]
    if marked := struct_fields(feature):
        return {
            key: _encode_pictures(item, marked[key], name, row) if key in marked else item
            for key, item in value.items()
        }
    if isinstance(value, str | os.PathLike):
        return {"bytes": None, "path": os.fspath(value)}
    if isinstance(value, bytes):
        return {"bytes": value, "path": None}
    if isinstance(value, dict):
        return value
    if not isinstance(value, sys.modules["PIL.Image"].Image):
        raise RowError(row, f"column {quoted(name)} holds images, but this row has {value!r:.80}. Use None for none.")
    try:
        if original := _original_file(value):
            return {"bytes": original, "path": os.fsdecode(getattr(value, "filename", "")) or None}
        data = _lossless(value)
    except _PILLOW_ERRORS as error:
        raise RowError(row, f"column {quoted(name)} has an image that cannot be read: {error}.") from None
    if data is None:
        raise RowError(
            row,
            f"column {quoted(name)} has a {value.width} by {value.height} image of mode {value.mode}, which neither "
            'PNG nor TIFF holds exactly. Convert it, as with `image.convert("RGB")`.',
        )
    return {"bytes": data, "path": None}


def _original_file(image: Any) -> bytes | None:
    """Return the file that an image was opened from, unless either has changed since."""
    is_undecoded = bool(getattr(image, "tile", None))
    stream = getattr(image, "fp", None)
    try:
        if is_undecoded and stream is not None and not stream.closed:
            position = stream.tell()
            stream.seek(0)
            data: bytes = stream.read()
            stream.seek(position)
        elif getattr(image, "filename", None):
            data = Path(os.fsdecode(image.filename)).read_bytes()
        else:
            return None
        saved = _open_picture(data)
        # An undecoded image cannot have been drawn on, so it need not take the memory of its pixels.
        is_same = _outline(saved) == _outline(image) if is_undecoded else _same_pixels(saved, image)
        asking_would_decode = is_undecoded and image.format in ("PNG", "TIFF")
        is_same = is_same and (asking_would_decode or _orientation(saved) == _orientation(image))
    except _PILLOW_ERRORS:
        return None
    return data if is_same else None


def _outline(image: Any) -> tuple[object, ...]:
    return image.mode, image.size, image.tell(), image.tile


def _orientation(image: Any) -> int:
    """Return how the pixels are to be turned or mirrored for display, as EXIF counts it."""
    try:
        orientation = image.getexif().get(_ORIENTATION)
    except (*_PILLOW_ERRORS, struct.error):  # viewers ignore damaged EXIF data too
        return _UPRIGHT
    return int(orientation) if orientation in range(1, 9) else _UPRIGHT


def _lossless(image: Any) -> bytes | None:
    """Return the image as PNG or else as TIFF, or None if neither gives its pixels back."""
    image.load()
    options = _orientation_options(image)
    for kind in ("PNG", "TIFF"):
        if kind == "PNG" and image.mode not in (*_EXACT_AS_PNG, "P", "I;16"):
            continue
        file = io.BytesIO()
        try:
            # Left to itself, Pillow would compress a TIFF as its source was, which may be as JPEG.
            image.save(file, kind, **options, **({"compression": "raw"} if kind == "TIFF" else {}))
            if image.mode in _EXACT_AS_PNG or _look_the_same(_open_picture(file.getvalue()), image):
                return file.getvalue()
        except _PILLOW_ERRORS:
            continue
    return None


def _orientation_options(image: Any) -> dict[str, bytes]:
    """Return the options with which `save` keeps the orientation, and no other EXIF data, such as a location."""
    orientation = _orientation(image)
    if orientation == _UPRIGHT:
        return {}
    exif = sys.modules["PIL.Image"].Exif()
    exif[_ORIENTATION] = orientation
    return {"exif": exif.tobytes()}


def _look_the_same(one: Any, other: Any) -> bool:
    """Compare images as they are displayed, since Pillow turns a TIFF upright as it loads it."""
    return _same_pixels(_turn_upright(one), _turn_upright(other))


def _turn_upright(image: Any) -> Any:
    from PIL import ImageOps

    image.load()
    return image if _orientation(image) == _UPRIGHT else ImageOps.exif_transpose(image)


def _open_picture(data: bytes) -> Any:
    return sys.modules["PIL.Image"].open(io.BytesIO(data))


def _same_pixels(one: Any, other: Any) -> bool:
    if one.tobytes() != other.tobytes() or (one.mode, one.size) != (other.mode, other.size):
        return False
    return one.mode not in ("P", "PA") or one.convert("RGBA").tobytes() == other.convert("RGBA").tobytes()
