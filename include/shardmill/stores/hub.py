"""A dataset repo on the Hugging Face Hub, where one commit changes everything at once."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self
from urllib.parse import unquote

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    RepoFile,
    get_session,
    hf_hub_url,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from shardmill.errors import NotFoundError, SpecError
from shardmill.metadata import paths
from shardmill.metadata.card import render_card
from shardmill.stores.base import Commit, Entry, Staging, Store
from shardmill.stores.hub_client import HubClient, RepoMissingError
from shardmill.stores.hub_staging import BRANCH_PREFIX, HubStaging
from shardmill.units import listed


class HubStore(Store):
    def __init__(self, repo: str, branch: str | None, credentials: Mapping[str, Any], private: bool) -> None:
        self.client = HubClient(repo, credentials)
        self.location = self.client.location + (f"@{branch}" if branch else "")
        self._branch = unquote(branch or "main")
        self._private = private

    def at(self, revision: str | None = None) -> Self:
        if revision is None and self.revision:
            return self
        api, repo = self.client.api, self.client.repo
        pinned = copy.copy(self)
        pinned.revision = revision or self.client.call(
            "reading the repo", lambda: api.dataset_info(repo["repo_id"], revision=self._branch, expand=["sha"]).sha
        )
        return pinned

    def link(self) -> str:
        page = f"{self.client.api.endpoint}/datasets/{self.client.repo['repo_id']}"
        return f"{page}/commit/{self.revision}" if self.revision else page

    def entries(self, folder: str = "") -> list[Entry]:
        def request() -> list[Entry]:
            found = self.client.api.list_repo_tree(**self._where, path_in_repo=folder or None, recursive=True)
            return sorted((_entry(file) for file in found if isinstance(file, RepoFile)), key=lambda entry: entry.path)

        try:
            return self.client.call(f"listing {folder}/", request)
        except RepoMissingError:
            raise
        except NotFoundError:
            return []

    def stat(self, path: str) -> Entry | None:
        return self._stat_all([path]).get(path)

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        api = self.client.api

        def request() -> bytes:
            headers = build_hf_headers(token=api.token)
            if length is not None:
                headers |= {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
            response = get_session().get(
                hf_hub_url(**self._where, filename=path, endpoint=api.endpoint), headers=headers
            )
            hf_raise_for_status(response)
            whole = length is not None and response.status_code == 200  # a server may ignore a range
            return response.content[start : start + (length or 0)] if whole else response.content

        return self.client.call(path, request)

    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        pinned = self.at()
        with suppress(NotFoundError):
            return pinned.read(path), pinned.revision
        return None, pinned.revision

    def prepare(self) -> None:
        if self._branch != "main":
            raise SpecError(f"{self.location}: shardmill publishes to a repo's main branch only.")
        api, repo = self.client.api, self.client.repo
        try:
            self.client.call("checking access", lambda: api.auth_check(**repo, write=True))
        except RepoMissingError:
            self.client.call("creating the repo", lambda: api.create_repo(**repo, private=self._private, exist_ok=True))
            self.client.call("checking access", lambda: api.auth_check(**repo, write=True))

    def staging(self, run: str, checkpoint_seconds: float = 0) -> Staging:
        return HubStaging(self, self.client, run, checkpoint_seconds)

    def runs(self) -> list[str]:
        refs = self.client.call("listing branches", lambda: self.client.api.list_repo_refs(**self.client.repo))
        return sorted(
            ref.name.removeprefix(BRANCH_PREFIX) for ref in refs.branches if ref.name.startswith(BRANCH_PREFIX)
        )

    def commit(self, commit: Commit, staging: Staging | None) -> None:
        parent = self.at(commit.version)
        operations = parent._file_operations(commit, staging)
        card = parent.read_versioned(paths.CARD)[0]
        if (rendered := render_card(commit.after, card, self.location)) != card:
            operations.append(CommitOperationAdd(paths.CARD, rendered))
        if commit.before is None or commit.before.snapshot != commit.after.snapshot:
            operations.append(CommitOperationAdd(paths.HEAD, commit.after.dump()))
        if not operations:
            return
        verb = "Publish" if any(commit.changes.values()) or not commit.changes else "Drop"
        with self.client.translated("committing"):
            self.client.api.create_commit(
                **self.client.repo,
                operations=operations,
                parent_commit=commit.version,
                commit_message=f"{verb} {listed(list(commit.changes)) or 'the card'}",
            )

    def _file_operations(self, commit: Commit, staging: Staging | None) -> list[CommitOperation]:
        """What turns the shards and manifests at this revision into those of the changed partitions."""
        before = commit.before.partitions if commit.before else {}
        manifests = [manifest for manifest in commit.changes.values() if manifest]
        shards = {shard.path: shard for manifest in manifests for shard in manifest.shards}
        records = {paths.manifest(manifest.partition, manifest.name): manifest.dump() for manifest in manifests}
        replaced = {partition: before[partition] for partition in commit.changes if partition in before}
        folders = {paths.folder_of(path) for path in shards}
        folders |= {paths.shard_folder(split, name) for name, summary in replaced.items() for split in summary.splits}
        present = {entry.path: entry for folder in paths.covering(folders) for entry in self.entries(folder)}

        old = self._stat_all([paths.manifest(name, summary.manifest) for name, summary in replaced.items()])
        operations: list[CommitOperation] = [CommitOperationDelete(path) for path in old if path not in records]
        operations += [
            CommitOperationAdd(path, data)
            for path, data in records.items()
            if path not in old or self.read(path) != data
        ]
        operations += [
            CommitOperationDelete(path)
            for path in present
            if path not in shards and (place := paths.place_of(path)) and place.partition in commit.changes
        ]
        # Copying from the staging branch is the one documented way to commit what another machine uploaded.
        operations += [
            CommitOperationCopy(path, path, src_revision=BRANCH_PREFIX + staging.run)
            for path, shard in shards.items()
            if staging and self.fault(present.get(path), shard)
        ]
        return operations

    def _stat_all(self, wanted: list[str]) -> dict[str, Entry]:
        api = self.client.api
        found = (
            self.client.call("reading paths", lambda: api.get_paths_info(**self._where, paths=wanted)) if wanted else []
        )
        return {file.path: _entry(file) for file in found if isinstance(file, RepoFile)}

    @property
    def _where(self) -> dict[str, Any]:
        return {**self.client.repo, "revision": self.revision or self._branch}


def _entry(file: RepoFile) -> Entry:
    return Entry(file.path, file.size, file.blob_id, sha256=file.lfs.sha256 if file.lfs else None)
