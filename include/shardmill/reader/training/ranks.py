"""What this process is among those that train together. Nothing here imports PyTorch, or waits for another rank."""

import json
import os
import sys
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from shardmill.errors import SpecError
from shardmill.names import short_hash
from shardmill.reader.index import Index

if TYPE_CHECKING:
    from shardmill.reader.training.iterator import LoaderPlan

AnyPlan = TypeVar("AnyPlan", bound="LoaderPlan")

# PyTorch's own time-out keeps ranks closer than this, so two that are further apart did not open a dataset together.
_MAX_SECONDS_APART = 1800
_agreements: Counter[str] = Counter()  # how many there have been on each dataset


def _process_group() -> Any:
    """Return `torch.distributed` if it is initialized, and otherwise None."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


@dataclass(frozen=True)
class Ranks:
    """The ranks that share the data. What is not given is found when it is needed."""

    rank: int | None
    world_size: int | None
    group: Any = None  # of `torch.distributed`

    def find(self) -> tuple[int, int]:
        """Return the rank and the number of ranks: of the process group or, before there is one, torchrun's."""
        rank, world_size = 0, 1
        if distributed := _process_group():
            rank, world_size = distributed.get_rank(self.group), distributed.get_world_size(self.group)
        elif {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if rank < 0:
            raise SpecError(
                "this rank is no member of `group`. Give each rank the group with which it shares the data."
            )
        return rank if self.rank is None else int(self.rank), int(self.world_size or world_size)

    def own_part(self, plan: AnyPlan) -> AnyPlan:
        """Ranks in other groups must read the same rows too, so even a group of one agrees on the snapshot."""
        rank, world_size = self.find()
        plan = plan.on_rank(rank, world_size)
        return plan.among_ranks() if world_size > 1 or self.group is not None else plan


def in_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


def shared_index(index: Index, use: str) -> Index:
    """Return the index of the snapshot that all ranks read, which is that of the first rank to ask.

    The n-th time that a rank has opened a dataset for this use is paired with the n-th time of the others. They meet in
    the process group's key-value store, which a loader's worker must not touch.
    """
    if use in index.shared or index.view.is_pinned or in_loader_worker() or not (distributed := _process_group()):
        return index.shared.get(use, index)
    view = index.view
    name = short_hash(use, index.location, view.split, view.config, view.first, view.last)
    _agreements[name] += 1
    snapshot, revision = _first_to_ask(distributed, f"shardmill/{name}/{_agreements[name]}", index)
    shared = index if snapshot == index.snapshot else index.at(snapshot, revision, view)
    index.shared[use] = shared.shared[use] = shared
    return shared


def _first_to_ask(distributed: Any, key: str, index: Index) -> tuple[str, str | None]:
    """Return that rank's snapshot and revision.

    torchrun's count of restarts differs between nodes, so it is no part of the key. If the store outlives a restart,
    all ranks therefore go on with the snapshot of the first attempt.
    """
    store = distributed.distributed_c10d._get_default_store()
    try:
        is_restart = store.add(f"{key}/{distributed.get_rank()}", 1) > 1
    except RuntimeError as error:
        if "pure virtual function" not in str(error):
            raise
        return index.snapshot, index.revision  # the back ends `mpi` and `fake` have only a placeholder for a store
    own = json.dumps([index.snapshot, index.revision, index.opened])
    snapshot, revision, opened = json.loads(store.compare_set(key, "", own))
    if snapshot != index.snapshot and abs(opened - index.opened) > _MAX_SECONDS_APART and not is_restart:
        raise SpecError(
            f"{index.location}: this rank has snapshot {index.snapshot}, and another opened {snapshot} at another "
            "time.",
            "Call `load` on all ranks together, or give it the same `snapshot` on each.",
        )
    return snapshot, revision
