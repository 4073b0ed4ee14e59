"""What makes transformers' Trainer read through a loader, and keep that loader's state in each checkpoint."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardmill.errors import SpecError
from shardmill.reader.buffer import Batch
from shardmill.reader.dataset import Dataset
from shardmill.reader.mix import Mix
from shardmill.reader.random_access import rows_of_batch

if TYPE_CHECKING:
    from transformers import Trainer as _Base

    from shardmill.reader.training.loader import Loader
else:
    _Base = object

_STATE_FILE = "shardmill_loader.json"
_HOOKS = ("_init_training_state", "_save_optimizer_and_scheduler", "get_resumed_dataloader")


@dataclass(frozen=True)
class _Collating:
    """A loader whose batches are functions that collate. Trainer calls a collator in its own thread, and so do we."""

    loader: "Loader"
    dataset: Dataset | Mix  # Trainer logs its length

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return (collate() for collate in self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class TrainerMixin(_Base):  # type: ignore[misc]
    """Put this before a subclass of Trainer, as in `class Mine(shardmill.TrainerMixin, Seq2SeqTrainer)`.

    `train_dataset` may then be a dataset, a mix or a loader, of any size. Anything else is left to Trainer.
    """

    _loader: "Loader | None" = None  # of the present training
    _checkpoint: str | None = None  # from which that goes on

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        from transformers.trainer_utils import get_last_checkpoint

        parent = super()
        if not all(hasattr(parent, hook) for hook in _HOOKS):
            raise SpecError("this version of transformers cannot resume a loader. The tested one is 5.27.")
        for data in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
            _check_has_rows(data, "eval_dataset")
        is_latest = resume_from_checkpoint is True
        self._checkpoint = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint or None
        return super().train(self._checkpoint or is_latest or None, *args, **options)

    def get_train_dataloader(self) -> Any:
        from shardmill.reader.training.loader import Loader

        data, args = self.train_dataset, self.args
        if isinstance(data, Loader):
            return data
        if not isinstance(data, Dataset | Mix):
            _check_has_rows(data, "train_dataset")
            return super().get_train_dataloader()
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise SpecError(
                f"train_sampling_strategy={args.train_sampling_strategy!r} would read every row by its number.",
                "Give Trainer batches by length: train_dataset=dataset.loader(max_tokens=..., length=...).",
            )
        collator = self._get_collator_with_removed_columns(self.data_collator, description="Training")
        options: dict[str, Any] = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "columns": self._columns_used(data),
            "transform": partial(_collated if args.dataloader_num_workers else _to_be_collated, collator),
            **self._ranks_of_data(),
        }
        if isinstance(data, Mix):
            steps = max(args.max_steps * args.gradient_accumulation_steps, (self._saved_state() or {}).get("done", 0))
            loader = data.loader(self._train_batch_size, steps, **options)
        else:
            shuffle = args.train_sampling_strategy == "random"
            options |= {"drop_last": args.dataloader_drop_last, "remainder": "even"}
            loader = data.loader(self._train_batch_size, shuffle, **options)
        return loader if args.dataloader_num_workers else _Collating(loader, data)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        _check_has_rows(self.eval_dataset if eval_dataset is None else eval_dataset, "eval_dataset")
        return super().get_eval_dataloader(eval_dataset)

    def _columns_used(self, data: Dataset | Mix) -> list[str] | None:
        """Trainer would remove the others, so they are not fetched."""
        if not self.args.remove_unused_columns:
            return None
        return [name for name in data.schema.names if name in self._signature_columns] or None

    def _ranks_of_data(self) -> dict[str, int]:
        """Neighbouring ranks that share a model read the same rows, as in accelerate's own loaders."""
        if self.get_sp_size() > 1:
            raise SpecError("DeepSpeed's sequence parallelism needs a `DataLoader`. Use transformers' own Trainer.")
        sharing = self.get_tp_size() * self.get_cp_size()
        return {"rank": self.args.process_index // sharing, "world_size": self.args.world_size // sharing}

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """On other ranks an epoch has other steps, so what is left to do is counted from the loader's state."""
        from shardmill.reader.training.loader import Loader

        loader = dataloader.loader if isinstance(dataloader, _Collating) else dataloader
        self._loader = loader if isinstance(loader, Loader) else None
        if not self._loader_resumes():
            if self._loader is not None and not len(loader):
                raise SpecError("`train_dataset` has too few rows for one step.")
            return tuple(super().set_initial_training_values(args, dataloader))
        loader.told_length = None  # Trainer asks again
        loader.load_state_dict(self._saved_state() or {})
        epochs, updates_an_epoch, *sizes, max_steps = super().set_initial_training_values(args, dataloader)
        done = json.loads(Path(self._checkpoint or "", "trainer_state.json").read_text())["global_step"]
        left_in_epoch = math.ceil(loader.steps_left / args.gradient_accumulation_steps)
        if args.max_steps > 0:
            epochs = loader.epoch + 1 + math.ceil((max_steps - done - left_in_epoch) / updates_an_epoch)
        else:
            max_steps += done + left_in_epoch - (loader.epoch + 1) * updates_an_epoch
        return epochs if max_steps > done else 0, updates_an_epoch, *sizes, max_steps

    def _init_training_state(self, *args: Any, **options: Any) -> Any:
        """Return the epoch to go on with, and the batches of it that count as taken: whole accumulations of them."""
        by_counting = super()._init_training_state(*args, **options)
        if self._loader is None or not self._loader_resumes():
            return by_counting
        taken = len(self._loader) - self._loader.steps_left
        return self._loader.epoch, taken - taken % self.args.gradient_accumulation_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._loader_resumes() else super().get_resumed_dataloader(dataloader, num_batches)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """This comes before trainer_state.json, which makes a checkpoint whole."""
        super()._save_optimizer_and_scheduler(output_dir)
        if self._loader is not None and self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self._loader.state_dict()))

    def _loader_resumes(self) -> bool:
        return self._loader is not None and self._saved_state() is not None

    def _saved_state(self) -> dict[str, Any] | None:
        if not self._checkpoint or self.args.ignore_data_skip:
            return None
        if not (file := Path(self._checkpoint, _STATE_FILE)).exists():
            raise SpecError(
                f"{self._checkpoint} does not say which rows were seen: it has no {_STATE_FILE}.",
                "Resume with the Trainer that saved it, or set `ignore_data_skip=True` to start that epoch anew.",
            )
        return dict(json.loads(file.read_text()))


def _check_has_rows(data: object, argument: str) -> None:
    from shardmill.reader.training.loader import Loader
    from shardmill.reader.training.torch_dataset import TorchDataset

    if isinstance(data, Loader | TorchDataset | Mix):
        raise SpecError(
            f"Trainer would take the batches of this `{argument}` for rows.",
            "Give it what `shardmill.load` returns. To evaluate on some of the rows, `push` those as a split.",
        )


def _collated(collator: Callable[..., Any], batch: Batch) -> Any:
    return collator(rows_of_batch(batch))


def _to_be_collated(collator: Callable[..., Any], batch: Batch) -> Callable[[], Any]:
    return partial(collator, rows_of_batch(batch))
