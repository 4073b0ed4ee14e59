"""A partition's own inputs, and whether they are complete yet."""

import time
from collections.abc import Sequence

from shardmill.inputs.listing import contents_of, find
from shardmill.locations import Credentials, Location
from shardmill.runtime.units import human_duration
from shardmill.spec.keys import SourceSettings


def input_patterns(patterns: Sequence[str], partition: str) -> list[str]:
    return [pattern.replace("{partition}", partition) for pattern in patterns]


def missing_marker(source: SourceSettings, partition: str, credentials: Credentials) -> str | None:
    """Return the marker that says that a partition's input is complete, if the source has one and it is not there."""
    if source.wait is None or source.wait.marker is None:
        return None
    (marker,) = input_patterns([source.wait.marker], partition)
    return None if find(Location.parse(marker), credentials).entries else marker


def awaited_input(source: SourceSettings, partition: str, credentials: Credentials) -> str | None:
    """Say what a run still waits for: its marker or, without one, inputs that have stopped changing."""
    if source.wait is None or source.wait.marker:
        return missing_marker(source, partition, credentials)
    for pattern in input_patterns(source.patterns, partition):
        found = find(Location.parse(pattern), credentials)
        if not contents_of(found, source.exclude).files:
            return pattern
        seconds = source.wait.still_seconds
        if seconds and time.time() - found.storage.last_change(found.entries) < seconds:
            return f"{pattern} to stay unchanged for {human_duration(seconds)}"
    return None
