"""What a file's own name says: whether it is data, and in which format."""

import glob
import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from shardmill.input_formats import FORMAT_BY_EXTENSION, FORMATS
from shardmill.metadata import paths

_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}


_BOOKKEEPING = re.compile(
    r"""(.*/)?(
        (\.|~\$).*                                          # hidden files and folders, and Office's lock files
        | (_shardmill|_temporary|_delta_log|__MACOSX|__pycache__)/.*
        | _[^/.]* | [^/]*_\$folder\$                        # markers, such as _SUCCESS
        | (README|LICEN[CS]E)(\.md|\.txt|\.rst)? | Thumbs\.db | desktop\.ini
        | (state|dataset_infos?|dataset_dict)\.json
        | cache-[0-9a-f]{16}[^/]*\.arrow                    # left beside saved data by `Dataset.map`
    )""",
    re.VERBOSE | re.IGNORECASE,
)


_UNFINISHED = re.compile(r"\.tmp\.|\.(tmp|part|partial|filepart|crdownload)$", re.IGNORECASE)


def is_bookkeeping(path: str) -> bool:
    return _BOOKKEEPING.fullmatch(path) is not None


def is_unfinished(path: str) -> bool:
    """Whether a name is one that programs give a file while they write it."""
    return _UNFINISHED.search(path.rpartition("/")[2]) is not None


def saved_file_place(url: str, path: str) -> str:
    """Every folder of `save_to_disk` has files of the same names, and saving it again may change their number."""
    if not path.endswith(".arrow") or not (saved := re.fullmatch(r"(.*/)?(data-\d{5})-of-\d{5}\.arrow", path)):
        return path
    return (saved[1] or f"{url.split('/')[-2]}/") + saved[2]


def is_spark_part(path: str) -> bool:
    """Spark and Hadoop write a part for each task, even one that had no rows."""
    return re.fullmatch(r"(.*/)?part-([mr]-)?\d{5}([-.][^/]*)?", path) is not None


def compile_glob(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate  # most commands have no glob, and need not wait for this

    return re.compile(glob_translate(pattern))


def matcher(globs: Sequence[str], names: Sequence[str] = ()) -> Callable[[str], bool]:
    """Return a test of paths. As in .gitignore, a glob may name a folder, and one without a slash fits at any depth.

    A glob that is the very name of one of `names`, or of a folder of theirs, stands for that name alone.
    """
    tests = []
    for one in globs:
        as_name = _test_of(glob.escape(one))
        tests.append(as_name if any(map(as_name, names)) else _test_of(one))
    return lambda path: any(test(path) for test in tests)


def _test_of(pattern: str) -> Callable[[str], bool]:
    anchored = pattern.removeprefix("./").strip("/") if "/" in pattern.rstrip("/") else f"**/{pattern.rstrip('/')}"
    itself, below = compile_glob(anchored), compile_glob(f"{anchored}/**")
    return lambda path: bool(itself.match(path) or below.match(path))


def compression_of(path: str) -> str | None:
    return _read_endings(_endings(path))[1]


def extension_of(path: str) -> str:
    return _read_endings(_endings(path))[0]


def format_of(path: str) -> str | None:
    """Return the name of the format that a file's extension stands for. Media are never compressed."""
    extension, compression = _read_endings(_endings(path))
    name = FORMAT_BY_EXTENSION.get(extension)
    return None if name and compression and FORMATS[name].media else name


def _endings(path: str) -> str:
    """Return a file's name from its first dot on."""
    name = path.rpartition("/")[2]
    return name[name.find(".") :] if "." in name else ""


@lru_cache(maxsize=1024)
def _read_endings(text: str) -> tuple[str, str | None]:
    """Return the extension and the compression."""
    endings = re.sub(r"\.tgz$", ".tar.gz", text.lower()).split(".")
    compression = _COMPRESSIONS.get(endings[-1])
    return endings[-2 if compression else -1], compression


def media_of(path: str) -> str | None:
    """Return "image" or "audio" for a file of that kind."""
    name = format_of(path)
    return FORMATS[name].media if name else None


def is_media_metadata(path: str) -> bool:
    return path.rpartition("/")[2].lower().startswith("metadata.") and format_of(path) in ("csv", "json", "parquet")


def own_shard_path(path: str) -> str | None:
    """Return a file's path in a dataset, if it is named and placed as shardmill's shards are."""
    inside = "/".join([paths.DATA, *path.split("/")[-3:]])
    return inside if paths.place_of(inside) else None
