"""Where a dataset or a file is. This is the only module that knows how URLs are spelled."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from shardmill.errors import SpecError

PathOrUrl = str | os.PathLike[str]
Credentials = Mapping[str, Any]
Connect = Callable[[str | None], Credentials]  # from the id of a connection, or None, to its credentials
DEFAULT_CONFIG = "default"
_CONFIG = re.compile(r"(?!(data|default|README\.md)$)[A-Za-z0-9]\w*([.-]\w+)*", re.ASCII)
_REVISION = r"refs/pr/\d+|refs/convert/[\w.-]+|[^/]+"  # as the Hub's client reads it: any other slash is written %2F


@dataclass(frozen=True)
class Scheme:
    """One kind of store."""

    kind: str
    storage: str  # the class that moves its bytes, as module:name, so that its client is imported only when needed
    prefix: str = ""
    container: str = ""  # a pattern for the name of a bucket or repo
    example: str = "a folder"
    has_revisions: bool = (
        False  # its container takes @revision, and holds one dataset at its root and one in each config
    )
    shards_a_commit: int | None = None  # past which the one commit that publishes a partition may time out
    largest_shard: int | None = None  # in bytes, as `shard_size` counts them
    takes_endpoint: bool = False  # and a region: many servers have its API
    credential: str | None = None  # a key that the credentials from its kind of connection always have
    link_label: str | None = None  # of the button that leads to a publish, in Airflow


FOLDER = Scheme("folder", "shardmill.storage.folder:FolderStorage")
SCHEMES = [
    Scheme(
        "gcs",
        "shardmill.storage.gcs:GcsStorage",
        "gs://",
        r"[^/]+",
        "gs://bucket/prefix",
        credential="key",
        link_label="Bucket",
    ),
    Scheme(
        "s3",
        "shardmill.storage.s3:S3Storage",
        "s3://",
        r"[^/]+",
        "s3://bucket/prefix",
        largest_shard=5 * 10**9,  # one request sends or copies up to 5 GiB
        takes_endpoint=True,
        credential="endpoint_url",
    ),
    Scheme(
        "hub",
        "shardmill.storage.hub:HubStorage",
        "hf://datasets/",
        r"[^/@]+/[^/@]+",
        "hf://datasets/owner/name",
        has_revisions=True,
        shards_a_commit=500,  # as many as the Hub's own viewer copies in one commit
        credential="token",
        link_label="Hub commit",
    ),
]


def is_url(text: str) -> bool:
    """One letter before the colon would be a Windows drive. One slash is what is left of a URL made into a Path."""
    return re.match(r"\w\w+:/", text) is not None


def expand_home(text: str) -> Path:
    """Return a local path, with the home folder in place of a `~` or `~user` at its start."""
    try:
        return Path(text).expanduser() if text.startswith("~") else Path(text)
    except RuntimeError:
        raise SpecError(
            f"{text!r} starts with the home folder of a user who is unknown here. "
            f"Write ~/{text[1:]} for a folder in your own home, or ./{text} for one with that name."
        ) from None


def allowed_locations() -> str:
    *others, last = [scheme.example for scheme in (FOLDER, *SCHEMES)]
    return f"{', '.join(others)} or {last}"


@dataclass(frozen=True)
class Location:
    """A folder, a file or a glob in some store."""

    scheme: Scheme
    container: str  # the bucket or repo; empty on the local disk
    path: str  # within the container; absolute on the local disk
    revision: str | None = None
    billing_project: str | None = field(default=None, compare=False)  # pays for the requests, if a spec names one
    endpoint: str | None = field(default=None, compare=False)  # the server's URL, if a spec names one
    region: str | None = field(default=None, compare=False)  # for which requests are signed, if a spec names one

    @classmethod
    def parse(cls, given: PathOrUrl) -> Self:
        text = os.fspath(given)
        if text and not is_url(text):
            return cls(FOLDER, "", str(expand_home(text).absolute()))
        for scheme in SCHEMES:
            revision = rf"(?:@({_REVISION}))?" if scheme.has_revisions else "()"
            pattern = rf"{re.escape(scheme.prefix)}({scheme.container}){revision}(?:/+(.*?))?/*"
            if match := re.fullmatch(pattern, text):
                return cls(scheme, match[1], match[3] or "", match[2] or None)
        raise _not_a_location(text)

    @classmethod
    def of_dataset(cls, given: PathOrUrl) -> Self:
        """Parse a location at which a shardmill dataset could be."""
        location = cls.parse(given)
        if not location.can_hold_dataset:
            raise SpecError(
                f"{os.fspath(given)!r} is not a location: a config is one folder at the repo's root, named with "
                "letters, digits and _ . -, and not `data` or `default`."
            )
        return location

    @property
    def is_local(self) -> bool:
        return self.scheme == FOLDER

    @property
    def can_hold_dataset(self) -> bool:
        return not (self.scheme.has_revisions and self.path) or self.config is not None

    @property
    def config(self) -> str | None:
        """The name of a dataset that shares its repo, and so its card, with others."""
        return self.path if self.scheme.has_revisions and _CONFIG.fullmatch(self.path) else None

    def of_config(self, name: str) -> Self | None:
        """Return the folder in which a config of this repo, or of a copy of it, would be."""
        return replace(self, path=posixpath.join(self.path, name)) if _CONFIG.fullmatch(name) else None

    @property
    def root(self) -> Self:
        """The whole bucket or repo."""
        return replace(self, path="")

    def at(self, revision: str | None) -> Self:
        """The same place at a revision, in a store that has them."""
        return replace(self, revision=revision) if revision and self.scheme.has_revisions else self

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.scheme.prefix}{self.container}{revision}/{self.path}".rstrip("/")


def dataset_locations(given: PathOrUrl | Sequence[PathOrUrl]) -> list[Location]:
    """Parse one location or several. One that is given twice counts once."""
    texts = [given] if isinstance(given, str | os.PathLike) else given
    if not texts:
        raise SpecError("at least one destination is needed.")
    return list(dict.fromkeys(map(Location.of_dataset, texts)))


def _not_a_location(text: str) -> SpecError:
    return SpecError(f"{text!r} is not a location: use {allowed_locations()}.")
