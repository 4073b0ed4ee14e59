"""What a person may have put at a destination that would keep a change from landing whole."""

from contextlib import suppress

from shardmill.errors import RepoMissingError
from shardmill.metadata import paths
from shardmill.metadata.about import About
from shardmill.metadata.card import check_editable
from shardmill.metadata.paths import CommitId
from shardmill.repo import head_file
from shardmill.storage.interface import Storage

# One file of each kind. An ignore rule for one split or partition alone shows when its first file is sent.
_SAMPLE_PATHS = (
    head_file.PATH,
    paths.CARD,
    paths.shard("SPLIT", "NAME", 0, 0, "0" * 64),
    paths.manifest("NAME", "0" * 20),
    paths.commit(CommitId(1, "0" * 20)),
)


def check_no_obstacles(storage: Storage, about: About | None = None) -> None:
    """Refuse a card that cannot take our keys, and a `.gitignore` that would leave out our files."""
    check_editable(storage.read_if_there(paths.CARD), storage.location, about)
    with suppress(RepoMissingError):  # a new destination
        storage.check_paths(_SAMPLE_PATHS)
