"""Files under a prefix of a bucket on S3, or on a server with its API, such as R2, MinIO or SeaweedFS."""

import base64
import gzip
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import google_crc32c

from shardmill.errors import (
    CheckError,
    ConflictError,
    NotFoundError,
    ShardmillError,
    SpecError,
    StoreError,
    TransientError,
    disk_errors,
)
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.runtime.stopping import call_with_timeout
from shardmill.storage.interface import CopyingStorage, Entry
from shardmill.storage.retries import PreconditionError, is_transient, retry, server_wait, timeout

try:
    import boto3
    import botocore.config
    import botocore.parsers
    import urllib3
    from botocore import exceptions as boto_errors
except ImportError:
    raise SpecError("s3:// needs boto3. Install the extra: shardmill[s3].") from None

T = TypeVar("T")
Response = dict[str, Any]

_BLOCK = 1 << 20
_BROKEN = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    boto_errors.CredentialRetrievalError,
    botocore.parsers.ResponseParserError,
    urllib3.exceptions.HTTPError,
)
_HARMED_ON_THE_WAY = ("BadDigest", "IncompleteBody", "RequestTimeout", "XAmzContentSHA256Mismatch")
_CREDENTIALS_ADVICE = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name an Airflow connection."
_PERMISSIONS_ADVICE = "Reading needs s3:GetObject and s3:ListBucket, and writing also s3:PutObject and s3:DeleteObject."
_ENDPOINT_ADVICE = "For another server than AWS, set AWS_ENDPOINT_URL or the destination's `endpoint`."
_creating = threading.Lock()


