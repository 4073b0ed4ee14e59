"""Rows to train on, whose tensors follow from their ids."""

import numpy as np

import shardmill


def push_ids(place, ids, partition, shard_size="40kB"):
    ids = np.array(ids)
    noise = np.random.default_rng(0).random((len(ids), 10, 8), "f4") + ids[:, None, None].astype("f4") * 2
    shardmill.push({"id": ids, "x": noise}, place.location, partition, shard_size=shard_size, replace=True)


def ids_of(batches):
    return [row for batch in batches for row in batch["id"].tolist()]
