"""Files under a prefix of a Google Cloud Storage bucket."""

import base64
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.api_core.retry import Retry
from google.auth import exceptions as auth_errors
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from shardmill.errors import ConflictError, NotFoundError, ShardmillError, StoreError, TransientError
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.runtime.stopping import call_with_timeout
from shardmill.storage.interface import Entry, RenamingStorage
from shardmill.storage.retries import PreconditionError, is_transient, refusal_text, retry, server_wait, timeout

_UPLOAD_BUFFER = 16 << 20  # the client's default holds 100 MiB for each upload
_FIELDS = "items(name,size,generation,updated,crc32c,md5Hash,contentEncoding),nextPageToken"
T = TypeVar("T")
Options = dict[str, Any]  # for one of the client's methods

PERMISSIONS = [f"storage.objects.{verb}" for verb in ("create", "delete", "get", "list")]
_CREDENTIALS_ADVICE = (
    "Set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, or name an Airflow connection "
    "in the spec."
)
_BILLING_ADVICE = "Name the project that pays: `billing_project` in a destination, or SHARDMILL_BILLING_PROJECT."
_BROKEN = (requests.RequestException, urllib3.exceptions.HTTPError, DataCorruption, auth_errors.TransportError)
_creating = threading.Lock()


class GcsStorage(RenamingStorage):
    keeps_deleted_files = "the bucket's soft-deleted objects (7 days by default) and earlier versions of objects"

    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self._client = GcsClient(location, credentials)
        self._prefix = f"{location.path}/" if location.path else ""

    def link(self) -> str:
        folder = f"{self.location.container}/{self.location.path}".rstrip("/")
        return f"https://console.cloud.google.com/storage/browser/{quote(folder)}"

    def entries(self, folder: str = "") -> list[Entry]:
        def request(how: Options) -> list[storage.Blob]:
            prefix = self._prefix + (f"{folder}/" if folder else "")
            return list(self._client.bucket.list_blobs(prefix=prefix, fields=_FIELDS, **how))

        blobs = self._client.call(f"listing {folder}/", request)
        return [self._entry(blob) for blob in blobs if not blob.name.endswith("/")]  # consoles make such "folders"

    def stat(self, path: str) -> Entry | None:
        blob = self._client.call(path, lambda how: self._client.bucket.get_blob(self._prefix + path, **how))
        return self._entry(blob) if blob else None

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        """A whole file comes as its content. A range is of the stored bytes, which a `Content-Encoding` makes other."""
        span = {"start": start, "end": start + (length or 0) - 1, "checksum": None, "raw_download": True}
        options = {} if length is None else span | {"single_shot_download": True}  # not in steps of 8 kB
        return bytes(self._client.call(path, lambda how: self._blob(path).download_as_bytes(**options, **how)))

    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        def request(how: Options) -> tuple[bytes, str]:
            blob = self._blob(path)
            return blob.download_as_bytes(**how), str(blob.generation)

        with suppress(NotFoundError):
            return self._client.call(path, request)
        return None, None

    def prepare(self, private: bool) -> None:
        client = self._client
        try:
            granted = client.call("checking access", lambda how: client.bucket.test_iam_permissions(PERMISSIONS, **how))
        except NotFoundError:
            raise StoreError(
                f"{self.location}: the bucket {self.location.container} does not exist. Create it first."
            ) from None
        if set(granted) < set(PERMISSIONS):
            # Access that is granted on a prefix alone does not show on the bucket, so only a write can tell.
            probe = paths.new_partial()
            self.write(probe, b"")
            self.delete(probe)

    def write(self, path: str, data: bytes) -> None:
        self._client.call(f"writing {path}", lambda how: self._send(path, data, **how))

    def swap(self, path: str, data: bytes, version: str | None) -> None:
        generation = int(version or 0)
        try:
            self._client.call_once(
                f"writing {path}", lambda how: self._send(path, data, if_generation_match=generation, **how)
            )
        except PreconditionError as error:
            error.version = version
            raise

    def upload(self, path: str, file: Path, crc32c: str, name: str) -> None:
        def send(how: Options) -> None:
            blob = self._blob(path)
            blob.chunk_size = _UPLOAD_BUFFER
            blob.crc32c = base64.b64encode(bytes.fromhex(crc32c)).decode()  # the server refuses other bytes
            blob.upload_from_filename(str(file), content_type="application/vnd.apache.parquet", checksum=None, **how)

        self._client.upload(f"uploading {name}", send)

    def move(self, source: str, target: str) -> None:
        def request(how: Options) -> None:
            self._client.bucket.move_blob(self._blob(source), self._prefix + target, **how)

        self._client.call(f"moving {source}", request)

    def delete(self, path: str, generation: str | None = None) -> bool:
        condition = {} if generation is None else {"if_generation_match": int(generation)}
        try:
            self._client.call(f"deleting {path}", lambda how: self._blob(path).delete(**condition, **how))
        except (NotFoundError, ConflictError):
            return False
        return True

    def _blob(self, path: str) -> storage.Blob:
        return self._client.bucket.blob(self._prefix + path)

    def _send(self, path: str, data: bytes, **how: Any) -> None:
        blob = self._blob(path)
        blob.cache_control = "no-store"  # or a public bucket would serve an old head for an hour
        kind = "text/markdown; charset=utf-8" if path.endswith(".md") else "application/json"
        blob.upload_from_string(data, content_type=kind, checksum="crc32c", **how)

    def _entry(self, blob: storage.Blob) -> Entry:
        generation = str(blob.generation)
        return Entry(
            blob.name.removeprefix(self._prefix),
            blob.size,
            version=generation,
            crc32c=base64.b64decode(blob.crc32c).hex() if blob.crc32c else None,
            md5=base64.b64decode(blob.md5_hash).hex() if blob.md5_hash else None,  # a composed object has none
            generation=generation,
            changed=blob.updated.timestamp(),
            is_gzipped=blob.content_encoding == "gzip",
        )


