"""Unpublished work on the Hub: a branch for each run, written in few commits and few requests."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import monotonic

from huggingface_hub import CommitOperationAdd

from shardmill.errors import ConflictError, NotFoundError
from shardmill.metadata.manifest import Receipt, Shard
from shardmill.metadata.paths import Note
from shardmill.stores.base import Entry, Staging, Store
from shardmill.stores.hub_client import HubClient
from shardmill.stores.retries import retried

BRANCH_PREFIX = "shardmill-run-"

# An upload costs two API calls however many files it has, and the Hub allows about 1,000 in five minutes. So small
# shards wait in memory for company.
_SMALL_SHARD = 4_000_000
_BATCH_BYTES = 32_000_000
_BATCH_FILES = 64


class HubStaging(Staging):
    def __init__(self, store: Store, client: HubClient, run: str, checkpoint_seconds: float) -> None:
        super().__init__(store, run)
        self._client = client
        self._branch = BRANCH_PREFIX + run
        self._interval = checkpoint_seconds
        self._checkpointed = monotonic()
        self._has_branch = False
        self._lock, self._committing = threading.Lock(), threading.RLock()
        self._small: list[CommitOperationAdd] = []  # not yet uploaded
        self._uncommitted: list[CommitOperationAdd] = []
        self._receipts: dict[str, list[Receipt]] = {}

    def put(self, shard: Shard, file: Path) -> None:
        if shard.size >= _SMALL_SHARD:
            self._upload([CommitOperationAdd(shard.path, file)])
            return
        operation = CommitOperationAdd(shard.path, file.read_bytes())
        with self._committing:  # a checkpoint must not overtake a batch that holds shards of its receipts
            self._small.append(operation)
            if len(self._small) >= _BATCH_FILES or sum(one.upload_info.size for one in self._small) >= _BATCH_BYTES:
                self._upload_small()

    def write(self, note: Note, data: bytes) -> None:
        with self._lock:
            self._uncommitted.append(CommitOperationAdd(f"{self.folder}/{note}", data))

    def leave(self, attempt: str, receipt: Receipt) -> None:
        with self._committing:
            self._receipts.setdefault(attempt, []).append(receipt)
            if monotonic() - self._checkpointed >= self._interval:
                self.flush()

    def flush(self) -> None:
        with self._committing:
            self._upload_small()
            while self._receipts:
                self._write_receipts(*self._receipts.popitem())
            if operations := self._uncommitted[:]:
                retried(lambda: self._commit(operations), conflicts=True)
                with self._lock:
                    del self._uncommitted[: len(operations)]
            self._checkpointed = monotonic()

    def discard(self) -> None:
        api, repo = self._client.api, self._client.repo
        with suppress(NotFoundError):
            self._client.call("deleting the staging branch", lambda: api.delete_branch(**repo, branch=self._branch))
        self._has_branch = False

    def view(self) -> Store:
        return self.store.at(self._branch)

    def _shards_in(self, folder: str) -> Iterable[tuple[str, Entry]]:
        return [(entry.path, entry) for view in (self.view(), self.store) for entry in view.entries(folder)]

    def _upload_small(self) -> None:
        if self._small:
            self._upload(self._small)
            self._small = []

    def _upload(self, operations: list[CommitOperationAdd]) -> None:
        api, repo = self._client.api, self._client.repo
        what = f"uploading {operations[-1].path_in_repo}"
        self._client.call(what, lambda: api.preupload_lfs_files(**repo, additions=operations, num_threads=8))
        with self._lock:
            self._uncommitted += operations

    def _commit(self, operations: list[CommitOperationAdd]) -> None:
        """Safe to repeat after an unknown outcome: every path is named after its content or its attempt."""
        api, repo = self._client.api, self._client.repo
        try:
            with self._client.translated("saving a checkpoint"):
                if not self._has_branch:
                    api.create_branch(**repo, branch=self._branch, exist_ok=True)
                    self._has_branch = True
                api.create_commit(**repo, revision=self._branch, operations=operations, commit_message="Checkpoint")
        except NotFoundError as error:
            if type(error) is not NotFoundError:
                raise
            self._has_branch = False
            raise ConflictError(f"{self.store.location}: another attempt at this run removed its branch.") from None
