"""Changing a dataset: the read, decide, swap loop."""

import re
from collections.abc import Callable, Mapping

from shardmill.errors import CheckError, ConflictError, SpecError, StoreError
from shardmill.metadata import paths
from shardmill.metadata.card import parse_card
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import damaged
from shardmill.names import MAX_PARTITIONS
from shardmill.stores.base import Commit, Staging, Store
from shardmill.stores.retries import retried
from shardmill.stores.snapshots import Snapshot, read_snapshot
from shardmill.tables import schemas
from shardmill.units import listed

Changes = Mapping[str, Manifest | None]
_NOT_DATA = re.compile(rf"{paths.META}/.*|(.*/)?\..*|README\.md|LICEN[CS]E(\.\w+)?|lost\+found/.*")


def claim(store: Store) -> Snapshot:
    """Make sure that we can publish to `store` without harming what is there, and return its snapshot."""
    store.prepare()
    snapshot = read_snapshot(store)
    parse_card(snapshot.store.read_versioned(paths.CARD)[0], store.location)
    if snapshot.exists:
        return snapshot
    theirs = [entry.path for entry in snapshot.store.entries() if not _NOT_DATA.fullmatch(entry.path)]
    if theirs and not (snapshot := read_snapshot(store)).exists:  # unless a first publish has just landed
        if any(map(paths.place_of, theirs)):
            raise damaged(f"{store.location}/{paths.HEAD}", "it is missing, though there are shards")
        raise StoreError(
            f"{store.location} already holds files that shardmill did not write ({listed(theirs, 3)}), and publishing "
            f"there would hide them. To import them, run `shardmill push {store.location} --to AN_EMPTY_PLACE`."
        )
    return snapshot


def commit(store: Store, staging: Staging | None, decide: Callable[[Snapshot], Changes], grow: bool = True) -> Snapshot:
    """Apply the changes that `decide` wants on top of the current snapshot, and return the snapshot that follows.

    After a lost race or an unknown outcome everything is read and decided again, so a commit that landed unseen is
    found in the head and not made twice.
    """

    def attempt() -> None:
        base = read_snapshot(store)
        changes = decide(base)
        manifests = [manifest for manifest in changes.values() if manifest]
        check_fits(base, changes, grow)
        if staging and (faults := staging.faults([shard for manifest in manifests for shard in manifest.shards])):
            if read_snapshot(store).version != base.version:
                raise ConflictError(f"{store.location}: another writer committed first.")
            raise shard_faults(store, faults)
        store.commit(
            Commit(base.head if base.exists else None, base.version, base.head.changed(changes), changes), staging
        )

    retried(attempt, conflicts=True)
    store.settle()
    return read_snapshot(store)


def check_fits(base: Snapshot, changes: Changes, grow: bool) -> None:
    """Refuse changes that the rest of the dataset could not be read together with."""
    location, known = base.store.location, base.head.partitions
    if len(known.keys() | changes.keys()) > MAX_PARTITIONS:
        raise SpecError(f"{location}: a dataset holds at most {MAX_PARTITIONS:,} partitions.")
    rest = base.head.changed(dict.fromkeys(changes))
    schema = rest.arrow_schema if rest.schemas else None
    for name, manifest in changes.items():
        if manifest and manifest.schemas and (name not in known or known[name].manifest != manifest.name):
            where = f"{location}, partition {name}"
            own = schemas.unified(map(schemas.load, manifest.schemas), where, grow=True)
            schema = own if schema is None else schemas.unified([schema, own], where, grow)


def shard_faults(store: Store, faults: Mapping[str, str]) -> CheckError:
    named = listed([f"{path} ({fault})" for path, fault in faults.items()], 3)
    return CheckError(f"{store.location} does not hold what was sent: {named}. Nothing was published there.")
