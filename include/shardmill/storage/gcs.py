"""Files under a prefix of a Google Cloud Storage bucket."""

import base64
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from google.cloud import storage

from shardmill.errors import ConflictError, NotFoundError, StoreError
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.storage.gcs_client import PERMISSIONS, GcsClient, Options
from shardmill.storage.interface import Entry, ObjectStorage
from shardmill.storage.retries import PreconditionError

_UPLOAD_BUFFER = 16 << 20  # the client's default holds 100 MiB for each upload
_FIELDS = "items(name,size,generation,crc32c,contentEncoding),nextPageToken"


class GcsStorage(ObjectStorage):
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
        options = {} if length is None else span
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
            generation=generation,
            is_gzipped=blob.content_encoding == "gzip",
        )
