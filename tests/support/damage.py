"""A dataset with some history, and the places of its metadata, for the tests that damage it."""

import shardmill
from shardmill import Repository
from tests.support.releases import store_replaced

HEAD = "_shardmill/head.json"


def filled(place, format):
    """Partition a with 100 and 101, and c with 20 and 21, after a replacement and a drop."""
    if format == 1:
        store_replaced(place)
        return place
    for name, rows in {"a": range(6), "b": range(10, 13), "c": [20, 21]}.items():
        shardmill.push({"id": rows}, place.location, name)
    shardmill.push({"id": [100, 101]}, place.location, "a", replace=True)
    Repository(place.location).drop("b")
    return place


def paths_in(place, folder):
    return sorted(path for path in place.files() if path.startswith(f"_shardmill/{folder}/"))
