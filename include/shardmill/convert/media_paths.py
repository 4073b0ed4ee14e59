"""Which files a path in a cell may reach. An input from elsewhere could name any file, and so publish it."""

import os
from dataclasses import dataclass
from pathlib import Path

from shardmill.errors import DataError, disk_errors
from shardmill.input_formats import SIGNATURE_BYTES, extensions_that_fit
from shardmill.runtime.caching import cached_property

_ADVICE = "If that is meant, name the folder that has it with --media-root (`media_root`)."


@dataclass(frozen=True)
class MediaPaths:
    """Where the paths of some rows start, and where they may lead."""

    start: Path = Path()
    roots: tuple[Path, ...] | None = None  # None for rows from memory or a generator, whose paths are the user's own

    def file_at(self, path: str) -> Path:
        """Return the file that a path names, unless it is out of reach. It may not exist."""
        file = self.start / path
        if self.roots is None:
            return file
        if self.is_within_reach(file):
            return file
        target = Path(os.path.realpath(file))
        if not self.roots:
            raise DataError(f"{path}, but an input in a bucket or repo reaches no file on this machine.", _ADVICE)
        if not any(map(Path(os.path.normpath(file)).is_relative_to, self.roots)):
            raise DataError(f"{path}, which is outside the input's folder, {self.roots[0]}.", _ADVICE)
        if target.is_file() and file.suffix.lower()[1:] not in extensions_of_content(target):
            raise DataError(f"{path}, a link to {target}, which is not what the link's name says.", _ADVICE)
        return file

    def is_within_reach(self, path: Path) -> bool:
        """Whether a path lies in one of the roots, once its links are followed."""
        return any(map(Path(os.path.realpath(path)).is_relative_to, self._real_roots))

    @cached_property
    def _real_roots(self) -> list[Path]:
        return [root.resolve() for root in self.roots or ()]


OWN_PATHS = MediaPaths()


def extensions_of_content(file: Path) -> set[str]:
    with disk_errors(file), file.open("rb") as stream:
        return extensions_that_fit(stream.read(SIGNATURE_BYTES))
