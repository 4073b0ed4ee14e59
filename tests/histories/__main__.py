"""Run many histories, or show one step by step."""

import argparse
import logging
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.histories.user import User

STEPS = 14


def fault_of(seed, steps=STEPS):
    """Return what went wrong in a history, after the steps that led there, or None."""
    with tempfile.TemporaryDirectory() as folder:
        user = User(Path(folder), seed)
        try:
            user.live(steps)
        except Exception:
            return "\n".join([f"Seed {seed}, {user.settings}:", *user.trace, traceback.format_exc(limit=-3)])
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    seeds = range(arguments.first, arguments.first + arguments.histories)
    failed = 0
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor() as pool:
        os.environ["SHARDMILL_CACHE"] = cache
        for done, fault in enumerate(pool.map(fault_of, seeds, [arguments.steps] * len(seeds)), 1):
            failed += fault is not None
            if fault:
                print(fault)
            if done % 100 == 0 or done == len(seeds):
                print(f"{done:,} of {len(seeds):,} histories, {failed:,} failed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
