"""Destroying a disk's head and some of its records, and what a repair must then be able to keep."""

import json
import re
from dataclasses import dataclass

from tests.simulation.memory import Memory

HEAD = "_shardmill/head.json"
RECORD = re.compile(r"_shardmill/(?:log/\d+|pending)/(\d+)-(\w+)\.json")


@dataclass(frozen=True)
class Damage:
    head: bytes | None  # as it is now
    certain_tags: dict  # by name, the snapshot or None that a sound record leaves no doubt about
    named_tags: set  # each name and snapshot that some sound record has
    snapshots: set  # those that sound records in the log led to
    is_last_record_sound: bool
    may_hide_a_version: bool  # several records are lost, and so is a manifest or even a record's name
    is_settled: bool  # no commit was pending, and data/ held just the head's shards


def damage(name, draw, shards):
    """Damage a disk whose head has these shards, as `draw` decides. On the Hub, somebody's commit does that."""
    disk = Memory.disks[name]
    files = dict(disk.files)
    records = {path: json.loads(file.data) for path, file in sorted(files.items()) if RECORD.fullmatch(path)}
    landed = landed_paths(files[HEAD].data, records)
    in_place = {path for path in files if path.startswith("data/")} == shards
    logged = [path for path in records if "/log/" in path]

    share = draw.choice([0, 0.2, 0.2, 0.5, 1])
    newest = landed[: draw.choice([0, 0, 1])]
    destroyed = [path for path in records if draw.random() < share or path in newest]
    for path in destroyed:
        # If a commit loses its record before its shards are in place, nothing can show that it was ever made.
        if path in logged and in_place and draw.random() < 0.3:
            del files[path]
        else:
            files[path] = disk.file(b"")
    head = files[HEAD].data
    # Likewise, a dataset without head, log and shards is one that was never published.
    has_log = any(path in files for path in logged)
    head = draw.choice([head, head[:60], b"", b"", None if has_log else b""])
    files[HEAD] = disk.file(head)
    if head is None:
        del files[HEAD]
    if name.startswith("objects"):
        disk.revisions[disk.branches["main"]] = files
    else:
        disk.add_revision("main", files)

    sound = {path: record for path, record in records.items() if path not in destroyed or name.startswith("commits")}
    return Damage(
        head,
        certain_tags(landed, records, sound),
        named_tags={tag for record in sound.values() for tag in record.get("tags", {}).items()},
        snapshots={record["snapshot"] for path, record in sound.items() if path in logged},
        is_last_record_sound=bool(landed) and landed[0] in sound,
        may_hide_a_version=len(records) - len(sound) > 1 and not files.keys() >= {*records, *manifest_paths(records)},
        is_settled=in_place and len(logged) == len(records),
    )


def landed_paths(head, records):
    """The records of the commits that led to a head, newest first."""
    by_name = {RECORD.fullmatch(path)[2]: path for path in records}
    landed, wanted = [], json.loads(head).get("commit")
    while wanted:
        landed.append(by_name[wanted[1]])
        wanted = records[landed[-1]].get("parent")
    return landed


def manifest_paths(records):
    changes = [change for record in records.values() for change in record.get("partitions", {}).items()]
    summaries = [
        (name, change.get(side, {}).get("summary")) for name, change in changes for side in ("before", "after")
    ]
    return [f"_shardmill/manifests/{name}/{summary['manifest']}.json" for name, summary in summaries if summary]


def certain_tags(landed, records, sound):
    last = {name: path for path in reversed(landed) for name in records[path].get("tags", {})}
    attempts = [(path, tag) for path in sound if "/pending/" in path for tag in sound[path].get("tags", {}).items()]
    tags = {name: sound[path]["tags"][name] for name, path in last.items() if path in sound}
    # A pending record may or may not have landed. That casts no doubt on a tag if the log has it, or only sets it.
    return {
        name: snapshot
        for name, snapshot in tags.items()
        if all(
            tag[0] != name or (snapshot and tag[1] in (snapshot, None) and path != last[name]) for path, tag in attempts
        )
    }
