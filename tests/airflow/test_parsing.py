"""What Airflow finds when it parses the DAG files: the DAGs, their settings, and import errors."""

import re
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from shardmill.spec import load_spec
from shardmill.spec.schedules import due_partitions
from tests.airflow.conftest import counter

pytestmark = pytest.mark.xdist_group("airflow")


def test_a_broken_spec_is_an_import_error_that_spares_the_others(home, airflow, folder):
    stages = {"generate": {"queue": "gpu", "retries": 5}}
    counter(home, folder, "good", mode="staged", description="<b>[x](y)</b>", airflow={"pool": "p", "stages": stages})
    counter(home, folder, "typo", shard_sise="1MB")
    counter(home, folder, "cron", schedule="at night")
    dags, errors, documentation, tasks = airflow("""
bag = parse()
tasks = {task.task_id: [task.pool, task.queue, task.retries] for task in bag.dags["good"].tasks}
result = sorted(bag.dags), list(bag.import_errors.values()), bag.dags["good"].doc_md, tasks
""")
    assert dags == ["good", "good.trial", "shardmill_audit"]
    assert "typo.yaml: shard_sise: unknown key" in errors[0] and "cron.yaml: schedule: expected a cron" in errors[0]
    assert (tasks["generate"], tasks["encode"]) == (["p", "gpu", 5], ["p", "default", 2])
    assert "<b>" not in documentation and documentation.count("](") == 1 and "Destination to" in documentation
    assert "](dags/good.trial)" in documentation


def test_the_users_arguments_reach_every_dag_and_the_second_file_does_not_undo_them(home, airflow, folder):
    pod = {"pod_override": {"spec": {"nodeSelector": {"gpu": "yes"}}}}
    stages = {"build": {"timeout": "6h", "retries": 5, "executor_config": pod}}
    counter(home, folder, "tuned", airflow={"timeout": "10m", "stages": stages})
    counter(home, folder.another(), "derived", after="tuned")
    arguments = '{"owner": "ml", "retries": 7}, tags=["audio"], max_active_runs=3'
    with home.dag_file("shardmill_dags.py", f"globals().update(build_dags({str(home.specs)!r}, {arguments}))"):
        errors, dags, tasks = airflow("""
bag = parse()
dags = {name: [dag.owner, sorted(dag.tags), dag.max_active_runs] for name, dag in bag.dags.items()}
tasks = {t.task_id: [t.retries, t.execution_timeout.seconds, t.executor_config] for t in bag.dags["tuned"].tasks}
result = bag.import_errors, dags, tasks
""")
    names = ["derived", "tuned", "shardmill_audit", "shardmill_announce"]
    trials = {name: ["ml", ["audio", "shardmill", "trial"], 3] for name in ("derived.trial", "tuned.trial")}
    assert errors == {} and dags == {name: ["ml", ["audio", "shardmill"], 3] for name in names} | trials
    pod["pod_override"]["spec"]["containers"] = [{"name": "base"}]  # without which Kubernetes' client refuses it
    assert (tasks["plan"], tasks["build"]) == ([7, 600, {}], [5, 21_600, pod])


@pytest.mark.parametrize("argument", ["schedule='@daily'", "max_active_run=1", "catchup=True"])
def test_a_wrong_argument_of_build_dags_is_an_import_error(home, airflow, folder, argument):
    counter(home, folder, "sound", schedule="@daily")
    with home.dag_file("shardmill_dags.py", f"globals().update(build_dags({str(home.specs)!r}, {argument}))"):
        (error,) = airflow("result = list(parse().import_errors.values())")
    assert argument.partition("=")[0] in error


def test_the_list_of_assets_shows_the_last_publish_in_whatever_order_the_dags_are_parsed(home, airflow, folder):
    counter(home, folder, "listed")
    counter(home, folder.another(), "follower", after="listed")
    with home.dag_file("consumer.py", "DAG_ = DAG('consumer', schedule=[Asset('listed')])"):
        forwards, backwards = airflow("""
from unittest import mock
from airflow.dag_processing.collection import AssetModelOperation
from airflow.serialization.serialized_objects import LazyDeserializedDAG

with mock.patch.dict(os.environ, {"AIRFLOW_VAR_SHARDMILL.LISTED": '{"partition": "a", "rows": 3}'}):
    dags = [(name, LazyDeserializedDAG.from_dag(dag)) for name, dag in parse().dags.items()]
found = [AssetModelOperation.collect(dict(order)).assets.values() for order in (dags, dags[::-1])]
result = [{asset.name: asset.extra for asset in assets if asset.extra} for assets in found]
""")
    assert forwards == backwards == {"listed, last publish": {"partition": "a", "rows": 3}}


def test_a_new_project_has_no_import_error(airflow, cli, tmp_path):
    cli.json("init", tmp_path / "new")
    found = airflow(f"bag = DagBag({str(tmp_path / 'new' / 'dags')!r})\nresult = sorted(bag.dags), bag.import_errors")
    assert found == [["example", "example.trial", "shardmill_audit"], {}]


