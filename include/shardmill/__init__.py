"""Small, verified Parquet shards for generated ML datasets. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardmill.errors import ShardmillError

if TYPE_CHECKING:
    from shardmill.convert.packing import pack
    from shardmill.pipeline.local import run
    from shardmill.pipeline.push import push
    from shardmill.reader.dataset import load
    from shardmill.reader.mix import mix
    from shardmill.reader.training.trainer import Trainer
    from shardmill.reader.training.trainer_mixin import TrainerMixin
    from shardmill.repository import Repository
    from shardmill.sources.generator import Chunk

__all__ = ["Chunk", "Repository", "ShardmillError", "Trainer", "TrainerMixin", "load", "mix", "pack", "push", "run"]

# Resolved on first use, so that parsing a DAG or printing `--help` does not wait for pyarrow.
_HOMES = {
    "Chunk": "sources.generator",
    "Repository": "repository",
    "Trainer": "reader.training.trainer",
    "TrainerMixin": "reader.training.trainer_mixin",
    "load": "reader.dataset",
    "mix": "reader.mix",
    "pack": "convert.packing",
    "push": "pipeline.push",
    "run": "pipeline.local",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    return getattr(import_module(f"shardmill.{_HOMES[name]}"), name)
