"""Rows to train on, whose tensors follow from their ids."""

import numpy as np

import shardmill


def push_ids(place, ids, partition, shard_size="40kB"):
    ids = np.array(ids)
    noise = np.random.default_rng(0).random((len(ids), 10, 8), "f4") + ids[:, None, None].astype("f4") * 2
    shardmill.push({"id": ids, "x": noise}, place.location, partition, shard_size=shard_size, replace=True)


def ids_of(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


def as_a_loader(torch_dataset, workers):
    """The batches that a DataLoader gives, without the cost of its processes: it asks each worker in turn."""
    from torch.utils.data._utils import worker

    iterators = []
    for number in range(workers):
        worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=0, dataset=torch_dataset)
        iterators.append(iter(torch_dataset))
    worker._worker_info = None
    iterators = iterators or [iter(torch_dataset)]
    while iterators:
        iterator = iterators.pop(0)
        if (batch := next(iterator, None)) is not None:
            iterators.append(iterator)
            yield batch
