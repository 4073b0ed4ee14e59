import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tests.simulation.schedule import Schedule, failures_of

BATCH = 250


def replay(seed):
    with tempfile.TemporaryDirectory() as folder:
        schedule = Schedule(seed, Path(folder))
        try:
            schedule.run()
        finally:
            print("\n".join(schedule.trace))


def soak(first, count, processes):
    batches = [range(start, min(start + BATCH, first + count)) for start in range(first, first + count, BATCH)]
    failed = 0
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        for seeds, failures in zip(batches, pool.map(failures_of, batches), strict=True):
            failed += len(failures)
            print(
                "\n".join([*failures, f"{seeds.stop - first:,} of {count:,} schedules, {failed} failed."]), flush=True
            )
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.replay is not None:
        replay(options.replay)
    elif soak(options.first, options.schedules, options.processes):
        sys.exit(1)
