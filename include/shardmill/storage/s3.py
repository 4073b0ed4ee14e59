"""Files under a prefix of a bucket on S3, or on a server with its API, such as R2, MinIO or SeaweedFS."""

import base64
import gzip
import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from shardmill.errors import CheckError, ConflictError, NotFoundError, SpecError, StoreError, disk_errors
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.storage.interface import CopyingStorage, Entry
from shardmill.storage.retries import PreconditionError, retry
from shardmill.storage.s3_client import Response, S3Client

_BLOCK = 1 << 20
_DIRECTORY_BUCKET = ("--x-s3", "--xa-s3")  # how its name ends, and that of its access point


class S3Storage(CopyingStorage):
    """A file's version is its ETag. That is the MD5 of its content, unless it came in parts or is encrypted by KMS."""

    keeps_deleted_files = "earlier versions of objects, if the bucket keeps them, and its replicas"

    def __init__(self, location: Location, credentials: Credentials) -> None:
        if location.container.endswith(_DIRECTORY_BUCKET):
            raise SpecError(
                f"{location}: {location.container} is a directory bucket (S3 Express), which takes no MD5 to check a "
                "file by.",
                "Use a general purpose bucket. `aws s3 cp --recursive` copies files between the two.",
            )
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
        """Try what a commit will need: conditional writes, whose conditions some servers ignore, and a copy."""
        self.entries(paths.PARTIAL)  # fails if there is no such bucket, which a write makes some servers create
        probe, copied = paths.new_partial(), paths.new_partial()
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
            self.copy(probe, copied)  # which takes more rights than a write, such as kms:Decrypt
            self.delete(copied)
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