class S3Storage(CopyingStorage):
    """A file's version is its ETag. That is the MD5 of its content, unless it came in parts or is encrypted by KMS."""

    keeps_deleted_files = "earlier versions of objects, if the bucket keeps them, and its replicas"

    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self._client = S3Client(location, credentials)
        self._prefix = f"{location.path}/" if location.path else ""
        self._checksums: dict[str, str] = {}  # by version, the CRC32C

    def entries(self, folder: str = "") -> list[Entry]:
        def request(client: Any) -> list[Entry]:
            prefix = self._prefix + (f"{folder}/" if folder else "")
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.location.container, Prefix=prefix)
            return [
                _entry(file["Key"].removeprefix(self._prefix), file["Size"], file, _clock_offset(page))
                for page in pages
                for file in page.get("Contents", ())
                if not file["Key"].endswith("/")  # consoles make such "folders"
            ]

        return sorted(self._client.call(f"listing {folder}/", request), key=lambda entry: entry.path)

    def stat(self, path: str) -> Entry | None:
        found = self._head(path)
        if found is None:
            return None
        entry = _entry(path, found["ContentLength"], found, _clock_offset(found))
        return replace(entry, is_gzipped=found.get("ContentEncoding") == "gzip")

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        """A whole file comes as its content. A range is of the stored bytes, which a `Content-Encoding` makes other."""
        if length == 0:
            return b""
        span = {} if length is None else {"Range": f"bytes={start}-{start + length - 1}"}
        return self._get(path, **span)[0]

    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        with suppress(NotFoundError):
            return self._get(path)
        return None, None

    def checksummed(self, entry: Entry) -> Entry | None:
        """Listings have no checksum, and the only one that every server checks is MD5.

        So `upload` stores a file's CRC32C beside its MD5. That counts while the server vouches for the same MD5, and
        any other file is read back.
        """
        version = entry.version
        if version not in self._checksums:
            found = self._head(entry.path)
            if found is None:
                return None
            version = self._note_checksum(found, found["Metadata"]) or self._read_back(entry.path)
        return replace(entry, crc32c=self._checksums[version]) if version else None

    def prepare(self, private: bool) -> None:
        """Commits rest on conditional writes, and some servers take the conditions without checking them."""
        self.entries(paths.PARTIAL)  # fails if there is no such bucket, which a write makes some servers create
        probe = paths.new_partial()
        self.write(probe, b"{}")
        try:
            for condition, stale in (("If-None-Match", None), ("If-Match", _Sums.of([b"other"]).md5)):
                with suppress(ConflictError):
                    retry(partial(self.swap, probe, b"[]", stale))
                    raise StoreError(
                        f"{self.location}: the server ignores {condition} on a write, so two writers could overwrite "
                        "each other's commits. Nothing was sent.",
                        "Upgrade the server, or publish elsewhere.",
                    )
        finally:
            self.delete(probe)

    def write(self, path: str, data: bytes) -> None:
        self._client.call(f"writing {path}", partial(self._put, path, data))

    def swap(self, path: str, data: bytes, version: str | None) -> None:
        condition = {"IfMatch": f'"{version}"'} if version else {"IfNoneMatch": "*"}
        try:
            self._client.call_once(f"writing {path}", partial(self._put, path, data, **condition))
        except NotFoundError as error:  # the file that was to be written over
            raise ConflictError(str(error)) from None
        except PreconditionError as error:
            error.version = version
            raise

    def upload(self, path: str, file: Path, crc32c: str, name: str) -> None:
        with disk_errors(file), file.open("rb") as stream:
            sums = _Sums.of(iter(partial(stream.read, _BLOCK), b""))
        if sums.crc32c != crc32c:
            raise CheckError(f"{name} was damaged on this disk: expected crc32c {crc32c}, found {sums.crc32c}.")

        def send(client: Any) -> Any:
            with file.open("rb") as body:
                return client.put_object(
                    **self._key(path),
                    Body=body,
                    ContentMD5=sums.content_md5,  # the server refuses other bytes
                    ContentType="application/vnd.apache.parquet",
                    Metadata=sums._asdict(),
                )

        self._note_checksum(self._client.call(f"uploading {name}", send), sums._asdict())

    def copy(self, source: str, target: str) -> None:
        self._client.call(
            f"copying {source}", lambda client: client.copy_object(**self._key(target), CopySource=self._key(source))
        )

    def delete_once(self, path: str) -> None:
        with suppress(NotFoundError):
            self._client.call_once(f"deleting {path}", lambda client: client.delete_object(**self._key(path)))

    def _key(self, path: str) -> dict[str, str]:
        return {"Bucket": self.location.container, "Key": self._prefix + path}

    def _head(self, path: str) -> Response | None:
        with suppress(NotFoundError):
            found: Response = self._client.call(path, lambda client: client.head_object(**self._key(path)))
            return found
        return None

    def _get(self, path: str, **span: str) -> tuple[bytes, str]:
        def request(client: Any) -> tuple[bytes, str]:
            found = client.get_object(**self._key(path), **span)
            stored, is_packed = found["Body"].read(), found.get("ContentEncoding") == "gzip" and not span
            return gzip.decompress(stored) if is_packed else stored, _version(found)

        return self._client.call(path, request)

    def _put(self, path: str, data: bytes, client: Any, **condition: str) -> None:
        client.put_object(
            **self._key(path),
            **condition,
            Body=data,
            ContentMD5=_Sums.of([data]).content_md5,
            ContentType="text/markdown; charset=utf-8" if path.endswith(".md") else "application/json",
            CacheControl="no-store",  # or a cache before the bucket would serve an old head
        )

    def _note_checksum(self, found: Response, sums: dict[str, str]) -> str | None:
        """Keep the CRC32C that came with a file if the server vouches for its MD5, and then return the version."""
        sums = {key.lower(): value for key, value in sums.items()}
        hides_md5 = found.get("ServerSideEncryption", "").startswith("aws:kms")  # it was checked on arrival
        if "crc32c" not in sums or not (hides_md5 or _version(found) == sums.get("md5")):
            return None
        self._checksums[_version(found)] = sums["crc32c"]
        return _version(found)

    def _read_back(self, path: str) -> str:
        """Keep the CRC32C of what the server sends. Return the file's version, which is empty if it has gone."""

        def request(client: Any) -> str:
            found = client.get_object(**self._key(path))
            self._checksums[_version(found)] = _Sums.of(found["Body"].iter_chunks(_BLOCK)).crc32c
            return _version(found)

        with suppress(NotFoundError):
            return self._client.call(path, request)
        return ""


class _Sums(NamedTuple):
    md5: str
    crc32c: str

    @classmethod
    def of(cls, blocks: Iterable[bytes]) -> "_Sums":
        md5, crc32c = hashlib.md5(usedforsecurity=False), 0
        for block in blocks:
            md5.update(block)
            crc32c = google_crc32c.extend(crc32c, block)
        return cls(md5.hexdigest(), f"{crc32c:08x}")

    @property
    def content_md5(self) -> str:
        return base64.b64encode(bytes.fromhex(self.md5)).decode()


