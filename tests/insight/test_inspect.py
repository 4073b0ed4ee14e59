"""`inspect`."""

import numpy as np
import pyarrow as pa
import pytest

import shardmill
from tests.support.places import parquet_bytes

CARD = b"""---
configs:
- {config_name: en, data_files: [{split: train, path: en/train-*}, {split: test, path: en/test-*}]}
- {config_name: fr, data_dir: fr}
%s
---
"""
COUNTS = b"""dataset_info:
- {config_name: en, splits: [{name: train, num_examples: 100}, {name: test, num_examples: 20}]}
- {config_name: fr, splits: [{name: train, num_examples: 3}]}"""
SIZES = [
    {"config": "en", "split": "train", "num_rows": 1000},
    {"config": "en", "split": "test", "num_rows": 200},
    {"config": "fr", "split": "train", "num_rows": 30},
]


@pytest.fixture
def rows(cli, hub):
    for path, count in {"en/train-0": 4, "en/train-1": 3, "en/test-0": 2, "fr/all": 1}.items():
        hub.put(f"{path}.parquet", parquet_bytes({"id": range(count)}))
    hub.put("README.md", CARD % b"")

    def count(*options):
        hub.server.requests.clear()
        facts = cli.json("inspect", hub.location, "--no-sample", "--server", hub.server.url, *options)
        return facts["rows"], facts["rows_source"], facts["rows_estimated"], " ".join(facts["notes"])

    return count


def test_a_shardmill_dataset_is_described_without_opening_a_shard(cli, remote):
    shardmill.push({"id": np.arange(3000), "x": np.ones((3000, 2, 4), "f4")}, remote.location, "a", shard_size="2kB")
    outcome = shardmill.push({"id": [1], "x": np.ones((1, 2, 4), "f4")}, remote.location, "b", split="test")
    remote.server.requests.clear()
    facts = cli.json("inspect", remote.location)
    assert not [request for request in remote.server.requests if ".parquet" in request.target]
    assert (facts["rows"], facts["rows_source"], facts["snapshot"]) == (3001, "manifest", outcome.snapshot)
    assert (facts["splits"], facts["partitions"]) == ({"train": 3000, "test": 1}, {"a": 3000, "b": 1})
    assert (facts["raw_bytes"], facts["stored_bytes"]) == (3001 * 40, sum(map(len, remote.shards().values())))
    assert [(column["name"], column["type"]) for column in facts["columns"]] == [
        ("id", "int64"),
        ("x", "float32[2, 4]"),
    ]
    assert "3,001, from the manifest" in cli("inspect", remote.location).out


def test_the_card_comes_first_unless_exact(rows, hub):
    hub.put("README.md", CARD % COUNTS)
    hub.server.sizes[hub.name] = {"splits": SIZES}
    assert rows() == (123, "card", False, "")
    assert rows("--config", "en", "--split", "test")[0] == 20
    assert rows("--exact") == (10, "footers", False, "")


def test_the_dataset_server_comes_next_and_its_estimate_is_marked(rows, hub):
    hub.server.sizes[hub.name] = {"splits": SIZES}
    assert rows() == (1230, "dataset server", False, "")
    assert rows("--config", "fr")[0] == 30
    hub.server.sizes[hub.name] = {"splits": [SIZES[0] | {"estimated_num_rows": 5000}, *SIZES[1:]], "partial": True}
    assert rows() == (5230, "dataset server", True, "")
    hub.server.sizes[hub.name] = {"splits": SIZES, "partial": True}
    assert rows()[:2] == (10, "footers") and "gives no estimate" in rows()[3]


def test_a_source_that_fails_is_reported_and_only_the_right_footers_are_read(rows, hub):
    hub.put("README.md", CARD % COUNTS.replace(b"num_examples: 100", b"num_bytes: 1"))
    count, source, _, notes = rows("--config", "en", "--split", "train")
    assert (
        (count, source) == (7, "footers") and "from the card" in notes and "dataset server" in notes and "500" in notes
    )
    assert sorted(r.target.split("/", 6)[-1] for r in hub.server.requests if ".parquet" in r.target) == [
        "en/train-0.parquet",
        "en/train-1.parquet",
    ]


def test_at_most_sixteen_footers_are_read_at_once(cli, gcs):
    for number in range(50):
        gcs.put(f"day={number}/a.parquet", parquet_bytes({"id": [1, 2]}))
    delay, waiting, most = gcs.server.delay, [], []

    def counted(size):
        waiting.append(size)
        most.append(len(waiting))
        delay(size)
        waiting.pop()

    gcs.server.latency, gcs.server.delay = 0.05, counted
    try:
        facts = cli.json("inspect", gcs.location, "--no-sample")
    finally:
        del gcs.server.delay
    assert (facts["rows"], facts["partitions"]["day=7"]) == (100, 2) and 1 < max(most) <= 16


def test_samples_give_memory_saving_and_advice(cli, folder):
    random, tables = np.random.default_rng(0), []
    for number in range(20):
        text = [random.bytes(5 + 5 * number).hex() for _ in range(2000)]
        tables.append(pa.table({"x": random.random(2000, "f4").astype("f8"), "text": text}))
        folder.put(f"part-{number}.parquet", parquet_bytes(tables[-1], row_group_size=500))
    facts = cli.json("inspect", folder.location)
    repacked = cli.json("push", folder.location, "--to", (new := folder.another()).location)["stored_bytes"]
    memory = pa.concat_tables(tables).nbytes
    assert facts["memory_bytes"] == pytest.approx(memory, rel=0.15) == cli.json("inspect", new.location)["memory_bytes"]
    assert facts["repacked_bytes"] == pytest.approx(repacked, rel=0.15) and repacked < 0.7 * facts["stored_bytes"]
    assert facts["safe_batch_rows"] * tables[-1].nbytes / 2000 < 70_000_000
    assert "Repacking" in facts["advice"][0] and '"x" is float64 that fits float32' in facts["advice"][1]
    assert facts["columns"][0]["encodings"] == ["dictionary+snappy"]
    assert "fits float32" in cli("inspect", new.location, "--sample").out
