"""The data sets, fetched once into .state/bench. All but the noise are real, and none is repeated to reach a size."""

import gzip
import json
import runpy
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.harness import ROOT, STATE

Columns = dict[str, Any]  # numpy arrays for tensors, and Arrow columns for the rest


def debian(package: str) -> Path:
    """The files of a Debian package, unpacked but not installed."""
    if not (folder := STATE / package).exists():
        STATE.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", "--quiet", package], cwd=STATE, check=True, capture_output=True)
        (archive,) = STATE.glob(f"{package}_*.deb")
        subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
        archive.unlink()
    return folder


def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(ROOT / "include" / "specs" / f"{name}.py"))


def log_mel() -> Columns:
    """Allison Smith's telephone prompts for Asterisk (CC BY-SA), end to end."""
    module, files = example("spectrograms"), sorted(debian("asterisk-core-sounds-en-wav").rglob("*.wav"))
    return {"x": module["log_mel"](np.concatenate([module["read_wav"](file)[0] for file in files]), 8000)}


def noise(rows: int = 12_800, seed: int = 0) -> Columns:
    return {"x": np.random.default_rng(seed).standard_normal((rows, 125, 64), np.float32)}


def images() -> Columns:
    """Fashion-MNIST, by Zalando Research (MIT)."""
    (file,) = debian("dataset-fashion-mnist").rglob("train-images*")
    return {"x": np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)}


def embeddings() -> Columns:
    """The token embeddings of distilgpt2 (Apache-2.0)."""
    from huggingface_hub import hf_hub_download

    with Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors")).open("rb") as file:
        tensor = json.loads(file.read(int.from_bytes(file.read(8), "little")))["transformer.wte.weight"]
        first, last = tensor["data_offsets"]
        file.seek(first, 1)
        return {"x": np.frombuffer(file.read(last - first), "<f4").reshape(tensor["shape"])}


def kernel_documents() -> list[str]:
    """The Linux kernel's documentation (GPL-2.0)."""
    files = sorted(file for file in debian("linux-doc-6.1").rglob("*.gz") if file.name.endswith((".rst.gz", ".txt.gz")))
    return [gzip.decompress(file.read_bytes()).decode(errors="replace") for file in files if not file.is_symlink()]


def token_ids() -> Columns:
    """Those documents by GPT-2's tokenizer, as a list of int32 for each."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json")).compile()
    ids = [encoding.ids for encoding in tokenizer.encode_batch(kernel_documents())]
    return {"ids": pa.array(ids, pa.list_(pa.int32()))}


def flights() -> Columns:
    table = example("flights")["year"]().combine_chunks()
    return dict(zip(table.column_names, table.columns, strict=True))


def lines_of_code() -> Columns:
    """A table with a row for each of 1.5 million lines of the kernel's source."""
    from pyarrow import csv

    from benchmarks import input_files

    table = csv.read_csv(input_files.saved("CSV")).combine_chunks()
    return dict(zip(table.column_names, table.columns, strict=True))


DATA: dict[str, Callable[[], Columns]] = {
    "speech log-mel": log_mel,
    "noise": noise,
    "images, uint8": images,
    "images, float32": lambda: {"x": images()["x"] / np.float32(255)},
    "embeddings": embeddings,
    "embeddings, float16": lambda: {"x": embeddings()["x"].astype(np.float16)},
    "token ids": token_ids,
    "documents": lambda: {"text": pa.array(kernel_documents())},
    "flights": flights,
    "lines of code": lines_of_code,
}


def as_table(columns: Columns) -> pa.Table:
    from shardmill.convert.batches import tables_of

    return pa.concat_tables(tables_of(columns, {}))


def saved(name: str) -> Path:
    """The data set as a file that loads quickly."""
    from pyarrow import feather

    if not (file := STATE / f"{name}.arrow").exists():
        STATE.mkdir(parents=True, exist_ok=True)
        feather.write_feather(
            as_table(DATA[name]()).combine_chunks(), file, compression="uncompressed", chunksize=1 << 30
        )
    return file


def load(name: str) -> Columns:
    """Without leaving freed memory in Arrow's pool, which would hide what its users need."""
    from shardmill.reader.buffer import to_numpy

    batch = pa.ipc.open_file(pa.py_buffer(saved(name).read_bytes())).get_batch(0)
    columns = dict(zip(batch.column_names, batch.columns, strict=True))
    return {"x": to_numpy(columns["x"])[0].copy()} if "x" in columns else columns
