"""A dataset's spec. Airflow parses these every few seconds, so nothing here imports a heavy library."""

from shardmill.spec.keys import Column, DestinationSettings, ReadOptions, Settings, SourceSettings, Spec, Tokens
from shardmill.spec.loading import expand, load_spec, spec_file_of, validate

__all__ = [
    "Column",
    "DestinationSettings",
    "ReadOptions",
    "Settings",
    "SourceSettings",
    "Spec",
    "Tokens",
    "expand",
    "load_spec",
    "spec_file_of",
    "validate",
]
