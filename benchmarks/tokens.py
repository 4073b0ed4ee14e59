"""How often token estimates and their ranges are right, beside reading from the head until the mean settles."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

import shardmill
from benchmarks import data
from benchmarks.harness import print_table, workspace
from shardmill.insight.tokens import Limits, count_tokens
from shardmill.metadata.token_counts import load_counter

TOKENIZER, SEEDS = "openai-community/gpt2", 100


def from_the_head(counts: NDArray[np.int64]) -> str:
    """Stop when a thousand more rows move the running mean by less than 0.1%."""
    means = (np.cumsum(counts) / np.arange(1, len(counts) + 1))[999::1000]
    settled = np.flatnonzero(np.abs(np.diff(means)) < 0.001 * means[:-1])
    return f"{means[settled[0] + 1] / counts.mean() - 1:+.1%}" if len(settled) else "never settles"


def main() -> None:
    documents = data.kernel_documents()
    paragraphs = [paragraph for document in documents for paragraph in document.split("\n\n") if paragraph.strip()]
    rows = []
    for order, texts in {"natural": paragraphs, "by length": sorted(paragraphs, key=len)}.items():
        counts = load_counter(TOKENIZER)(pa.array(texts))
        exact = int(counts.sum())
        with workspace() as folder:
            shardmill.push({"text": texts}, folder / "own", shard_size="1MB")
            pq.write_table(pa.table({"text": texts}), folder / "plain.parquet", row_group_size=1000)
            for layout, name in {"1 MB shards": "own", "plain, 1,000 rows a group": "plain.parquet"}.items():
                found = [
                    count_tokens(str(folder / name), TOKENIZER, limits=Limits(), seed=seed) for seed in range(SEEDS)
                ]
                rows.append(
                    [
                        f"{order}; {layout}",
                        sum(one.low <= exact <= one.high for one in found),
                        sum(abs(one.tokens / exact - 1) <= 0.01 for one in found),
                        f"{np.median([one.sampled_rows for one in found]):,.0f}",
                        from_the_head(counts),
                    ]
                )
    header = ["Order and layout", "Ranges that hold it", "Within 1%", "Rows sampled", "Error from the head"]
    print_table(f"Tokens in {len(paragraphs):,} paragraphs, {SEEDS} seeds", header, rows)


if __name__ == "__main__":
    main()
