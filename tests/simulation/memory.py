"""Each kind of storage in memory, at mem://objects-<name>, mem://objects-copying-<name> and mem://commits-<name>.

This file and its entry in the table of schemes are all that shardmill needs in order to use them.
"""

import copy
import hashlib
import itertools
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import wraps
from pathlib import Path

import google_crc32c

from shardmill.errors import ConflictError, NotFoundError
from shardmill.locations import Scheme
from shardmill.storage.interface import (
    BranchingStorage,
    Copy,
    CopyingStorage,
    Entry,
    ObjectStorage,
    RenamingStorage,
    Revision,
    Storage,
    Uploaded,
    Write,
)

SCHEME = Scheme("memory", "tests.simulation.memory:open_memory", "mem://", r"[^/]+", "mem://name")


@dataclass(frozen=True)
class File:
    data: bytes
    generation: str
    changed: float = 0


@dataclass
class Disk:
    """What one location holds. An object storage has one revision, which changes in place."""

    revisions: dict = field(default_factory=lambda: {"r0": {}})
    branches: dict = field(default_factory=lambda: {"main": "r0"})
    tags: dict = field(default_factory=dict)
    history: list = field(default_factory=lambda: [Revision("r0", datetime.fromtimestamp(0, UTC))])
    counter: itertools.count = field(default_factory=lambda: itertools.count(1))

    @property
    def files(self):
        return self.revisions[self.branches["main"]]

    def file(self, data):
        return File(data, str(next(self.counter)))

    def add_revision(self, branch, files):
        revision = f"r{next(self.counter)}"
        self.revisions[revision], self.branches[branch] = files, revision
        if branch == "main":
            self.history.insert(0, Revision(revision, datetime.fromtimestamp(time.time(), UTC)))


class Memory:
    """The disks of one simulation, and the gate through which it sees, and may disturb, every call."""

    disks: dict = {}
    gate = staticmethod(lambda disk, method, path, changes, call: call())


def open_memory(location, credentials):
    kinds = {"commits": Commits, "objects": RenamingObjects, "objects-copying": CopyingObjects}
    return kinds[location.container.rpartition("-")[0]](location)


def gated(changes):
    def decorate(method):
        @wraps(method)
        def call(storage, *arguments, **options):
            path = arguments[0] if arguments and isinstance(arguments[0], str) else options.get("branch") or ""
            name = storage.location.container
            return Memory.gate(name, method.__name__, path, changes, lambda: method(storage, *arguments, **options))

        return call

    return decorate


class Reading(Storage):
    def __init__(self, location):
        self.location = location
        self.disk = Memory.disks.setdefault(location.container, Disk())

    @property
    def files(self):
        revision = self.revision or "main"
        return self.disk.revisions.get((self.disk.tags | self.disk.branches).get(revision, revision), {})

    def entry(self, path):
        file = self.files[path]
        checksum = f"{google_crc32c.value(file.data):08x}"
        return Entry(path, len(file.data), file.generation, crc32c=checksum, generation=file.generation)

    def existing(self, path):
        if path not in self.files:
            raise NotFoundError(f"{self.location}/{path} is not there.")
        return self.files[path]

    def prepare(self, private):
        pass

    @gated(changes=False)
    def entries(self, folder=""):
        return [self.entry(path) for path in sorted(self.files) if path.startswith(f"{folder}/" if folder else "")]

    @gated(changes=False)
    def stat(self, path):
        return self.entry(path) if path in self.files else None

    @gated(changes=False)
    def read(self, path, start=0, length=None):
        return self.existing(path).data[start : None if length is None else start + length]


class Objects(Reading, ObjectStorage):
    def version_of(self, path):
        return self.entry(path).version if path in self.files else None

    def store(self, path, data):
        self.files[path] = self.disk.file(data)

    @gated(changes=False)
    def read_versioned(self, path):
        return getattr(self.files.get(path), "data", None), self.version_of(path)

    @gated(changes=True)
    def write(self, path, data):
        self.store(path, data)

    @gated(changes=True)
    def swap(self, path, data, version):
        if not self.fits(path, version):
            raise ConflictError(f"{self.location}: another writer changed {path} first.")
        self.store(path, data)

    def fits(self, path, version):
        return self.version_of(path) == version

    @gated(changes=True)
    def upload(self, path, file, crc32c, name):
        self.store(path, file.read_bytes())


