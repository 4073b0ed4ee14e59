"""Files in a dataset repo on the Hugging Face Hub."""

import copy
import io
import math
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast
from urllib.parse import unquote, urljoin, urlsplit

import requests
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    RepoFile,
    hf_hub_url,
)
from huggingface_hub.errors import BadRequestError

from shardmill.errors import NotFoundError, RepoMissingError, SpecError, StoreError, TimedOutError
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.parquet.decoding import Span
from shardmill.runtime.units import counted, list_some
from shardmill.storage.hub_client import HubClient, XetRefusalError
from shardmill.storage.interface import BranchingStorage, Copy, Delete, Edit, Entry, Revision, Uploaded, Write, crc32c
from shardmill.storage.retries import PreconditionError, retry, timeout

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_PARENT_DIGITS = 40  # the Hub takes the start of an id, and older clients take no more than this
_DATASET_SERVER = "https://datasets-server.huggingface.co"
_PAGE = 1000  # entries of a listing
_FEWEST_FILES_A_COMMIT = 10
# In a listing or an upload the client sits out a 429 by itself, for up to five minutes, so those get more time-outs.
_PATIENCE = 5
_BYTES_A_TIME_OUT = 10_000_000  # an upload that is slower than this has stalled

_EXPIRED = (400, 401, 403, 404, 410)  # what a storage host may answer to an old signature
_MAX_REDIRECTS = 10