def _version(found: Response) -> str:
    return str(found["ETag"]).strip('"')


def _entry(path: str, size: int, found: Response, clock_offset: float) -> Entry:
    return Entry(path, size, _version(found), changed=found["LastModified"].timestamp() + clock_offset)


def _clock_offset(response: Response) -> float:
    """How far this machine's clock is ahead of the server's. With that added, a file's age is right on any machine."""
    date = response["ResponseMetadata"]["HTTPHeaders"].get("date")
    return time.time() - parsedate_to_datetime(date).timestamp() if date else 0


@lru_cache(maxsize=16)
def _connect(settings: str, environment: tuple[object, ...], seconds: float, process: int) -> Any:
    """One client for each identity and process: connections must not cross a fork."""
    given = json.loads(settings)
    endpoint = given.pop("endpoint_url")
    session = boto3.Session(**given)
    config = botocore.config.Config(
        signature_version="s3v4" if session.get_credentials() else botocore.UNSIGNED,  # a public bucket needs none
        retries={"total_max_attempts": 1},  # our own retries are logged, and honour waits
        request_checksum_calculation="when_required",  # not every server takes the client's own checksums
        response_checksum_validation="when_required",
        connect_timeout=seconds,
        read_timeout=seconds,
        max_pool_connections=64,
    )
    return session.client("s3", endpoint_url=endpoint, config=config)


class S3Client:
    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        own = credentials if "endpoint_url" in credentials else {}  # a source's connection may be for another store
        self._settings = json.dumps({**own, "endpoint_url": location.endpoint or own.get("endpoint_url")})

    def call(self, what: str, request: Callable[[Any], T]) -> T:
        """As `call_once`, but transient errors are retried."""

        def attempt() -> T:
            try:
                return self.call_once(what, request)
            except ConflictError as error:  # a 409 without a condition: another request had the key at that instant
                raise TransientError(str(error)) from None

        return retry(attempt)

    def call_once(self, what: str, request: Callable[[Any], T]) -> T:
        where = f"{self.location}: {what}"
        try:
            return call_with_timeout(partial(request, self._connection))
        except boto_errors.ClientError as error:
            raise self._refusal(where, error.response) from None
        except _BROKEN as error:
            raise TransientError(f"{where}: the connection failed ({type(error).__name__}).") from None
        except boto_errors.BotoCoreError as error:  # such as a profile that does not exist
            raise StoreError(f"{where}: {' '.join(str(error).split()).rstrip('.')}.") from None

    @property
    def _connection(self) -> Any:
        environment = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        with _creating:
            try:
                return _connect(self._settings, environment, timeout(), os.getpid())
            except ValueError as error:
                raise SpecError(f"{self.location}: {error}. An endpoint is a URL such as https://host:9000.") from None

    def _refusal(self, where: str, response: Response) -> ShardmillError:
        status, error = response["ResponseMetadata"]["HTTPStatusCode"], response.get("Error", {})
        code = error.get("Code")
        said = f"{where}: {status} {(error.get('Message') or code or 'error').rstrip('.')}."
        connection = self._connection.meta
        endpoint_advice = [_ENDPOINT_ADVICE] if connection.endpoint_url.endswith(".amazonaws.com") else []
        if code == "NoSuchBucket":
            finding = f"{self.location}: the bucket {self.location.container} does not exist."
            return StoreError(finding, " ".join(["Create it first.", *endpoint_advice]))
        if status == 404:
            return NotFoundError(said)
        if status == 412:
            return PreconditionError(said)
        if status == 409:
            return ConflictError(said)
        if is_transient(status) or code in _HARMED_ON_THE_WAY:  # the client makes a 500 of an error inside a 200
            headers = {name.title(): value for name, value in response["ResponseMetadata"]["HTTPHeaders"].items()}
            return TransientError(said, server_wait(headers))
        if status not in (401, 403):
            return StoreError(said)
        if connection.config.signature_version is botocore.UNSIGNED:
            return StoreError(f"{said} It found no AWS credentials.", " ".join([_CREDENTIALS_ADVICE, *endpoint_advice]))
        return StoreError(said, " ".join([_PERMISSIONS_ADVICE, *endpoint_advice]))