class RenamingObjects(Objects, RenamingStorage):
    @gated(changes=True)
    def move(self, source, target):
        self.store(target, self.existing(source).data)
        del self.files[source]

    @gated(changes=True)
    def delete(self, path, generation=None):
        if path not in self.files or generation not in (None, self.files[path].generation):
            return False
        del self.files[path]
        return True


class CopyingObjects(Objects, CopyingStorage):
    """Like the weakest of the S3 servers."""

    def entry(self, path):
        file = self.files[path]
        return Entry(path, len(file.data), hashlib.md5(file.data).hexdigest(), changed=file.changed)

    def store(self, path, data):
        self.files[path] = replace(self.disk.file(data), changed=time.time())

    def fits(self, path, version):
        return self.version_of(path) in (version, None)  # MinIO creates a missing key, whatever version is expected

    @gated(changes=False)
    def checksummed(self, entry):
        file = self.files.get(entry.path)
        return file and replace(entry, crc32c=f"{google_crc32c.value(file.data):08x}")

    @gated(changes=True)
    def copy(self, source, target):
        self.store(target, self.existing(source).data)

    @gated(changes=True)
    def delete_once(self, path):
        self.files.pop(path, None)


class Commits(Reading, BranchingStorage):
    @gated(changes=False)
    def latest(self):
        return self.at(self.disk.branches["main"])

    def at(self, revision):
        pinned = copy.copy(self)
        pinned.revision = revision or self.revision
        return pinned

    def read_versioned(self, path):
        pinned = self if self.revision else self.latest()
        return pinned.read_if_there(path), pinned.revision

    @gated(changes=False)
    def upload(self, files):
        return [Uploaded(path, one.read_bytes() if isinstance(one, Path) else one) for path, one in files.items()]

    @gated(changes=True)
    def commit(self, edits, message, parent=None, branch=None):
        branch = branch or "main"
        if branch not in self.disk.branches:
            raise NotFoundError(f"{self.location} has no branch {branch}.")
        if parent not in (None, self.disk.branches[branch]):
            raise ConflictError(f"{self.location}: another writer committed first.")
        files = dict(self.at(branch).files)
        for edit in edits:
            if isinstance(edit, Write | Uploaded):
                files[edit.path] = self.disk.file(edit.data if isinstance(edit, Write) else edit.handle)
            elif isinstance(edit, Copy):
                files[edit.path] = self.at(edit.revision).existing(edit.path)
            else:
                del files[edit.path]
        self.disk.add_revision(branch, files)

    @gated(changes=False)
    def revisions(self):
        ids = [revision.id for revision in self.disk.history]
        return self.disk.history[ids.index(self.revision) if self.revision in ids else 0 :]

    @gated(changes=False)
    def branches(self):
        return sorted(self.disk.branches)

    @gated(changes=True)
    def create_branch(self, name):
        self.disk.branches.setdefault(name, self.disk.branches["main"])

    @gated(changes=True)
    def delete_branch(self, name):
        self.disk.branches.pop(name, None)

    @gated(changes=False)
    def tags(self):
        return sorted(self.disk.tags)

    @gated(changes=True)
    def create_tag(self, name, revision):
        self.disk.tags.setdefault(name, revision)

    @gated(changes=True)
    def delete_tag(self, name):
        self.disk.tags.pop(name, None)

    def root(self):
        return self

    def of_config(self, name):
        raise NotImplementedError

    @gated(changes=True)
    def destroy(self, sha256s):
        """No entry has a SHA-256, so the shards go with the squash."""

    @gated(changes=True)
    def squash(self):
        disk, files = self.disk, self.disk.files
        disk.revisions = {name: disk.revisions[name] for name in (*disk.branches.values(), *disk.tags.values())}
        del disk.revisions[disk.branches["main"]], disk.history[:]
        disk.add_revision("main", files)
