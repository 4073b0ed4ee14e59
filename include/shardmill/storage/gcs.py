"""Files under a prefix of a Google Cloud Storage bucket."""

import base64
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth import exceptions as auth_errors
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from shardmill.errors import ConflictError, NotFoundError, StoreError, TransientError
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.storage.base import Entry, ObjectStorage
from shardmill.storage.retries import is_transient, retried, server_wait, timeout

T = TypeVar("T")

_PERMISSIONS = [f"storage.objects.{verb}" for verb in ("create", "delete", "get", "list")]
_UPLOAD_BUFFER = 16 << 20  # the client's default holds 100 MiB for each upload
_FIELDS = "items(name,size,generation,crc32c),nextPageToken"
_creating = threading.Lock()


@lru_cache(maxsize=16)
def _client(settings: str, emulator: str | None, process: int) -> storage.Client:
    """One client for each identity and process: connections must not cross a fork."""
    given = json.loads(settings)
    identity = None
    if key := given.get("key"):
        from google.oauth2 import service_account

        try:
            identity = service_account.Credentials.from_service_account_info(key)
        except (ValueError, auth_errors.GoogleAuthError):
            # The library's own message may quote the key.
            raise StoreError("the connection's key is not a valid service account key.") from None
    client = storage.Client(project=given.get("project"), credentials=identity)
    for scheme in ("http://", "https://"):
        if not getattr(client._http, "is_mtls", False):
            client._http.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return client


class GcsStorage(ObjectStorage):
    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self._name = location.container
        self._prefix = f"{location.path}/" if location.path else ""
        self._credentials = json.dumps(credentials)

    def link(self) -> str:
        folder = f"{self._name}/{self.location.path}".rstrip("/")
        return f"https://console.cloud.google.com/storage/browser/{quote(folder)}"

    def entries(self, folder: str = "") -> list[Entry]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        blobs = self._call(
            f"listing {folder}/", lambda how: list(self._bucket.list_blobs(prefix=prefix, fields=_FIELDS, **how))
        )
        return [self._entry(blob) for blob in blobs if not blob.name.endswith("/")]  # consoles make such "folders"

    def stat(self, path: str) -> Entry | None:
        blob = self._call(path, lambda how: self._bucket.get_blob(self._prefix + path, **how))
        return self._entry(blob) if blob else None

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        span = {} if length is None else {"start": start, "end": start + length - 1, "checksum": None}
        return bytes(self._call(path, lambda how: self._blob(path).download_as_bytes(**span, raw_download=True, **how)))

    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        def attempt(how: dict[str, Any]) -> tuple[bytes, str]:
            blob = self._blob(path)
            return blob.download_as_bytes(**how), str(blob.generation)

        with suppress(NotFoundError):
            return self._call(path, attempt)
        return None, None

    def prepare(self, private: bool) -> None:
        try:
            granted = self._call("checking access", lambda how: self._bucket.test_iam_permissions(_PERMISSIONS, **how))
        except NotFoundError:
            raise StoreError(f"{self.location}: the bucket {self._name} does not exist. Create it first.") from None
        if set(granted) < set(_PERMISSIONS):
            # Access that is granted on a prefix alone does not show on the bucket, so only a write can tell.
            probe = paths.new_partial()
            self.write(probe, b"")
            self.delete(probe)

    def write(self, path: str, data: bytes) -> None:
        self._call(f"writing {path}", lambda how: self._send(path, data, **how))

    def swap(self, path: str, data: bytes, version: str | None) -> None:
        with self._translated(f"writing {path}"):
            self._send(path, data, if_generation_match=int(version or 0), retry=None, timeout=timeout())

    def upload(self, path: str, file: Path, crc32c: str, name: str) -> None:
        def attempt(how: dict[str, Any]) -> None:
            blob = self._blob(path)
            blob.chunk_size = _UPLOAD_BUFFER
            blob.crc32c = base64.b64encode(bytes.fromhex(crc32c)).decode()  # the server refuses other bytes
            blob.upload_from_filename(str(file), content_type="application/vnd.apache.parquet", checksum=None, **how)

        self._call(f"uploading {name}", attempt)

    def move(self, source: str, target: str) -> None:
        self._call(
            f"moving {source}", lambda how: self._bucket.move_blob(self._blob(source), self._prefix + target, **how)
        )

    def delete(self, path: str, generation: str | None = None) -> bool:
        condition = {} if generation is None else {"if_generation_match": int(generation)}
        try:
            self._call(f"deleting {path}", lambda how: self._blob(path).delete(**condition, **how))
        except (NotFoundError, ConflictError):
            return False
        return True

    @property
    def _bucket(self) -> storage.Bucket:
        with _creating:
            return _client(self._credentials, os.environ.get("STORAGE_EMULATOR_HOST"), os.getpid()).bucket(self._name)

    def _blob(self, path: str) -> storage.Blob:
        return self._bucket.blob(self._prefix + path)

    def _send(self, path: str, data: bytes, **how: Any) -> None:
        blob = self._blob(path)
        blob.cache_control = "no-store"  # or a public bucket would serve an old head for an hour
        kind = "text/markdown; charset=utf-8" if path.endswith(".md") else "application/json"
        blob.upload_from_string(data, content_type=kind, checksum="crc32c", **how)

    def _entry(self, blob: storage.Blob) -> Entry:
        checksum = base64.b64decode(blob.crc32c).hex() if blob.crc32c else None
        generation = str(blob.generation)
        return Entry(
            blob.name.removeprefix(self._prefix), blob.size, generation, crc32c=checksum, generation=generation
        )

    def _call(self, what: str, request: Callable[[dict[str, Any]], T]) -> T:
        def attempt() -> T:
            with self._translated(what):
                return request({"retry": None, "timeout": timeout()})  # our own retries are logged and honour waits

        return retried(attempt)

    @contextmanager
    def _translated(self, what: str) -> Iterator[None]:
        where = f"{self.location}: {what}"
        try:
            yield
        except (GoogleAPICallError, InvalidResponse) as error:
            response = error.response
            status = int(response.status_code if response is not None else error.code or 500)
            said = f"{where}: {status} {_reason(response)}"
            if status == 404:
                raise NotFoundError(said) from None
            if status == 412:
                raise ConflictError(f"{where}: another writer changed it first.") from None
            if is_transient(status) or status == 410 or "CRC32C" in said:  # 410: a resumable upload must start over
                raise TransientError(said, server_wait(getattr(response, "headers", {}))) from None
            advice = f" These credentials need {', '.join(_PERMISSIONS)}." if status in (401, 403) else ""
            raise StoreError(said + advice) from None
        except (
            requests.RequestException,
            urllib3.exceptions.HTTPError,
            DataCorruption,
            auth_errors.TransportError,
        ) as error:
            raise TransientError(f"{where}: the connection failed ({type(error).__name__}).") from None
        except auth_errors.GoogleAuthError as error:
            if error.retryable:
                raise TransientError(f"{where}: Google could not issue a token.") from None
            raise StoreError(
                f"{where}: no usable Google credentials ({error.args[0]}). Set GOOGLE_APPLICATION_CREDENTIALS, run "
                "`gcloud auth application-default login`, or name an Airflow connection in the spec."
            ) from None


def _reason(response: requests.Response | None) -> str:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        return str(response.json()["error"]["message"]).rstrip(".") + "."  # type: ignore[union-attr]
    return f"{getattr(response, 'reason', 'error')}."
