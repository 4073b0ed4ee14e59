"""The inputs of a push or a run, as its patterns list them, each with its split, its label and its version."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

from shardmill.errors import NotFoundError, SpecError
from shardmill.input_formats import FORMATS
from shardmill.inputs import layout
from shardmill.inputs.accounting import ONE_SPLIT_ADVICE, Account, FoundFile, common_format, named_splits
from shardmill.inputs.file_names import format_of, is_media_metadata, own_shard_path
from shardmill.inputs.layout import Configs, Keys
from shardmill.inputs.listing import (
    STRICT,
    Contents,
    Found,
    Leniency,
    checksum_of,
    contents_of,
    find,
    place_of,
    read_card,
    refuse_table_formats,
    shared_folder,
)
from shardmill.locations import Credentials, Location
from shardmill.metadata.records import Record
from shardmill.runtime.units import counted, human_size, list_some
from shardmill.spec import Column
from shardmill.spec.keys import ReadOptions
from shardmill.storage.local_files import FileVersion, file_versions

log = logging.getLogger("shardmill.found")  # the command line shows what is said here

LABEL = "label"
_GLOB_ADVICE = "A glob matches files, not folders. To take the files in folders, add /** to it."


class Input(Record):
    """A file as it was when the run was planned."""

    root: str
    revision: str | None = None
    path: str
    size: int
    version: str  # the store's own, or on a disk a digest of the content
    stamp: str | None = None  # on a disk: as long as this stays the same, so does the content
    crc32c: str | None = None  # on GCS, where the version changes even if the same bytes are written
    is_gzipped: bool = False  # by the store
    checksum: str | None = None  # a strong one from the store's listing, after the name of its method
    base: str = ""  # the folder, within the root, that its pattern starts from
    place: str = ""  # its path from the folder that all the patterns share
    root_number: int = 0  # among the local folders that a source's patterns start from
    split: str | None = None  # where its place in a folder names one
    keys: Keys = {}
    label: str | None = None  # the sub-folder of an image or a recording

    @property
    def name(self) -> str:
        return f"{self.root.rstrip('/')}/{self.path}"

    @property
    def path_in_pattern(self) -> str:
        return self.path.removeprefix(self.base).lstrip("/")

    @property
    def known_as(self) -> str:
        """Its URL, or on a disk its path from the source's root, which stays the same when that root is moved."""
        if self.stamp is None:
            return self.name
        return f"<{self.root_number}>/{self.path}" if self.root_number else self.path


@dataclass(frozen=True)
class InputListing:
    """What some patterns hold."""

    format: str  # empty if there are no files
    files: list[Input]
    unfinished: list[str]  # the files that were left since they are still being written


def log_found(what: str, details: Mapping[str, list[str]], bookkeeping: list[str], left_out: list[str]) -> None:
    details = {**details, "Left out as bookkeeping": bookkeeping, "Left out as asked": left_out}
    log.info("Found %s.%s", what, "".join(f" {name}: {list_some(own, 8)}." for name, own in details.items() if own))


class _Placed(NamedTuple):
    """A file with the split and the label that its rows get."""

    file: FoundFile
    split: str | None
    label: str | None


def list_inputs(
    patterns: Sequence[str],
    options: ReadOptions,
    credentials: Credentials,
    splits: Sequence[str] | None = None,
    columns: Mapping[str, Column] | None = None,
    *,
    is_trial: bool = False,
    leniency: Leniency = STRICT,
) -> InputListing:
    """Read the layout of an input, and log it. `splits` are those that the user has named, if any.

    A file that two patterns name, or that lies in a linked folder too, counts once.
    """
    files: list[FoundFile] = []
    bookkeeping: list[str] = []
    left_out: list[str] = []
    unfinished: list[str] = []
    folders: list[str] = []
    taken: set[str] = set()
    for pattern in patterns:
        try:
            found = find(Location.parse(pattern), credentials)
        except NotFoundError as error:
            raise SpecError(f"{pattern} matches no data files: {error}") from None
        refuse_table_formats(found)
        contents = contents_of(found, options.exclude, leniency=leniency)
        chosen = _data_files(found, contents, pattern, options, leniency)
        if not chosen and not leniency.lets_be_empty(found, contents):
            raise SpecError(f"{pattern} matches no data files.", _GLOB_ADVICE if pattern.endswith("*") else "")
        own: dict[tuple[str, str | None], FoundFile] = {}
        for file, identity in zip(chosen, _identities(found, chosen), strict=True):
            own.setdefault((identity, file.split), file)
        files += [file for (identity, _), file in own.items() if identity not in taken]
        taken |= {identity for identity, _ in own}
        folders.append(found.folder)
        unfinished += [f"{found.folder}/{name}" for name in contents.unfinished]
        bookkeeping += contents.bookkeeping
        left_out += [*contents.excluded, *sorted(contents.files.keys() - {file.name for file in chosen})]

    kind = options.format or common_format(files)
    is_media = bool(kind and FORMATS[kind].media)
    metadata = [file for file in files if is_media and is_media_metadata(file.name)]
    data = [file for file in files if not (is_media and is_media_metadata(file.name))]
    data_splits = _splits(data, splits)
    label = (columns or {}).get(options.rename.get(LABEL, LABEL))
    labels = _labels(data, data_splits, label, bool(metadata)) if is_media else [None] * len(data)
    placed = [*map(_Placed, data, data_splits, labels), *(_Placed(file, file.split, None) for file in metadata)]
    _report(kind, placed, bool(metadata), bookkeeping, left_out)
    return InputListing(kind, _inputs(placed, shared_folder(folders), is_trial), unfinished)


