"""Xet's storage service, as far as an upload needs it. It takes blocks of chunks, and then says how they make files."""

import io
import struct

import numpy as np
import pyarrow as pa

from tests.support.servers.base import Refusal, route

_PLAIN, _LZ4, _GROUPED_LZ4 = range(3)
_RECORD = 48  # bytes, in a "shard", which is Xet's word for a list of files
_END_OF_FILES = b"\xff" * 32
_HAS_CHECKS, _HAS_SHA256 = 1 << 31, 1 << 30


def chunks_of(xorb):
    """Each chunk has a header of a version, its stored size, its compression and its own size. A footer follows."""
    stream = io.BytesIO(xorb)
    while (header := stream.read(8))[:1] == b"\0":
        stored = stream.read(int.from_bytes(header[1:4], "little"))
        scheme, size = header[4], int.from_bytes(header[5:], "little")
        data = stored if scheme == _PLAIN else pa.decompress(stored, size, "lz4", asbytes=True)
        yield _ungrouped(data) if scheme == _GROUPED_LZ4 else data


def _ungrouped(data):
    """The bytes were sorted by their position modulo 4."""
    restored = np.empty(len(data), np.uint8)
    restored[np.argsort(np.arange(len(data), dtype=np.uint8) % 4, kind="stable")] = np.frombuffer(data, np.uint8)
    return restored.tobytes()


class XetRoutes:
    # Blocks outlast a `reset`, as they outlast a repo: the client remembers what it has sent, and sends it only once.
    xorbs = {}

    def keep_file(self, repo_name, data):
        raise NotImplementedError

    @route("GET", "/cas/v1/chunks/.+")
    def xet_lookup(self, request):
        raise Refusal(404, "No such chunk")

    @route("POST", "/cas/v1/xorbs/default/([0-9a-f]+)")
    def xet_block(self, request, name):
        is_new = name not in self.xorbs
        self.xorbs[name] = list(chunks_of(request.body))
        return {"was_inserted": is_new}

    @route("POST", "/cas/v1/shards")
    def xet_files(self, request):
        stream = io.BytesIO(request.body[_RECORD:])
        while not (header := stream.read(_RECORD)).startswith(_END_OF_FILES):
            flags, count = struct.unpack_from("<II", header, 32)
            data = b"".join(self._segment(stream.read(_RECORD)) for _ in range(count))
            stream.read(_RECORD * (count * bool(flags & _HAS_CHECKS) + bool(flags & _HAS_SHA256)))
            self.keep_file(request.headers["Authorization"].removeprefix("Bearer xet-"), data)
        return {"result": 1}

    def _segment(self, record):
        *words, _, _, first, stop = struct.unpack("<4Q4I", record)
        return b"".join(self.xorbs["".join(f"{word:016x}" for word in words)][first:stop])
