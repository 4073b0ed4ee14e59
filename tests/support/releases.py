"""Putting what an earlier release stored at a test's destination, and a training state that it saved."""

from pathlib import Path

import shardmill
from tests.support.places import Folder, Repo

FIXTURES = Path(__file__).parents[1] / "fixtures"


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


# Saved one batch into an epoch of the snapshot that held a, b and c as they first were.
EARLY_STATE = {
    "snapshot": "0d43b4ae939305e8a979",
    "revision": None,
    "split": "train",
    "shuffle": True,
    "seed": 4,
    "epoch": 0,
    "rank": 0,
    "world_size": 1,
    "remainder": "drop",
    "share": [0, 11],
    "rows": 2,
}
REST_OF_EARLY_EPOCH = [[20, 12], [3, 11], [1, 5], [21, 2], [4]]


def resumed(place, revision):
    batches = shardmill.load(place.location).batches(2, shuffle=True)
    batches.load_state_dict(EARLY_STATE | {"revision": revision})
    return [batch["id"].tolist() for batch in batches]
