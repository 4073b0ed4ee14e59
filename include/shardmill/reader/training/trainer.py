"""`shardmill.Trainer`. Importing it brings transformers along, which takes seconds."""

from importlib.util import find_spec
from typing import Any

from shardmill.errors import SpecError
from shardmill.reader.training.trainer_mixin import TrainerMixin


class _WithoutTransformers:
    """It stands in for Trainer, so that `from shardmill import *` works without transformers."""

    def __init__(self, *args: Any, **options: Any) -> None:
        raise SpecError("`shardmill.Trainer` needs transformers: install `transformers[torch]`.")


if find_spec("transformers"):
    from transformers import Trainer as _Parent
else:
    _Parent = _WithoutTransformers


class Trainer(TrainerMixin, _Parent):  # type: ignore[misc]
    """transformers' Trainer, whose `train_dataset` may be a dataset, a mix or a loader of any size."""
