"""Destinations as a test sees them: from behind, without going through shardmill."""

import hashlib
import itertools
import json
import os
import re
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill

_numbers = itertools.count()


class Place:
    server = None

    def shards(self):
        return {path: data for path, data in self.files().items() if path.endswith(".parquet")}

    def globbed(self, column="id"):
        """What a reader that globs for Parquet files would see."""
        tables = (pq.read_table(pa.BufferReader(data)) for _, data in sorted(self.shards().items()))
        return [value for table in tables for value in table[column].to_pylist()]

    def head(self):
        return self.files().get("_shardmill/head.json")

    def published(self):
        """The manifest of each partition: what destinations with the same rows share, though each has its own log."""
        return {name: summary["manifest"] for name, summary in json.loads(self.head()).get("partitions", {}).items()}

    def edit_head(self, edit):
        """Change the head as another release might have, with a checksum that fits."""
        head = json.loads(self.head())
        del head["checksum"]
        edit(head)
        body = json.dumps(head).encode()[:-1]
        self.put("_shardmill/head.json", body + b',"checksum":"%s"}' % hashlib.sha256(body).hexdigest()[:20].encode())

    def flip_byte(self, path, position):
        data = bytearray(self.files()[path])
        data[position] ^= 0x10
        self.put(path, bytes(data))

    def traffic(self):
        """The bytes served since the log of requests was last cleared."""
        return sum(request.sent for request in self.server.requests)


class Folder(Place):
    def __init__(self, root):
        self.root, self.location = Path(root), str(root)

    def another(self):
        return Folder(f"{self.root}-{next(_numbers)}")

    def files(self):
        return {
            path.relative_to(self.root).as_posix(): path.read_bytes() for path in self.root.rglob("*") if path.is_file()
        }

    def put(self, path, data):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).unlink(missing_ok=True)
        if data is not None:
            (self.root / path).write_bytes(data)

    def stamps(self):
        """Something for each shard that changes if it is sent again."""
        return {path: (self.root / path).stat().st_mtime_ns for path in self.shards()}


class Bucket(Place):
    def __init__(self, server):
        self.server, self.prefix = server, f"sets/d{next(_numbers)}/"
        self.location = f"gs://bucket/{self.prefix[:-1]}"

    def another(self):
        return Bucket(self.server)

    def files(self):
        objects = list(self.server.buckets["bucket"].items())
        return {name.removeprefix(self.prefix): stored.data for name, stored in objects if name.startswith(self.prefix)}

    def put(self, path, data):
        if data is None:
            del self.server.buckets["bucket"][self.prefix + path]
        else:
            self.server.put("bucket", self.prefix + path, data)

    def stamps(self):
        return {path: self.server.buckets["bucket"][self.prefix + path].generation for path in self.shards()}


class S3Bucket(Bucket):
    def __init__(self, server, bucket="bucket"):
        self.server, self.bucket, self.prefix = server, bucket, f"sets/d{next(_numbers)}/"
        self.location = f"s3://{bucket}/{self.prefix[:-1]}"

    def another(self):
        return S3Bucket(self.server, self.bucket)

    def _listing(self):
        pages = self.server.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix)
        files = (file for page in pages for file in page.get("Contents", ()) if not file["Key"].endswith("/"))
        return {file["Key"].removeprefix(self.prefix): file for file in files}

    def _get(self, path):
        return self.server.client.get_object(Bucket=self.bucket, Key=self.prefix + path)["Body"].read()

    def files(self):
        return {path: self._get(path) for path in self._listing()}

    def shards(self):
        return {path: self._get(path) for path in self._listing() if path.endswith(".parquet")}

    def put(self, path, data, **options):
        if data is None:
            self.server.client.delete_object(Bucket=self.bucket, Key=self.prefix + path)
        else:
            self.server.client.put_object(Bucket=self.bucket, Key=self.prefix + path, Body=data, **options)

    def stamps(self):
        """Times are in whole seconds, so the uploads are counted too."""
        sent = [request.target for request in self.server.requests if request.route == "upload"]
        return {
            path: (file["LastModified"], len([target for target in sent if Path(path).stem in target]))
            for path, file in self._listing().items()
            if path.endswith(".parquet")
        }


class Repo(Place):
    def __init__(self, server):
        self.server, self.name = server, f"acme/d{os.getpid()}-{next(_numbers)}"
        self.location = f"hf://datasets/{self.name}"

    @property
    def repo(self):
        return self.server.repos[self.name]

    def another(self):
        return Repo(self.server)

    def files(self):
        return {path: file.data for path, file in self.repo.files().items()} if self.name in self.server.repos else {}

    def put(self, path, data):
        self.server.put(self.name, {path: data}, private=True)

    def stamps(self):
        sent = [request.target for request in self.server.requests if request.route == "upload"]
        return {
            path: len([to for to in sent if re.search(self.repo.files()[path].sha256, to)]) for path in self.shards()
        }


def load_dataset(place, **options):
    """`datasets.load_dataset` with an empty cache, which a warm one would let hide a broken card."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False
    return datasets.load_dataset(
        getattr(place, "name", place.location), cache_dir=tempfile.mkdtemp(dir=_cache_root()), **options
    )


def _cache_root():
    (root := Path(os.environ["HF_HOME"], "empty")).mkdir(parents=True, exist_ok=True)
    return root


def store_partitions(folder, tables, names=None):
    """Store a dataset of many partitions in one step, which is far quicker than a push for each."""
    from shardmill.metadata import paths
    from shardmill.metadata.head import Summary
    from shardmill.metadata.manifest import Manifest
    from shardmill.parquet.writing.groups import encode_group
    from shardmill.parquet.writing.shards import OpenShard
    from shardmill.pipeline.push import push_settings
    from shardmill.runtime.threads import ThreadPool

    names = names or [f"{number:04d}" for number in range(len(tables))]
    shardmill.push(tables[0], folder.location, names[0])
    settings = push_settings(folder.location, "train", True, {"effort": "fast"})
    summaries = {}
    for name, columns in zip(names[1:], tables[1:], strict=True):
        with ThreadPool(1) as pool:
            group = encode_group(pa.table(columns), settings, pool)
        shard = OpenShard(folder.root / "shard", ("train", name, 0, 0), group.schema)
        shard.write(shard.add(group))
        encoded = shard.finish()
        folder.put(encoded.shard.path, encoded.file.read_bytes())
        encoded.file.unlink()
        manifest = Manifest(partition=name, splits={"train": encoded.part})
        folder.put(paths.manifest(name, manifest.name), manifest.dump())
        summaries[name] = json.loads(Summary.of(manifest).dump())
    folder.edit_head(lambda head: head["partitions"].update(summaries))


def parquet_bytes(data, **options):
    pq.write_table(pa.table(data), sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()
