"""What a file's path says in other people's datasets: whether it is data, and its format, split and folder keys."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

from shardmill.metadata import paths
from shardmill.names import SPLIT
from shardmill.spec.keys import Format

Keys = dict[str, int | str | None]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **{"npy": "npy", "npz": "npz", "txt": "text"},
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}
_MEDIA = {
    **dict.fromkeys(("png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm", "avif"), "image"),
    **dict.fromkeys(("wav", "flac", "mp3", "ogg", "opus", "m4a", "aif", "aiff"), "audio"),
}
MEDIA_FOLDERS: dict[Format, str] = {"imagefolder": "image", "audiofolder": "audio"}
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
_NAMED_SPLITS = (
    rf"(?:.*/)?({SPLIT})/partition=[^/]+/[^/]+",  # shardmill's own
    rf"(?:.*/)?split=({SPLIT})/.*",
    rf"(?:.*/)?({SPLIT})/data-\d{{5}}-of-\d{{5}}\.arrow",  # save_to_disk
    rf"(?:.*/)?data/(?!data-|part-|shard-)({SPLIT})-\d{{5}}-of-\d{{5}}[^/]*",  # push_to_hub
)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
EXTENSIONS = ", ".join(f".{extension}" for extension in (*_FORMATS, "tar"))


def is_metadata(path: str) -> bool:
    return _METADATA.fullmatch(path) is not None


def compression_of(path: str) -> str | None:
    return _COMPRESSIONS.get(path.lower().rpartition(".")[2])


def extension_of(path: str) -> str:
    parts = path.lower().rpartition("/")[2].split(".")[1 : -1 if compression_of(path) else None]
    return parts[-1] if parts else ""


def format_of(path: str) -> Format | None:
    return _FORMATS.get(extension_of(path))


def media_of(path: str) -> str | None:
    """Return "image" or "audio" for a file of that kind."""
    return _MEDIA.get(path.lower().rpartition(".")[2])


def collection_of(path: str) -> Format | None:
    """Return the format of a file that is data only where no table lies beside it, or when that is asked for."""
    if extension_of(path) == "tar":
        return "webdataset"
    return next((kind for kind, media in MEDIA_FOLDERS.items() if media == media_of(path)), None)


def is_media_metadata(path: str) -> bool:
    return path.rpartition("/")[2].lower() in ("metadata.csv", "metadata.jsonl")


def split_and_label_of(path: str) -> tuple[str | None, str | None]:
    """Return what a media file's folders say. Only a whole name counts as a split: test_tube is a label."""
    folders = path.split("/")[:-1]
    for position, folder in enumerate(folders[:2]):
        if split := _SPLIT_WORDS.get(folder.lower()):
            return split, folders[-1] if position + 1 < len(folders) else None
    return None, folders[-1] if folders else None


def split_of(path: str) -> str | None:
    """The split that a path names, by the conventions of the `datasets` library. A folder outranks a file's name."""
    for pattern in _NAMED_SPLITS:
        if match := re.fullmatch(pattern, path):
            return match[1]
    for part in path.lower().split("/"):
        named = {_SPLIT_WORDS[word] for word in re.findall(r"[^\W\d_]+", part) if word in _SPLIT_WORDS}
        if len(named) == 1 and "=" not in part:
            return named.pop()
    return None


def folder_keys(files: Sequence[str]) -> list[Keys]:
    """The `key=value` folders above each file. A key is a number only if all its values are plain integers."""
    found = [dict(re.findall(r"(?:^|(?<=/))([^/=]+)=([^/]*)/", path)) for path in files]
    values: list[dict[str, str | None]] = [
        {unquote(key): None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text) for key, text in keys.items()}
        for keys in found
    ]
    texts = {key for keys in values for key, text in keys.items() if text is not None and not _is_integer(text)}
    return [{key: int(text) if text and key not in texts else text for key, text in keys.items()} for keys in values]


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) is not None


def is_own_shard(path: str) -> bool:
    return paths.place_of(f"{paths.DATA}/" + "/".join(path.split("/")[-3:])) is not None


def natural_order(path: str) -> list[tuple[str, int]]:
    """A sort key that puts part-2 before part-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", path)] + [(path, 0)]
