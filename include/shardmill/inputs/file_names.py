"""What a file's own name says: whether it is data, and in which format."""

import re

from shardmill.input_formats import FORMAT_BY_EXTENSION, FORMATS
from shardmill.metadata import paths

_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}


_METADATA = re.compile(
    r"""(.*/)?(
        (\.|~\$).*                                          # hidden files and folders, and Office's lock files
        | (_shardmill|_temporary|_delta_log|__MACOSX|__pycache__)/.*
        | _[^/.]* | Thumbs\.db | desktop\.ini               # _SUCCESS, _metadata
        | (README|LICEN[CS]E)[^/]*\.txt | (README|LICEN[CS]E)[^/.]* | [^/]*\.md
        | (state|dataset_infos?|dataset_dict)\.json
        | cache-[0-9a-f]{16}[^/]*\.arrow                    # left beside saved data by `Dataset.map`
    )""",
    re.VERBOSE | re.IGNORECASE,
)


def is_metadata(path: str) -> bool:
    return _METADATA.fullmatch(path) is not None


def compression_of(path: str) -> str | None:
    return _COMPRESSIONS.get(path.lower().rpartition(".")[2])


def extension_of(path: str) -> str:
    parts = path.lower().rpartition("/")[2].split(".")[1 : -1 if compression_of(path) else None]
    return parts[-1] if parts else ""


def format_of(path: str) -> str | None:
    """Return the name of the format that a file's extension stands for. Media are never compressed."""
    name = FORMAT_BY_EXTENSION.get(extension_of(path))
    return None if name and FORMATS[name].media and compression_of(path) else name


def media_of(path: str) -> str | None:
    """Return "image" or "audio" for a file of that kind."""
    name = format_of(path)
    return FORMATS[name].media if name else None


def is_media_metadata(path: str) -> bool:
    return path.rpartition("/")[2].lower() in ("metadata.csv", "metadata.jsonl")


def is_own_shard(path: str) -> bool:
    return paths.place_of(f"{paths.DATA}/" + "/".join(path.split("/")[-3:])) is not None