def _identities(found: Found, files: Sequence[FoundFile]) -> Iterator[str]:
    """Yield a name for each file that is the same through any link to its folder."""

    @cache
    def real(folder: str) -> str:
        local = found.storage.local_path(folder)
        return str(local.resolve()) if local else f"{found.storage.location}/{folder}".rstrip("/")

    for file in files:
        folder, _, name = file.entry.path.rpartition("/")
        yield f"{real(folder)}/{name}"


def _data_files(
    found: Found, contents: Contents, pattern: str, options: ReadOptions, leniency: Leniency
) -> list[FoundFile]:
    """Return the files that `format` and the card choose."""
    names = list(contents.files)
    if options.format and found.kind != "file":
        names = _of_format(options.format, names, found.kind == "folder")
    account = Account(found, contents, Configs.of(read_card(found, contents, pattern), pattern), names)
    account.refuse_unlisted(account.unlisted)
    return account.data_files(options.config, options.format, leniency.empty_tables)


def _of_format(kind: str, names: list[str], is_folder: bool) -> list[str]:
    """Leave out the files that are plainly in another format. A glob, or a folder with none in this one, means all."""
    wanted = FORMATS[kind]

    def is_in_format(name: str) -> bool:
        own = FORMATS.get(format_of(name) or "")
        return own is not None and (own.parser, own.media) == (wanted.parser, wanted.media)

    if not wanted.media and not (is_folder and any(map(is_in_format, names))):
        return names
    return [
        name
        for name in names
        if is_in_format(name) or not format_of(name) or (wanted.media and is_media_metadata(name))
    ]


def _splits(files: Sequence[FoundFile], given: Sequence[str] | None) -> list[str | None]:
    """Return the split of each file, or None for those that go where the user's settings say."""
    of_folders = [file.split if file.found.kind == "folder" else None for file in files]
    if given:
        if all(of_folders) and len(own := sorted(set(filter(None, of_folders)))) > 1:
            raise SpecError(
                f"the input has splits of its own ({', '.join(own)}), which would be mixed into {', '.join(given)}.",
                "Leave the splits setting out to keep them, or name the files by a glob to mix them.",
            )
        return [None] * len(files)
    splits = named_splits(files)
    named = sorted(set(filter(None, splits)))
    if named in ([], ["train"]):
        return of_folders
    if len(named) == 1 and not all(of_folders):
        raise SpecError(
            f"{files[0].url} and all other files name the split {named[0]}, which may be chance.", ONE_SPLIT_ADVICE
        )
    return splits


def _labels(
    files: Sequence[FoundFile], splits: Sequence[str | None], declared: Column | None, has_metadata: bool
) -> list[str | None]:
    """A file's label is its innermost folder, or the innermost one among the declared names."""
    trails: list[tuple[str, ...]] = []
    for _, group in groupby(files, lambda file: id(file.found)):
        trails += layout.class_folders([file.name for file in group])
    described = [(file.url, split, trail) for file, split, trail in zip(files, splits, trails, strict=True)]
    if not (declared or has_metadata) and (doubt := layout.label_doubt(described)):
        raise SpecError(
            f"the folders do not say each file's label: {doubt}.",
            "Move the files, add a metadata.csv, or declare the classes with --column 'label=label[cat,dog]'.",
        )
    known = set(declared.names or ()) if declared else set()
    return [next((name for name in reversed(trail) if name in known), trail[-1]) if trail else None for trail in trails]


def _report(
    kind: str, files: Sequence[_Placed], has_metadata: bool, bookkeeping: list[str], left_out: list[str]
) -> None:
    splits = Counter(one.split for one in files if one.split)
    size = human_size(sum(one.file.entry.size for one in files))
    details = {
        "Splits": [f"{split} ({counted(count, 'file')})" for split, count in splits.items()],
        "Labels": [] if has_metadata else sorted({one.label for one in files if one.label}),
    }
    log_found(f"{counted(len(files), f'{kind} file'.strip())}, {size}", details, bookkeeping, left_out)


def _inputs(files: Sequence[_Placed], shared: str, is_trial: bool) -> list[Input]:
    """A trial reuses nothing and reads few of the files, so it does not wait for the digests of local ones."""
    local = [one.file for one in files if one.file.found.storage.location.is_local]
    root_numbers = {root: number for number, root in enumerate(dict.fromkeys(file.found.folder for file in local))}
    versions = file_versions((file.url for file in local), read=not is_trial)
    return [
        _input(one, shared, root_numbers.get(one.file.found.folder, 0), versions.get(one.file.url)) for one in files
    ]


def _input(placed: _Placed, shared: str, root_number: int, local: FileVersion | None) -> Input:
    file, split, label = placed
    storage, entry = file.found.storage, file.entry
    is_split_kept = file.found.kind == "folder" or split is not None
    keys = {
        key: value for key, value in file.keys.items() if not (is_split_kept and (key, value) == ("split", file.split))
    }
    return Input(
        root=str(storage.location),
        revision=storage.revision,
        path=entry.path,
        size=entry.size,
        version=local.version if local else entry.version,
        stamp=local.stamp if local else None,
        crc32c=entry.crc32c,
        is_gzipped=entry.is_gzipped,
        checksum=checksum_of(entry),
        base=file.found.base,
        place=place_of(file.url, shared),
        root_number=root_number,
        split=split,
        keys={} if keys and own_shard_path(file.url) else keys,
        label=label,
    )