def test_parsing_imports_no_heavy_library_and_makes_no_request(home, gcs, hub):
    home.example("flights", gcs, hub)
    script = f"""
import runpy, sys
import airflow.sdk
from airflow.sdk import DAG, BaseOperator
before = set(sys.modules)
assert "flights" in runpy.run_path("{home.folder}/dags/shardmill_dags.py")
heavy = {{"numpy", "pyarrow", "pandas", "duckdb", "huggingface_hub", "google.cloud.storage"}}
print(heavy & (set(sys.modules) - before))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=home.environment, text=True).splitlines()[-1]
        == "set()"
    )
    assert gcs.server.requests == hub.server.requests == []


def test_every_timetable_with_a_clock_shows_whether_it_fires_twice_a_day(home, airflow, folder):
    spec = str(home.specs / f"{counter(home, folder, 'timed')}.yaml")
    fires_twice = {
        "'@daily'": False,
        "relativedelta(months=1)": False,
        "[Asset('a')]": False,
        "CronDataIntervalTimetable('@hourly', 'UTC')": True,
        "MultipleCronTriggerTimetable('0 1 * * *', '0 2 * * *', timezone='UTC')": True,
        "AssetOrTimeSchedule(timetable=CronTriggerTimetable('@hourly', timezone='UTC'), assets=[Asset('a')])": True,
        "EventsTimetable([pendulum.datetime(2026, 1, 5, 1), pendulum.datetime(2026, 1, 5, 2)])": True,
        "'@continuous'": True,
    }
    found = airflow(f"""
import pathlib, pendulum, shardmill
from airflow.sdk import *
from dateutil.relativedelta import relativedelta
from shardmill.spec import load_spec
from shardmill_airflow.runs import check_timetable
result = []
for schedule in [{", ".join(fires_twice)}]:
    try:
        check_timetable(load_spec(pathlib.Path({spec!r})), DAG("d", schedule=schedule, max_active_runs=1), "2026-01-05")
        result.append(False)
    except shardmill.ShardmillError:
        result.append(True)
""")
    assert found == list(fires_twice.values())


@pytest.mark.parametrize(
    ("schedule", "zone", "unit"),
    [
        ("15 */2 * * *", "Europe/Paris", "hour"),
        ("0 * * * *", "America/New_York", "hour"),
        ("30 2 * * *", "Europe/Paris", "day"),
        *[("30 23 * * *", zone, "day") for zone in ("America/Nuuk", "America/Santiago", "Africa/Cairo")],
    ],
)
def test_the_due_partitions_are_those_of_airflows_timetable_when_the_clocks_change(
    home, airflow, folder, schedule, zone, unit
):
    name = counter(home, folder, "clocks", schedule=schedule, timezone=zone, partition_by=unit)
    ticks = airflow(f"""
import pendulum
from airflow.timetables.base import TimeRestriction
from airflow.timetables.trigger import CronTriggerTimetable
timetable, last, result = CronTriggerTimetable({schedule!r}, timezone={zone!r}), None, []
spring_to_autumn = TimeRestriction(pendulum.datetime(2026, 3, 1), pendulum.datetime(2026, 11, 10), catchup=True)
while run := timetable.next_dagrun_info(last_automated_data_interval=last, restriction=spring_to_autumn):
    last = run.data_interval
    result.append(run.run_after.isoformat())
""")
    spec, moments = load_spec(home.specs / f"{name}.yaml"), list(map(datetime.fromisoformat, ticks))
    expected = list(dict.fromkeys(spec.partition(None, moment) for moment in moments))
    assert len(expected) > 250 and due_partitions(spec, expected[0], moments[-1] + timedelta(minutes=1)) == expected


def test_no_fault_in_one_spec_costs_another_its_dags(home, airflow, folder):
    counter(home, folder, "good", description="\N{DOG} is not \\u0000.")
    faults = {
        "home": {"source": {"files": "~data/x"}},
        "pod": {"airflow": {"executor_config": {"pod_override": 3}}},
        "year": {"schedule": "@daily", "start_date": "0001-01-01", "timezone": "Asia/Tokyo"},
        "half": {"description": "\ud83d"},
        "nul": {"description": "a\0b"},
        "delay": {"airflow": {"retry_delay": "99999999999d"}},
    }
    for name, keys in faults.items():
        counter(home, folder, name, **keys)
    dags, errors = airflow("bag = parse()\nresult = sorted(bag.dags), bag.import_errors")
    ((file, error),) = errors.items()
    assert dags == ["good", "good.trial", "shardmill_audit"] and file.endswith("shardmill_spec_errors.py")
    assert sorted(re.findall(r"specs/(\w+)\.yaml: ", error)) == sorted(faults)


def test_a_dags_page_shows_variables_as_they_are_written(home, airflow):
    destinations = {"a": "gs://b/${SECRET}", "b": {"url": "out/${SECRET}"}}
    keys = {"description": "Use ${SECRET}.", "destinations": destinations}
    home.spec(name="files", source={"files": "in/${SECRET}/*.csv"}, **keys)
    home.spec(name="items", source={"python": "${SECRET}.py:f", "items": "${SECRET}/*"}, **keys)
    home.spec(name="derived", source={"dataset": "${SECRET}"}, **keys)
    pages = airflow("""
from airflow.serialization.serialized_objects import LazyDeserializedDAG
result = {name: [dag.doc_md, LazyDeserializedDAG.from_dag(dag).model_dump_json()] for name, dag in parse().dags.items()}
""")
    assert [pages[name][0].count("SECRET") for name in ("files", "items", "derived")] == [4, 5, 4]
    assert "s3cr3t" not in str(pages)
