"""A dataset's spec. Airflow parses these every few seconds, so nothing here imports a heavy library."""

from shardmill.spec.keys import Column, Destination, ReadOptions, Settings, Source, Spec, Tokens
from shardmill.spec.loading import expand, load_spec, validated

__all__ = [
    "Column",
    "Destination",
    "ReadOptions",
    "Settings",
    "Source",
    "Spec",
    "Tokens",
    "expand",
    "load_spec",
    "validated",
]
