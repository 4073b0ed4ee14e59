"""Files in a dataset repo on the Hugging Face Hub."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, cast
from urllib.parse import unquote, urlsplit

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

from shardmill.errors import NotFoundError, RepoMissingError, SpecError
from shardmill.locations import Credentials, Location
from shardmill.storage.base import BranchingStorage, Copy, Delete, Edit, Entry, Revision, Uploaded, Write
from shardmill.storage.hub_client import HubClient

_COMMIT = re.compile(r"[0-9a-f]{40}")
_EXPIRED = (400, 401, 403, 404, 410)  # what a storage host may answer to an old signature


class HubStorage(BranchingStorage):
    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self.client = HubClient(location, credentials)
        self._branch = unquote(location.revision or "main")
        self._direct_urls: dict[str, str | None] = {}  # by the Hub's own address, which has the revision

    def latest(self) -> Self:
        api, name = self.client.api, self.location.container
        info = self.client.call(
            "reading the repo", lambda: api.dataset_info(name, revision=self._branch, expand=["sha"])
        )
        return self.at(info.sha)

    def at(self, revision: str | None) -> Self:
        pinned = copy.copy(self)
        pinned.revision = revision or self.revision
        return pinned

    def link(self) -> str:
        page = f"{self.client.api.endpoint}/datasets/{self.location.container}"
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
        api = self.client.api
        found = self.client.call("reading paths", lambda: api.get_paths_info(**self._where, paths=[path]))
        return next((_entry(file) for file in found if isinstance(file, RepoFile)), None)

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        return self.client.call(path, lambda: self._read(path, start, length))

    def _read(self, path: str, start: int, length: int | None) -> bytes:
        api = self.client.api
        url = hf_hub_url(**self._where, filename=path, endpoint=api.endpoint)
        authorized = build_hf_headers(token=api.token)
        if length is None:
            response = get_session().get(url, headers=authorized)
            hf_raise_for_status(response)
            return response.content

        ranged = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        direct = self._direct_url(url, authorized)
        response = get_session().get(direct or url, headers=ranged if direct else authorized | ranged)
        if direct and response.status_code in _EXPIRED:
            self._direct_urls.pop(url, None)
            response = get_session().get(url, headers=authorized | ranged)
        hf_raise_for_status(response)
        if response.status_code == 200:  # a server may ignore a range
            return response.content[start : start + length]
        return response.content

    def _direct_url(self, url: str, headers: Mapping[str, str]) -> str | None:
        """Return the signed address to which the Hub redirects for a large file. It takes no token, and no quota."""
        if not _COMMIT.fullmatch(self.revision or ""):
            return None  # on a branch the file may change
        if url not in self._direct_urls:
            response = get_session().head(url, headers=headers, follow_redirects=False)
            if not response.is_redirect:
                hf_raise_for_status(response)
            target = response.headers.get("Location", "")
            is_elsewhere = urlsplit(target).netloc not in ("", urlsplit(url).netloc)
            self._direct_urls[url] = target if is_elsewhere else None
        return self._direct_urls.get(url)

    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        pinned = self if self.revision else self.latest()
        return pinned.read_if_there(path), pinned.revision

    def prepare(self, private: bool) -> None:
        self._refuse_other_branch()
        api, repo = self.client.api, self.client.repo
        try:
            self.client.call("checking access", lambda: api.auth_check(**repo, write=True))
        except RepoMissingError:
            self.client.call("creating the repo", lambda: api.create_repo(**repo, private=private, exist_ok=True))
            self.client.call("checking access", lambda: api.auth_check(**repo, write=True))

    def upload(self, files: Mapping[str, Path | bytes]) -> list[Uploaded]:
        api, repo = self.client.api, self.client.repo
        additions = [CommitOperationAdd(path, content) for path, content in files.items()]
        what = f"uploading {additions[-1].path_in_repo}"
        self.client.call(what, lambda: api.preupload_lfs_files(**repo, additions=additions, num_threads=8))
        return [Uploaded(addition.path_in_repo, addition) for addition in additions]

    def commit(self, edits: Sequence[Edit], message: str, parent: str | None = None, branch: str | None = None) -> None:
        self._refuse_other_branch()
        with self.client.translated("saving a checkpoint" if branch else "committing"):
            self.client.api.create_commit(
                **self.client.repo,
                operations=[_operation(edit) for edit in edits],
                revision=branch,
                parent_commit=parent,
                commit_message=message,
            )

    def revisions(self) -> list[Revision]:
        commits = self.client.call("listing commits", lambda: self.client.api.list_repo_commits(**self._where))
        return [Revision(commit.commit_id, commit.created_at) for commit in commits]

    def branches(self) -> list[str]:
        refs = self.client.call("listing branches", lambda: self.client.api.list_repo_refs(**self.client.repo))
        return sorted(ref.name for ref in refs.branches)

    def create_branch(self, name: str) -> None:
        api, repo = self.client.api, self.client.repo
        self.client.call("creating a branch", lambda: api.create_branch(**repo, branch=name, exist_ok=True))

    def delete_branch(self, name: str) -> None:
        api, repo = self.client.api, self.client.repo
        with suppress(NotFoundError):
            self.client.call("deleting the staging branch", lambda: api.delete_branch(**repo, branch=name))

    def _refuse_other_branch(self) -> None:
        if self._branch != "main":
            raise SpecError(f"{self.location}: shardmill publishes to a repo's main branch only.")

    @property
    def _where(self) -> dict[str, Any]:
        return {**self.client.repo, "revision": self.revision or self._branch}


def _operation(edit: Edit) -> CommitOperation:
    match edit:
        case Write(path, data):
            return CommitOperationAdd(path, data)
        case Uploaded(_, addition):
            return cast(CommitOperationAdd, addition)
        case Copy(path, revision):
            return CommitOperationCopy(path, path, src_revision=revision)
        case Delete(path):
            return CommitOperationDelete(path)


def _entry(file: RepoFile) -> Entry:
    return Entry(file.path, file.size, file.blob_id, sha256=file.lfs.sha256 if file.lfs else None)
