"""Google Cloud Storage's JSON API: generations, preconditions, checksums, paging and moves."""

import base64
import gzip
import hashlib
import itertools
import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

import google_crc32c

from shardmill.runtime.caching import cached_property
from tests.support.servers.base import Refusal, Reply, Server, ranged, route

BUCKET = "/storage/v1/b/([^/]+)"


@dataclass
class Stored:
    data: bytes
    generation: int
    crc32c: str
    written: float
    encoding: str | None = None
    updated: datetime = field(default_factory=lambda: datetime.now(UTC))

    @cached_property
    def md5(self):
        return base64.b64encode(hashlib.md5(self.data).digest()).decode()


def checksum(data):
    return base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()


class GcsServer(Server):
    def reset(self):
        super().reset()
        self.buckets = {"bucket": {}}
        self.read_only = False
        self.write_interval = 0  # the real service allows one write a second to a name
        self.anonymous = "write"  # what a request without a token may do: "write", as in an emulator, "read" or None
        self.requester_pays = False
        self.gives_md5 = True  # a composite object has none, and a benchmark has no core to spare for it
        self._uploads, self._finished = {}, {}
        self._counter = itertools.count(time.time_ns() // 1000)

    def refusal(self, error):
        return Reply(error.status, {"error": {"code": error.status, "message": error.message}}, error.headers)

    def put(self, bucket, name, data, encoding=None):
        self.buckets[bucket][name] = Stored(data, next(self._counter), checksum(data), time.monotonic(), encoding)

    def admitted(self, request):
        if request.route not in ("token", "upload_piece"):  # the address of an upload is its credential
            allowed = ("read", "write") if request.method == "GET" else ("write",)
            if self._is_anonymous(request) and self.anonymous not in allowed:
                raise Refusal(401, "Anonymous caller does not have access to the Google Cloud Storage object.")
            if self.requester_pays and "userProject" not in request.query:
                raise Refusal(400, "Bucket is a requester pays bucket but no user project provided.")
        return super().admitted(request)

    @staticmethod
    def _is_anonymous(request):
        return "Authorization" not in request.headers

    def _bucket(self, name, writing=False):
        if name not in self.buckets:
            raise Refusal(404, "The specified bucket does not exist.")
        if writing and self.read_only:
            raise Refusal(403, "Caller does not have storage.objects.create access to the object.")
        return self.buckets[name]

    def _object(self, bucket, name, query):
        found = self._bucket(bucket).get(name)
        if not found or query.get("generation", str(found.generation)) != str(found.generation):
            raise Refusal(404, f"No such object: {bucket}/{name}")
        return found

    def _check_generation(self, bucket, name, query):
        current = self._bucket(bucket, writing=True).get(name)
        if "ifGenerationMatch" in query and int(query["ifGenerationMatch"]) != (current.generation if current else 0):
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")

    def _check_write(self, bucket, name, query):
        self._check_generation(bucket, name, query)
        current = self.buckets[bucket].get(name)
        if current and time.monotonic() - current.written < self.write_interval:
            raise Refusal(429, "The object exceeded the rate limit for object mutation operations.")

    def _resource(self, bucket, name):
        found = self.buckets[bucket][name]
        facts = {"size": str(len(found.data)), "generation": str(found.generation), "crc32c": found.crc32c}
        facts |= {"md5Hash": found.md5} if self.gives_md5 else {}
        facts["updated"] = found.updated.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        facts |= {"contentEncoding": found.encoding} if found.encoding else {}
        return {"kind": "storage#object", "bucket": bucket, "name": name, "metageneration": "1", **facts}

    def _create(self, bucket, metadata, query, data):
        name = metadata.get("name") or query["name"]
        self._check_write(bucket, name, query)
        if metadata.get("crc32c") not in (None, found := checksum(data)):
            raise Refusal(400, f'Provided CRC32C "{metadata["crc32c"]}" doesn\'t match calculated CRC32C "{found}".')
        self.put(bucket, name, data[: len(data) // 2] if self.truncating and re.search(self.truncating, name) else data)
        return self._resource(bucket, name)

    @route("POST", "/token")
    def token(self, request):
        return {"access_token": "ya29.issued-by-the-test-server", "expires_in": 3600, "token_type": "Bearer"}

    @route("GET", f"{BUCKET}/iam/testPermissions")
    def permissions(self, request, bucket):
        self._bucket(bucket)
        asked = re.findall(r"permissions=([\w.]+)", request.target)
        may_write = not self.read_only and (self.anonymous == "write" or not self._is_anonymous(request))
        return {"permissions": [name for name in asked if may_write or name.endswith(("get", "list"))]}

    @route("GET", f"{BUCKET}/o")
    def list(self, request, bucket):
        prefix, after = request.query.get("prefix", ""), request.query.get("pageToken", "")
        names = sorted(name for name in self._bucket(bucket) if name.startswith(prefix) and name > after)
        page = {"items": [self._resource(bucket, name) for name in names[: self.page_size]]} if names else {}
        return page | ({"nextPageToken": names[self.page_size - 1]} if names[self.page_size :] else {})

    @route("GET", f"{BUCKET}/o/([^/]+)")
    def stat(self, request, bucket, name):
        self._object(bucket, name, request.query)
        return self._resource(bucket, name)

    @route("GET", f"/download{BUCKET}/o/([^/]+)")
    def download(self, request, bucket, name):
        found = self._object(bucket, name, request.query)
        headers = {"X-Goog-Generation": found.generation, "X-Goog-Hash": f"crc32c={found.crc32c}"}
        headers |= {"X-Goog-Stored-Content-Length": len(found.data)}
        if found.encoding:
            headers |= {"X-Goog-Stored-Content-Encoding": found.encoding}
            if "gzip" not in request.headers.get("Accept-Encoding", ""):  # unpacked on the way, and never in part
                return Reply(200, gzip.decompress(found.data), headers)
            headers |= {"Content-Encoding": found.encoding}
        return ranged(request, found.data, headers)

    @route("POST", f"/upload{BUCKET}/o")
    def upload(self, request, bucket):
        if request.query["uploadType"] == "resumable":
            self._bucket(bucket, writing=True)
            self._uploads[key := str(next(self._counter))] = (request.json(), request.query, bytearray())
            return Reply(headers={"Location": f"{self.url}/upload/storage/v1/b/{bucket}/o?upload_id={key}"})
        boundary = re.search(r'boundary="?([^"]+)', request.headers["Content-Type"])[1].encode()
        _, metadata, media, _ = (b"\r\n" + request.body).split(b"\r\n--" + boundary)
        return self._create(
            bucket, json.loads(metadata.partition(b"\r\n\r\n")[2]), request.query, media.partition(b"\r\n\r\n")[2]
        )

    @route("PUT", f"/upload{BUCKET}/o")
    def upload_piece(self, request, bucket):
        key = request.query["upload_id"]
        if key in self._finished:
            return self._finished[key]
        if key not in self._uploads:
            raise Refusal(410, "The upload has expired.")
        metadata, query, data = self._uploads[key]
        first, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers["Content-Range"]).groups()
        data[int(first or len(data)) :] = request.body
        if str(len(data)) != total:
            return Reply(308, headers={"Range": f"bytes=0-{len(data) - 1}"})
        del self._uploads[key]
        self._finished[key] = self._create(bucket, metadata, query, bytes(data))
        return self._finished[key]

    @route("POST", f"{BUCKET}/o/([^/]+)/moveTo/o/([^/]+)")
    def move(self, request, bucket, source, target):
        found = self._object(bucket, source, {})
        self._check_write(bucket, target, request.query)
        del self.buckets[bucket][source]
        self.buckets[bucket][target] = Stored(found.data, next(self._counter), found.crc32c, time.monotonic())
        return self._resource(bucket, target)

    @route("DELETE", f"{BUCKET}/o/([^/]+)")
    def delete(self, request, bucket, name):
        self._object(bucket, name, request.query)
        self._check_generation(bucket, name, request.query)
        del self.buckets[bucket][name]
        return Reply(204)
