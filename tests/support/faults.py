"""A destination that stops answering at a chosen step, as it would seem to a process that died there."""

import re

from shardmill.errors import StoreError
from shardmill.storage.folder import FolderStorage
from tests.support.places import Repo

READS = {
    "list",
    "stat",
    "download",
    "permissions",
    "info",
    "tree",
    "history",
    "resolve",
    "paths_info",
    "auth_check",
    "validate_yaml",
}


def before_first_write(place, monkeypatch, path, action, deleting=False):
    """Let something else happen just before a file whose path matches is written, or else deleted, at a destination."""
    if place.server:
        is_repo = isinstance(place, Repo)
        route = "commit" if is_repo else "delete" if deleting else "upload"
        place.server.before_next(
            route, action, matching=f"{place.name}/commit/main" if is_repo else f"{place.prefix}.*{path}"
        )
        return
    waiting = [action]

    def pausing(method):
        def call(storage, file, *arguments, **options):
            if waiting and storage.root == place.root and re.search(path, file):
                waiting.pop()()
            return method(storage, file, *arguments, **options)

        return call

    for name in ("delete",) if deleting else ("write", "swap", "upload"):
        monkeypatch.setattr(FolderStorage, name, pausing(getattr(FolderStorage, name)))


class Outage:
    """A step is a request to a server, or a change to a folder, which has no server to fail in its place."""

    MESSAGE = (
        "the machine died|400|Invalid metadata"  # the Hub's client takes a 400 on the card for a fault of the card
    )

    def __init__(self, place, monkeypatch):
        self._server = place.server
        self.end()
        monkeypatch.setenv("SHARDMILL_RETRIES", "0")
        for name in () if self._server else ("write", "swap", "upload", "move", "delete"):
            monkeypatch.setattr(FolderStorage, name, self._failing(getattr(FolderStorage, name)))

    def begin(self, step, after_applying):
        self.end()
        self._step, self._after_applying = step, after_applying
        if self._server:  # with a status that the Hub's client does not retry by itself
            self._server.fail_always(status=400, skip=step + 1)
            self._server.fail_next(status=400, skip=step, after_applying=after_applying)

    def end(self):
        self._step, self._changes = None, []
        if self._server:
            self._server.faults.clear()
            self._server.requests.clear()

    def steps(self):
        """Those taken since the last `begin` or `end`."""
        return [request.route for request in self._server.requests] if self._server else list(self._changes)

    def _failing(self, method):
        def call(*arguments, **options):
            number = len(self._changes)
            self._changes.append(method.__name__)
            if self._step is None or number < self._step + self._after_applying:
                result = method(*arguments, **options)
            if self._step is not None and number >= self._step:
                raise StoreError("the machine died")
            return result

        return call
