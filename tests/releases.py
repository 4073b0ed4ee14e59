"""Putting what an earlier release stored at a test's destination."""

from pathlib import Path

from tests.places import Folder, Repo

FIXTURES = Path(__file__).with_name("fixtures")


def store_fixture(place, name):
    files = Folder(FIXTURES / name).files()
    if isinstance(place, Repo):
        gone = dict.fromkeys(place.files().keys() - {".gitattributes"})
        place.server.put(place.name, gone | files)
    else:
        for path, data in files.items():
            place.put(path, data)
    return place


def store_replaced(place):
    """Store a, b and c, replace a and drop b. On the Hub, return the revision from before the replacement."""
    if not isinstance(place, Repo):
        store_fixture(place, "format-1-replaced")
        return None
    revision = store_fixture(place, "format-1-hub/1").repo.branches["main"]
    store_fixture(place, "format-1-hub/2")
    store_fixture(place, "format-1-hub/3")
    return revision
