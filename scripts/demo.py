"""Run two of the examples through Airflow, and say what was stored where."""

import json

from scripts import SPECS, airflow
from shardmill.cli.output import table
from shardmill.insight.inspection import inspect
from shardmill.runtime.units import human_size
from shardmill.spec import load_spec

RUNS = {"flights": ["2026-01-05", "2026-01-06", "2026-01-07"], "spectrograms": ["2026-01-05"]}


def main() -> None:
    print("Preparing Airflow's database.", flush=True)
    airflow("migrate", "db", "migrate")
    for name, days in RUNS.items():
        for day in days:
            print(f"Running the DAG {name} for {day}.", flush=True)
            # Given a date, Airflow would take it for the moment at which the run started.
            airflow(f"demo-{name}-{day}", "dags", "test", name, "--conf", json.dumps({"partition": day}))

    rows, folders = [], []
    for name in RUNS:
        for key, destination in load_spec(SPECS / f"{name}.yaml").destinations.items():
            facts = inspect(destination.url)
            sizes = [human_size(facts.raw_bytes or 0), human_size(facts.stored_bytes), f"{facts.ratio:.3f}"]
            rows.append([name, f"{facts.rows:,}", *sizes, f"{key}: {destination.url}"])
            if destination.kind == "folder":
                folders.append(f"{name}_{key}".upper())
    print("\n" + table(["Dataset", "Rows", "Raw", "Stored", "Ratio", "Where"], rows, right=(1, 2, 3, 4)))
    if folders:
        which = "All the destinations were" if len(folders) == len(rows) else "Some destinations were"
        print(f"\n{which} local folders, standing in for GCS and the Hub. To publish there for real, set")
        print(f"{', '.join(folders)} to gs://bucket/prefix or hf://datasets/owner/name.")


main()
