"""Spectrograms of WAV files, which the spec hands over as items."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from spectrograms import log_mel, samples_of

from shardmill import Chunk


def generate(chunk: Chunk) -> Iterator[dict[str, Any]]:
    for item in chunk.items:
        with item.open() as stream:
            features = log_mel(*samples_of(stream, item))
        yield {"features": features, "source": [PurePosixPath(item).name] * len(features)}