class HubStorage(BranchingStorage):
    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self.client = HubClient(location, credentials)
        self._branch = unquote(location.revision or "main")
        self._downloads = Downloads(self.client)

    def latest(self) -> Self:
        return self.at(self._last_commit(self._branch))

    def at(self, revision: str | None) -> Self:
        pinned = copy.copy(self)
        pinned.revision = revision or self.revision
        return pinned

    def root(self) -> Self:
        whole = copy.copy(self)
        whole.location = self.location.root
        return whole

    def of_config(self, name: str) -> Self:
        folder = copy.copy(self)
        folder.location = replace(self.location, path=name)
        return folder

    def link(self) -> str:
        page = f"{self.client.api.endpoint}/datasets/{self.location.container}"
        return f"{page}/commit/{self.revision}" if self.revision else page

    def entries(self, folder: str = "") -> list[Entry]:
        def attempt() -> list[Entry]:
            in_repo = self._in_repo(folder).rstrip("/") or None
            tree = iter(self.client.api.list_repo_tree(**self._where, path_in_repo=in_repo, recursive=True))
            files: list[RepoFile] = []
            while page := self.client.call_once(f"listing {folder}/", lambda: list(islice(tree, _PAGE)), _PATIENCE):
                files += [file for file in page if isinstance(file, RepoFile)]
            return sorted(map(self._entry, files), key=lambda entry: entry.path)

        try:
            return retry(attempt)
        except RepoMissingError:
            raise
        except NotFoundError:
            return []

    def stat(self, path: str) -> Entry | None:
        api = self.client.api
        found = self.client.call(
            "reading paths", lambda: api.get_paths_info(**self._where, paths=[self._in_repo(path)])
        )
        return next((self._entry(file) for file in found if isinstance(file, RepoFile)), None)

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        def request() -> bytes:
            url = hf_hub_url(**self._where, filename=self._in_repo(path), endpoint=self.client.api.endpoint)
            is_pinned = bool(_COMMIT.fullmatch(self.revision or ""))
            return self._downloads.read(url, None if length is None else (start, length), is_pinned)

        return self.client.call(path, request, patience=math.inf)  # it times out by itself, once it stalls

    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        pinned = self if self.revision else self.latest()
        return pinned.read_if_there(path), pinned.revision

    def checksummed(self, entry: Entry) -> Entry | None:
        """Listings have a checksum only for files in LFS. The others are small, and are read."""
        if entry.sha256 or entry.crc32c:
            return entry
        content = self.read_if_there(entry.path)
        return None if content is None else replace(entry, crc32c=f"{crc32c(io.BytesIO(content)):08x}")

    def prepare(self, private: bool) -> None:
        self._refuse_other_branch()
        api, repo = self.client.api, self.client.repo
        try:
            self.client.call("checking access", lambda: api.auth_check(**repo, write=True))
        except RepoMissingError:
            self.client.call("creating the repo", lambda: api.create_repo(**repo, private=private, exist_ok=True))
            self.client.call("checking access", lambda: api.auth_check(**repo, write=True))

    def is_public(self) -> bool:
        api, name = self.client.api, self.location.container
        return not self.client.call("reading the repo", lambda: api.dataset_info(name, expand=["private"])).private

    def check_card(self, card: bytes) -> None:
        def request() -> None:
            asked = {"content": card.decode(), "repoType": "dataset"}
            try:
                self.client.send("POST", f"{self.client.api.endpoint}/api/validate-yaml", json=asked)
            except BadRequestError as error:
                reasons = " ".join(found["message"] for found in error.response.json().get("errors", ()))
                if not reasons:  # the fault is not the card's
                    raise
                raise SpecError(
                    f"{self.location} would refuse the dataset card: {reasons.rstrip('.')}. Nothing was sent.",
                    "Correct that key where it comes from: the spec's `card`, or the repo's README.md.",
                ) from None

        self.client.call("checking the card", request)

    def ask_row_counts(self, config: str | None, server: str | None) -> Any:
        """It is asked only once, since the caller has other ways to the answer."""
        server = server or os.environ.get("SHARDMILL_DATASETS_SERVER")
        if not server and self.client.api.endpoint != "https://huggingface.co":
            return None  # a token for another Hub is not to be sent to this one's server
        url = f"{(server or _DATASET_SERVER).rstrip('/')}/size"
        query = {"dataset": self.location.container, **({"config": config} if config else {})}
        return self.client.call_once(url, lambda: self.client.send("GET", url, params=query).json())

    def check_paths(self, samples: Sequence[str]) -> None:
        additions = [CommitOperationAdd(self._in_repo(path), b"") for path in samples]  # of which nothing is sent
        api, repo = self.client.api, self.client.repo
        self.client.call("checking paths", lambda: api.preupload_lfs_files(**repo, additions=additions), _PATIENCE)
        self._refuse_ignored(additions)

    def upload(self, files: Mapping[str, Path | bytes]) -> list[Uploaded]:
        api, repo = self.client.api, self.client.repo

        def request() -> list[Uploaded]:
            additions = [CommitOperationAdd(self._in_repo(path), content) for path, content in files.items()]
            api.preupload_lfs_files(**repo, additions=additions, num_threads=8)
            self._refuse_ignored(additions)
            return list(map(Uploaded, files, additions))

        size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())
        what = f"uploading {max(files)}"
        try:
            return self.client.call(what, request, _PATIENCE + size / _BYTES_A_TIME_OUT)
        except XetRefusalError as error:
            # If the refusal was the Hub's, asking it for Xet's token once more brings the reason.
            token_url = f"{api.endpoint}/api/datasets/{self.location.container}/xet-write-token/main"
            self.client.call(what, lambda: self.client.send("GET", token_url))
            raise StoreError(
                f"{error} The token may write to the repo, but the Hub's storage refused the upload.",
                "See whether the account's storage quota is full.",
            ) from None

    def commit(self, edits: Sequence[Edit], message: str, parent: str | None = None, branch: str | None = None) -> None:
        self._refuse_other_branch()
        api, where = self.client.api, {**self.client.repo, "revision": branch}
        operations = [_operation(edit, self._in_repo(edit.path)) for edit in edits]
        additions = [operation for operation in operations if isinstance(operation, CommitOperationAdd)]
        what = f"{'saving a checkpoint of' if branch else 'committing'} {counted(len(edits), 'file')}"
        # A staging branch is ours alone. Its copy of the .gitignore stays even once the user has mended the main one.
        rules = "# nothing is ignored" if branch else None
        self.client.call_once(
            what, lambda: api.preupload_lfs_files(**where, additions=additions, gitignore_content=rules), _PATIENCE
        )
        self._refuse_ignored(additions)
        header: dict[str, Any] = {"parent_commit": parent and parent[:_PARENT_DIGITS], "commit_message": message}
        try:
            self.client.call_once(what, lambda: api.create_commit(**where, **header, operations=operations))
        except PreconditionError as error:
            error.version = parent or self._last_commit(branch or self._branch)
            raise
        except TimedOutError as error:
            self.files_a_commit = max(_FEWEST_FILES_A_COMMIT, min(self.files_a_commit, len(edits)) // 2)
            if len(edits) > BranchingStorage.files_a_commit:  # only a partition cannot be divided
                raise TimedOutError(f"{error} If so many are too many, raise `shard_size`.") from None
            raise

    def revisions(self) -> list[Revision]:
        commits = self.client.call("listing commits", lambda: self.client.api.list_repo_commits(**self._where))
        return [Revision(commit.commit_id, commit.created_at) for commit in commits]

    def last_change(self, entries: Iterable[Entry]) -> float:
        """A listing has no times, so this is that of the repo's last commit."""
        return self.revisions()[0].time.timestamp()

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

    def tags(self) -> list[str]:
        """A tag's `target_commit` is of no use: it may be the id of the tag object, at which nothing can be read."""
        refs = self.client.call("listing tags", lambda: self.client.api.list_repo_refs(**self.client.repo))
        return sorted(ref.name for ref in refs.tags)

    def create_tag(self, name: str, revision: str) -> None:
        api, repo = self.client.api, self.client.repo
        self.client.call(
            f"creating tag {name}", lambda: api.create_tag(**repo, tag=name, revision=revision, exist_ok=True)
        )

    def delete_tag(self, name: str) -> None:
        with suppress(NotFoundError):
            self.client.call(f"deleting tag {name}", lambda: self.client.api.delete_tag(**self.client.repo, tag=name))

    def destroy(self, sha256s: Collection[str]) -> None:
        api, repo = self.client.api, self.client.repo

        def request() -> None:
            files = [file for file in api.list_lfs_files(**repo) if file.file_oid in sha256s]
            api.permanently_delete_lfs_files(**repo, lfs_files=files, rewrite_history=False)

        self.client.call("destroying files", request, _PATIENCE)

    def squash(self) -> None:
        api, repo = self.client.api, self.client.repo
        self.client.call("squashing the history", lambda: api.super_squash_history(**repo), _PATIENCE)

    def _in_repo(self, path: str) -> str:
        """All the configs of a repo share the card at its root."""
        return path if path == paths.CARD else posixpath.join(self.location.path, path)

    def _entry(self, file: RepoFile) -> Entry:
        path = file.path.removeprefix(f"{self.location.path}/")
        return Entry(path, file.size, file.blob_id, sha256=file.lfs.sha256 if file.lfs else None)

    def _last_commit(self, branch: str) -> str | None:
        api, name = self.client.api, self.location.container
        return self.client.call("reading the repo", lambda: api.dataset_info(name, revision=branch, expand=["sha"])).sha

    def _refuse_ignored(self, additions: Sequence[CommitOperationAdd]) -> None:
        """The client would commit the other files without these, and say nothing."""
        if ignored := [addition.path_in_repo for addition in additions if addition._should_ignore]:
            raise StoreError(
                f"{self.location}: the repo's .gitignore would leave files such as "
                f"{list_some(ignored, 3)} out of a commit.",
                "Remove the lines that match them, or the whole .gitignore, and run again.",
            )

    def _refuse_other_branch(self) -> None:
        if self._branch != "main":
            raise SpecError(f"{self.location}: shardmill publishes to a repo's main branch only.")

    @property
    def _where(self) -> dict[str, Any]:
        return {**self.client.repo, "revision": self.revision or self._branch}


def _operation(edit: Edit, path: str) -> CommitOperation:
    match edit:
        case Write(_, data):
            return CommitOperationAdd(path, data)
        case Uploaded(_, addition):
            return copy.copy(cast(CommitOperationAdd, addition))  # the client marks it as spent
        case Copy(_, revision):
            return CommitOperationCopy(path, path, src_revision=revision)
        case Delete():
            return CommitOperationDelete(path)


@lru_cache(maxsize=1)
def _session(process: int) -> requests.Session:
    """A session for signed addresses, which are credentials: the Hub's client would write them to the host's log."""
    session = requests.Session()
    session.auth = lambda request: request  # or a `.netrc` could add a password
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session


class Downloads:
    def __init__(self, client: HubClient) -> None:
        self._client = client
        self._signed: dict[str, str | None] = {}  # by the Hub's own address, which has the revision

    def read(self, url: str, span: Span | None, is_pinned: bool) -> bytes:
        """The signed address of a file that cannot change is used until it expires, since it costs no quota."""
        if span and is_pinned:
            if url not in self._signed:
                _, self._signed[url] = self._resolve("HEAD", url, None)
            if signed := self._signed.get(url):
                try:
                    return _read_signed(signed, span)
                except requests.HTTPError as error:
                    if error.response is None or error.response.status_code not in _EXPIRED:
                        raise
                    self._signed.pop(url, None)
        response, signed = self._resolve("GET", url, span)
        return _read_signed(signed, span) if signed else _part(response.content, response.status_code, span)

    def _resolve(self, method: str, url: str, span: Span | None) -> tuple[Any, str | None]:
        """Return the Hub's last response, and the address on another host to which that leads, if any."""
        for _ in range(_MAX_REDIRECTS):
            response = self._client.send(method, url, _headers(span), follow_redirects=False)
            if not response.is_redirect:
                return response, None
            target = urljoin(url, response.headers.get("Location", ""))
            if urlsplit(target)[:2] != urlsplit(url)[:2]:
                return response, target
            url = target
        raise StoreError(f"{url} redirects more than {_MAX_REDIRECTS} times.")


def _read_signed(url: str, span: Span | None) -> bytes:
    with _session(os.getpid()).get(url, headers=_headers(span), timeout=timeout(), stream=True) as response:
        response.raise_for_status()
        return _part(b"".join(response.iter_content(1 << 20)), response.status_code, span)


def _headers(span: Span | None) -> dict[str, str]:
    if span is None:
        return {}
    start, length = span
    return {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}


def _part(content: bytes, status: int, span: Span | None) -> bytes:
    has_ignored_range = status == 200
    return content[span[0] : sum(span)] if span and has_ignored_range else content