class _Connection(NamedTuple):
    client: storage.Client
    why_anonymous: str | None


@lru_cache(maxsize=16)
def _connect(settings: str, emulator: str | None, process: int) -> _Connection:
    """One client for each identity and process: connections must not cross a fork."""
    given = json.loads(settings)
    try:
        connection = _Connection(storage.Client(project=given.get("project"), credentials=_identity(given)), None)
    except auth_errors.DefaultCredentialsError as error:  # a public bucket needs none
        connection = _Connection(storage.Client.create_anonymous_client(), error.args[0])
    session = connection.client._http
    if not getattr(session, "is_mtls", False):
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return connection


def _identity(credentials: Credentials) -> Any:
    if not credentials.get("key"):
        return None
    from google.oauth2 import service_account

    try:
        return service_account.Credentials.from_service_account_info(credentials["key"])
    except (ValueError, auth_errors.GoogleAuthError):
        # The library's own message may quote the key.
        raise StoreError("the connection's key is not a valid service account key.") from None


class _UploadLostError(StoreError):
    """The server has given an upload up, or refused its checksum. Sending the last block again would not help."""


class _EachRequest(Retry):  # type: ignore[misc]
    """Has the client make each request of an upload through a function of ours."""

    def __init__(self, call: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._call = call

    def __call__(self, request: Callable[[], Any], on_error: object = None) -> Callable[[], Any]:
        return partial(self._call, request)


class GcsClient:
    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self._settings = json.dumps(credentials)
        self._payer = location.billing_project or os.environ.get("SHARDMILL_BILLING_PROJECT") or None
        self._why_anonymous: str | None = None  # of the last request

    @property
    def bucket(self) -> storage.Bucket:
        return self._client.bucket(self.location.container, user_project=self._payer)

    def call(self, what: str, request: Callable[[Options], T]) -> T:
        """As `call_once`, but transient errors are retried."""
        return retry(partial(self.call_once, what, request))

    def call_once(self, what: str, request: Callable[[Options], T]) -> T:
        options = {"retry": None, "timeout": timeout()}  # our own retries are logged, and honour waits
        with self._starting_over(what):
            return call_with_timeout(partial(request, options))

    def upload(self, what: str, send: Callable[[Options], object]) -> None:
        """Make an upload of several requests, each of which is retried by itself, so that the upload resumes."""

        def call_once(request: Callable[[], Any]) -> Any:
            with self._translate_errors(what):
                return call_with_timeout(request)

        def attempt() -> None:
            each_request = _EachRequest(lambda request: retry(partial(call_once, request)))
            with self._starting_over(what):
                send({"retry": each_request, "timeout": timeout()})

        retry(attempt)

    @property
    def _client(self) -> storage.Client:
        with _creating:
            client, self._why_anonymous = _connect(self._settings, os.environ.get("STORAGE_EMULATOR_HOST"), os.getpid())
        return client

    def _end_anonymity(self) -> str | None:
        """After a refusal, return why no credentials were found, if none were, and have the next request look again."""
        if self._why_anonymous:
            _connect.cache_clear()
        return self._why_anonymous

    @contextmanager
    def _starting_over(self, what: str) -> Iterator[None]:
        """For a call that is tried again from its start, which may well mend a lost upload."""
        try:
            with self._translate_errors(what):
                yield
        except _UploadLostError as error:
            raise TransientError(str(error)) from None

    @contextmanager
    def _translate_errors(self, what: str) -> Iterator[None]:
        where = f"{self.location}: {what}"
        try:
            yield
        except (GoogleAPICallError, InvalidResponse) as error:
            status = error.response.status_code if error.response is not None else error.code
            raise self._refusal(where, int(status or 500), error.response) from None
        except _BROKEN as error:
            raise TransientError(f"{where}: the connection failed ({type(error).__name__}).") from None
        except auth_errors.GoogleAuthError as error:
            # A metadata server that does not answer is reported as a lasting failure, with the true cause beneath.
            if error.retryable or isinstance(error.__cause__, auth_errors.TransportError):
                raise TransientError(f"{where}: Google could not issue a token.") from None
            is_anonymous = isinstance(error, auth_errors.InvalidOperation)  # a 401 has made the client seek a token
            reason = self._end_anonymity() if is_anonymous else None
            said = f"{where}: no usable Google credentials ({reason or error.args[0]})."
            raise StoreError(said, _CREDENTIALS_ADVICE) from None

    def _refusal(self, where: str, status: int, response: requests.Response | None) -> ShardmillError:
        said = refusal_text(where, status, _reason(response))
        is_piece = response is not None and "upload_id=" in response.url
        if status == 410 or "CRC32C" in said or (status == 404 and is_piece):
            return _UploadLostError(said)
        if status == 404:
            return NotFoundError(said)
        if status == 412:
            return PreconditionError(said)
        if is_transient(status):
            return TransientError(said, server_wait(getattr(response, "headers", {})))
        if status == 400 and "requester pays" in said.lower():
            return StoreError(said, _BILLING_ADVICE)
        if status not in (401, 403):
            return StoreError(said)
        if reason := self._end_anonymity():
            return StoreError(f"{said} It found no usable Google credentials ({reason}).", _CREDENTIALS_ADVICE)
        return StoreError(said, f"These credentials need {', '.join(PERMISSIONS)}.")


def _reason(response: Any) -> str:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        return str(response.json()["error"]["message"])
    is_plain = response is not None and response.headers.get("Content-Type", "").startswith("text/")  # of a download
    return response.text[:300] if is_plain else ""
