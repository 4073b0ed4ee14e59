"""What `--processes` gains with a generator that waits, as for a GPU."""

import sys

import shardmill
from benchmarks.harness import print_table, workspace
from benchmarks.overhead import GENERATOR, timed

CHUNKS = 160


def main() -> None:
    seconds, snapshots = {}, {}
    for count in (1, 4):
        with workspace() as folder:
            (folder / "rows.py").write_text(GENERATOR)
            source = f"source: {{python: 'rows.py:generate', chunks: {CHUNKS}}}"
            (folder / "spec.yaml").write_text(f"name: rows\n{source}\ndestinations: {{to: out}}")
            command = ["run", str(folder / "spec.yaml"), "--partition", "p", "--processes", str(count)]
            (seconds[count],) = timed(sys.executable, "-m", "shardmill", *command)
            snapshots[count] = shardmill.load(str(folder / "out")).snapshot
    rows = [[count, f"{taken:.0f}", f"{seconds[1] / taken:.2f}", snapshots[count]] for count, taken in seconds.items()]
    print_table(f"{CHUNKS} chunks of a second", ["Processes", "Seconds", "Speed / one", "Snapshot"], rows)


if __name__ == "__main__":
    main()
