"""The DAGs, run by Airflow itself against the test servers."""

import json
import shutil

import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import shardmill
from tests.airflow.conftest import KEY, counter
from tests.conftest import HUB
from tests.support.flights import flights_of, sorted_rows
from tests.support.places import load_dataset
from tests.support.projects import ids
from tests.support.servers.hub_limits import Limits
from tests.support.servers.s3 import SECRET

pytestmark = pytest.mark.xdist_group("airflow")


def both(gcs, hub):
    return {"gcs": {"url": gcs.location, "connection": "gcp"}, "hub": {"url": hub.location, "connection": "hub"}}


def events(airflow, name):
    """The asset events of a DAG, those with a partition key first."""
    return airflow(f"""
from airflow.models.asset import AssetEvent
from airflow.settings import Session
found = Session().query(AssetEvent).filter(AssetEvent.source_dag_id == {name!r})
result = sorted(({{"key": e.partition_key, **e.extra}} for e in found), key=lambda event: not event["key"])
""")


def states(run):
    return {task: state for task, state, *_ in run["tasks"]}


def has_only_signed_requests(gcs):
    return {"Bearer" in one.headers["Authorization"] for one in gcs.server.requests if one.route != "token"} == {True}


@pytest.mark.parametrize(
    ("mode", "stages"),
    [
        ("staged", ["generate", "encode", "upload_gcs", "upload_hub"]),
        pytest.param("streaming", ["build"], marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_flights_reach_both_destinations_and_every_reader(home, airflow, gcs, hub, folder, cli, mode, stages):
    name = home.example("flights", name=f"flights_{mode}", mode=mode, destinations=both(gcs, hub), airflow={"tasks": 2})
    run = airflow.run(name, logical_date="2026-01-05T00:00Z")
    assert states(run) == dict.fromkeys(["plan", *stages, "verify", "publish", "cleanup"], "success"), airflow.log[
        -5000:
    ]
    assert {label for task, *_, label in run["tasks"] if task == stages[-1]} == {"chunks 0-0", "chunks 1-2"}
    assert "Published partition 2026-01-05, 720 rows" in airflow.log and "HTTP Request" not in airflow.log
    assert "xet_files" in {request.route for request in hub.server.requests} and "%|" not in airflow.log  # no bars
    assert gcs.shards() == hub.shards() and list(hub.repo.branches) == ["main"]
    assert not [path for path in (home.folder / ".state" / "work").rglob("*") if path.is_file()]

    for path, data in gcs.files().items():
        folder.put(path, data)
    pattern, expected = f"{folder.location}/data/train/*/*.parquet", flights_of("2026-01-05")
    readers = [
        *(
            load_dataset(place, split="train", streaming=streaming)
            for place in (hub, folder)
            for streaming in (False, True)
        ),
        duckdb.read_parquet(pattern).to_arrow_table().to_pylist(),
        pl.read_parquet(pattern).to_dicts(),
        pd.read_parquet(f"{folder.location}/data/train", dtype_backend="pyarrow").to_dict("records"),
    ]
    assert [sorted_rows(rows) for rows in readers] == [expected] * 7

    assert has_only_signed_requests(gcs)
    stored = b"".join([*gcs.files().values(), *(f.data for files in hub.repo.commits.values() for f in files.values())])
    written = stored.decode("latin1") + airflow.log + (home.folder / ".state" / "airflow.db").read_text("latin1")
    assert HUB.WRITE_TOKEN not in written and KEY.decode().splitlines()[1] not in written


@pytest.mark.parametrize("mode", ["staged", "streaming"])
def test_flights_reach_s3_and_the_hub(home, airflow, s3, hub, mode):
    r2 = {"url": s3.location, "endpoint": s3.server.url, "connection": "aws"}
    destinations = {"r2": r2, "hub": {"url": hub.location, "connection": "hub"}}
    name = f"flights_{mode}_{s3.prefix.split('/')[1]}"
    home.example("flights", name=name, mode=mode, destinations=destinations, airflow={"tasks": 2})
    assert airflow.run(name, logical_date="2026-01-05T00:00Z")["state"] == "success", airflow.log[-5000:]
    assert s3.shards() == hub.shards()
    assert sorted_rows(shardmill.load(s3.location).to_table().to_pylist()) == flights_of("2026-01-05")
    stored = b"".join(s3.files().values()).decode("latin1")
    assert SECRET not in stored + airflow.log + (home.folder / ".state" / "airflow.db").read_text("latin1")


@pytest.mark.slow
def test_spectrograms_come_up_in_datasets_as_array2d(home, airflow, gcs, hub):
    source = {"python": "spectrograms.py:generate", "chunks": 2, "params": {"wav_folder": "", "tones": 20}}
    name = home.example("spectrograms", source=source, mode="staged", destinations=both(gcs, hub), airflow={"tasks": 1})
    assert airflow.run(name, partition="v1")["state"] == "success", airflow.log[-5000:]
    for streaming in (False, True):
        loaded = load_dataset(hub, split="train", streaming=streaming)
        assert loaded.features["features"] == datasets.Array2D((125, 64), "float32")
        row = next(iter(loaded.with_format("numpy")))
        assert np.array_equal(row["features"], next(shardmill.load(gcs.location).batches(1))["features"][0])
        assert str(row["source"]).startswith("synthesized tone")

    keyed, ordinary = events(airflow, name)
    assert (keyed["key"], ordinary["key"]) == ("v1", None)
    assert [(event["partition"], event["rows"]) for event in (keyed, ordinary)] == [("v1", 40)] * 2


@pytest.mark.parametrize("mode", ["staged", "streaming"])
@pytest.mark.slow
def test_an_incremental_dag_makes_only_new_items_and_takes_the_users_word_for_new_code(home, airflow, gcs, hub, mode):
    def run(words, comment="", **form):
        code = f"import uuid  # {comment}\ndef generate(chunk): yield {{'id': chunk.items, 'call': [uuid.uuid4().hex]}}"
        (home.specs / "words.py").write_text(code)
        source = {"python": "words.py:generate", "items": words}
        keys = {"mode": mode, "incremental": True, "airflow": {"tasks": 2}}
        name = home.spec(name=f"words_{mode}", source=source, destinations=both(gcs, hub), **keys)
        assert airflow.run(name, partition="v1", **form)["state"] == "success", airflow.log[-5000:]
        assert gcs.shards() == hub.shards()
        return dict(zip(ids(gcs), ids(gcs, column="call"), strict=True))

    first = run(["b", "c", "d"])
    second = run(["a", "b", "d", "e"], "mended", keep_finished=True)
    assert list(second) == ["b", "d", "a", "e"] and len(first.items() & second.items()) == 2


def test_schedule_backfill_and_trigger_give_the_same_partition_for_the_same_day(home, airflow, folder):
    schedule = {"schedule": "30 22 * * *", "timezone": "America/New_York", "day_offset": -1, "start_date": "2026-01-01"}
    name = home.example("flights", folder, name="routes", mode="streaming", **schedule)
    found = airflow("""
from airflow.models import DagRun
from airflow.serialization.encoders import coerce_to_core_timetable
from airflow.timetables.base import TimeRestriction
from shardmill.spec import load_spec
from shardmill_airflow.runs import partition_of
import pathlib, pendulum
dag = parse().dags["routes"]
spec, timetable = load_spec(pathlib.Path(dag.get_task("plan").spec_file)), coerce_to_core_timetable(dag.timetable)
start, scheduled = pendulum.datetime(2026, 1, 6, 12), [None]
for _ in range(3):
    restriction = TimeRestriction(start, None, catchup=True)
    scheduled.append(timetable.next_dagrun_info_v2(last_dagrun_info=scheduled[-1], restriction=restriction))
runs = [DagRun(run_after=info.run_after, logical_date=info.logical_date) for info in scheduled[1:]]
with_keys = [DagRun(run_after=start, partition_key=f"2026-01-0{day}") for day in (6, 7, 8)]
result = [[partition_of(spec, run) for run in kind] for kind in (runs, with_keys)]
""")
    assert found == [["2026-01-05", "2026-01-06", "2026-01-07"]] * 2

    airflow.run(name, run_after="2026-01-07T03:30Z")  # by hand, with no logical date, late on the 6th in New York
    files = folder.files()
    assert ["publish", "success", 1, "2026-01-05"] in airflow.run(name, logical_date="2026-01-06T15:00Z")["tasks"]
    airflow.run(name, partition="2026-01-05")
    assert "Already published: partition 2026-01-05" in airflow.log and folder.files() == files
    assert sorted_rows(shardmill.load(folder.location).to_table().to_pylist()) == flights_of("2026-01-05")
    assert [event["key"] for event in events(airflow, name)] == ["2026-01-05"] * 3 + [None] * 3


def test_a_trial_has_a_dag_of_its_own_that_cannot_publish(home, airflow, gcs):
    name = counter(home, gcs, "form", chunks=3, schedule="@daily", airflow={"tasks": 1})
    trial = airflow.run(f"{name}.trial", logical_date="2026-01-05T00:00Z", limit=2)
    assert states(trial) == dict.fromkeys(["plan", "build", "verify", "cleanup"], "success")
    assert "Trial, nothing published: partition 2026-01-05, 2 rows" in airflow.log
    assert {path.rpartition(".")[2] for path in gcs.files()} == {"held"}
    assert airflow("dag = parse().dags['form.trial']\nresult = dag.schedule, dag.is_paused_upon_creation") == [
        None,
        False,
    ]

    airflow.run(name, logical_date="2026-01-05T00:00Z", param_word="${SECRET} {{ ds }}")
    assert ids(gcs, column="word") == ["${SECRET} {{ ds }}"] * 3


@pytest.mark.slow
def test_a_drop_folder_has_empty_nights_and_replace_keeps_the_chunks_of_a_refused_run(home, airflow, folder, tmp_path):
    name = counter(
        home, folder, "dropped", mode="staged", source={"files": f"{tmp_path}/*.csv", "changed_files": "correction"}
    )
    (tmp_path / "a.csv").write_text("id\n1\n2\n3\n")
    for day in ("2026-01-05", "2026-01-06"):
        assert airflow.run(name, partition=day)["state"] == "success", airflow.log[-5000:]
    assert list(folder.published()) == ["2026-01-05", "2026-01-06"] and ids(folder) == [1, 2, 3]

    (tmp_path / "a.csv").write_text("id\n9\n")
    assert ["publish", "failed", 1, None] in airflow.run(name, partition="2026-01-05")["tasks"]
    assert '"Replace" in Airflow' in airflow.log and ids(folder) == [1, 2, 3]
    assert airflow.run(name, partition="2026-01-05", replace=True)["state"] == "success"
    assert ids(folder) == [9] and "Encoded data/" not in airflow.log


def test_a_conf_is_taken_as_meant_or_refused(home, airflow, folder):
    spec = str(home.specs / f"{counter(home, folder, 'conf')}.yaml")
    outdated = {"limit": None, "param_gone": "x", "defaults_0": '{"gone": "x", "word": "y"}', "param_word": "y"}
    cases = [
        ("manual", {"word": "a"}, "key `word` is not known. Did you mean `param_word`?"),
        ("manual", {"partiton": "a"}, "Did you mean `partition`?"),
        ("manual", {"param_wort": "a"}, "Did you mean `param_word`?"),
        ("manual", {"limit": 1}, "For a trial, trigger conf.trial"),
        ("manual", {"force": "false"}, "force: expected a valid boolean"),
        ("backfill", {"partition": "a"}, "would send every one of its dates to partition a"),
        ("backfill", {"partition": None, "force": True, "team": "ml"}, "force=True"),
        ("manual", outdated, "params={}"),
    ]
    found = airflow(f"""
import pathlib, shardmill, types
from shardmill.spec import load_spec
from shardmill_airflow.form import read_request
result = []
for kind, conf, _ in {cases!r}:
    try:
        run = types.SimpleNamespace(run_type=kind, conf=conf)
        result.append(str(read_request(load_spec(pathlib.Path({spec!r})), run, False, ["team"])))
    except shardmill.ShardmillError as error:
        result.append(str(error))
""")
    for (*_, expected), text in zip(cases, found, strict=True):
        assert expected in text
    assert states(airflow.run("conf", partiton="a"))["plan"] == "failed" and folder.files() == {}


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        ("gs://absent/x", "the bucket absent does not exist"),
        ("hf://datasets/acme/read-only", "403"),
        (
            {"url": "gs://bucket/x", "connection": "borrowed"},
            "sets impersonation_chain, which shardmill does not support",
        ),
    ],
)
@pytest.mark.slow
def test_a_terminal_error_fails_in_plan_and_is_not_retried(home, airflow, folder, destination, message):
    run = airflow.run(counter(home, folder, "terminal", destinations={"to": destination}), partition="a")
    assert ["plan", "failed", 1, None] in run["tasks"] and message in airflow.log


def test_a_transient_error_is_retried_and_a_spec_variable_stays_out_of_the_plan(home, airflow, gcs):
    name = counter(home, gcs, "transient", airflow={"retries": 1, "retry_delay": "0s"})
    gcs.server.fail_next("upload", 503, times=9, matching=r"\.held")
    plans = []
    gcs.server.before_next("move", lambda: plans.extend(data for path, data in gcs.files().items() if ".plan." in path))
    assert ["build", "success", 2, "chunks 0-0"] in airflow.run(name, partition="a")["tasks"]
    assert ids(gcs, column="word") == ["s3cr3t-value"]
    assert json.loads(plans[0])["sealed"] and b"SECRET" not in plans[0] and b"s3cr3t" not in plans[0]


def test_sigterm_ends_a_task_with_a_checkpoint_from_which_its_next_try_goes_on(home, airflow, gcs, hub):
    (home.specs / "evicted.py").write_text("""
import os, pathlib, signal, time
def generate(chunk):
    if chunk.index == 2 and not (mark := pathlib.Path(__file__).with_name("evicted")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    yield {"id": [chunk.index]}
""")
    hub.server.limits = Limits()
    keys = {"mode": "streaming", "airflow": {"tasks": 1, "retry_delay": "0s"}}
    source = {"python": "evicted.py:generate", "chunks": 3}
    name = home.spec(name="evicted", source=source, destinations={"hub": both(gcs, hub)["hub"]}, **keys)
    assert ["build", "success", 2, "chunks 0-2"] in airflow.run(name, partition="a")["tasks"]
    assert "Reusing 2 of 3 chunks" in airflow.log and ids(hub) == [0, 1, 2]


@pytest.mark.slow
def test_staged_mode_stops_early_when_the_partition_will_not_fit(home, airflow, folder):
    size = shutil.disk_usage(home.folder).free // 5000
    (home.specs / "large.py").write_text(f"import numpy\ndef generate(chunk): yield {{'x': numpy.zeros({size // 8})}}")
    source = {"python": "large.py:generate", "chunks": 10_000}
    run = airflow.run(counter(home, folder, "large", source=source, mode="staged", airflow={"tasks": 1}), partition="a")
    assert ["generate", "failed", 1, "chunks 0-9999"] in run["tasks"] and "Set `mode: streaming`" in airflow.log


@pytest.mark.parametrize(("then", "state"), [("skip", "skipped"), ("fail", "failed")])
@pytest.mark.slow
def test_a_wait_for_input_ends_as_the_spec_says(home, airflow, folder, tmp_path, then, state):
    wait = {"timeout": "0s", "then": then, "marker": f"{tmp_path}/{{partition}}/_SUCCESS"}
    name = counter(home, folder, f"wait_{then}", source={"files": f"{tmp_path}/{{partition}}", "wait": wait})
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "rows.csv").write_text("id\n1\n")
    assert states(airflow.run(name, partition="a"))["wait_for_input"] == state and folder.head() is None
    (tmp_path / "a" / "_SUCCESS").touch()
    assert airflow.run(name, partition="a")["state"] == "success" and ids(folder) == [1]


@pytest.mark.slow
def test_input_that_may_not_be_read_is_not_skipped_as_late(home, airflow, folder, gcs):
    source = {"files": f"{gcs.location}/*.csv", "wait": {"timeout": "0s", "then": "skip"}}
    gcs.server.fail_always(status=403)
    assert (
        states(airflow.run(counter(home, folder, "refused", source=source), partition="a"))["wait_for_input"]
        == "failed"
    )


@pytest.mark.slow
def test_the_audit_verifies_before_it_collects(home, airflow, folder, gcs):
    for name, place in {"sound": gcs, "damaged": folder}.items():
        shardmill.push({"id": [1]}, place.location)
        counter(home, place, name)
    counter(home, folder.another(), "new")
    shardmill.push({"id": [1]}, (stopped := folder.another()).location, "2026-01-05")
    counter(home, stopped, "stopped", schedule="0 2 * * *")
    folder.flip_byte(min(folder.shards()), 10)
    assert states(airflow.run("shardmill_audit")) == {
        **{"verify_sound": "success", "verify_damaged": "failed", "verify_new": "skipped"},
        **{"gc_sound": "success", "gc_damaged": "upstream_failed", "gc_new": "skipped"},
        **{"verify_stopped": "success", "gc_stopped": "success", "status_stopped": "failed"},
        "specs": "success",
    }
    assert "which the schedule should have made: 2026-01-06 to " in airflow.log


@pytest.mark.slow
def test_no_run_starts_a_vanished_dataset_anew_without_replace(home, airflow, folder, cli):
    name = counter(home, folder, "lost")
    assert [airflow.run(name, partition=one)["state"] for one in ("v1", "v2")] == ["success"] * 2
    shutil.rmtree(folder.root)
    assert cli("run", home.specs / "lost.yaml", "--partition", "v3").code == 0  # as on a machine that knows nothing
    assert states(airflow.run(name, partition="v4"))["plan"] == "failed"
    assert "holds 1 partition, but had 2 partitions when Airflow published v2" in airflow.log
    assert airflow.run(name, partition="v4", replace=True)["state"] == airflow.run(name)["state"] == "success"


def test_the_audit_is_red_for_what_has_vanished_never_came_or_is_broken(home, airflow, folder):
    assert airflow.run(counter(home, folder, "vanished"), partition="v1")["state"] == "success"
    shutil.rmtree(folder.root)
    counter(home, folder.another(), "overdue", schedule="0 2 * * *", start_date="2026-01-01")
    counter(home, folder.another(), "broken", mode="quick")
    found = states(airflow.run("shardmill_audit"))
    assert [found[task] for task in ("verify_vanished", "verify_overdue", "specs")] == ["failed"] * 3
    for cause in ("had 1 partition when Airflow published v1", "Nothing has ever been published", "broken.yaml: mode"):
        assert cause in airflow.log


@pytest.mark.slow
def test_a_failed_run_shows_its_cause_and_a_rerun_that_changes_nothing_says_so(home, airflow, folder):
    name = counter(home, folder, "checked", checks={"columns": {"id": {"min": 1}}})
    assert airflow.run(name, partition="v1")["state"] == "failed"
    assert "The cause: a check refused its rows" in str(shardmill.Repository(home.specs / "checked.yaml").status())
    assert airflow.run(name, partition="2026/02/04")["state"] == "failed" and "2026-02-04" in airflow.log
    counter(home, folder, name)
    assert airflow.run(name, partition="v1")["state"] == "success" and "Committed" in airflow.log
    assert airflow.run(name, partition="v1")["state"] == "success" and "Committed" not in airflow.log


def test_a_connection_to_gcs_needs_no_google_provider(home, airflow, gcs):
    name = counter(home, gcs, "own_type", destinations={"to": {"url": gcs.location, "connection": "own_type"}})
    assert airflow.run(name, partition="a")["state"] == "success" and KEY.decode().splitlines()[1] not in airflow.log
    assert has_only_signed_requests(gcs)


@pytest.mark.slow
def test_a_schedule_that_would_overwrite_its_day_gets_no_dag_until_it_has_a_partition_for_each_hour(
    home, airflow, folder
):
    counter(home, folder, "hourly", schedule="0 * * * *")
    dags, (error,) = airflow("bag = parse()\nresult = list(bag.dags), list(bag.import_errors.values())")
    assert dags == ["shardmill_audit"] and "set `partition_by: hour`" in error

    name = counter(home, folder, "hourly", schedule="0 * * * *", partition_by="hour")
    for hour in (14, 15):
        airflow.run(name, logical_date=f"2026-01-05T{hour}:00Z")
    assert list(folder.published()) == ["2026-01-05T14", "2026-01-05T15"]


@pytest.mark.parametrize(
    ("schedule", "partition"),
    [("'@hourly'", None), ("datetime.timedelta(hours=12)", "{{ ds }}"), ("'@weekly'", "2026-01")],
)
@pytest.mark.slow
def test_a_group_is_refused_in_a_dag_that_runs_twice_in_its_partition(home, airflow, folder, schedule, partition):
    spec = str(home.specs / f"{counter(home, folder, 'often')}.yaml")
    code = (
        f"import datetime\nwith DAG('users', schedule={schedule}):\n    task_group({spec!r}, partition={partition!r})"
    )
    with home.dag_file("users.py", code):
        assert states(airflow.run("users", logical_date="2026-01-05T10:00Z"))["often.plan"] == "failed"
        assert "the schedule of the DAG users fires more than once" in airflow.log and folder.files() == {}
        counter(home, folder, "often", refresh=True)
        assert airflow.run("users", logical_date="2026-01-05T10:00Z")["state"] == "success"


@pytest.mark.slow
def test_a_failures_cause_is_an_error_line_of_its_own_that_says_what_to_clear(home, airflow, folder):
    (home.specs / "faulty.py").write_text("def rate():\n    return 1 / 0\ndef generate(chunk):\n    yield rate()\n")
    name = counter(home, folder, "faulty", source={"python": "faulty.py:generate"}, airflow={"retries": 0})
    airflow.run(name, partition="a")
    (line,) = {line for line in airflow.log.splitlines() if "[error " in line[:60] and "the generator raised" in line}
    assert "ZeroDivisionError" in line and "faulty.py, line 2)" in line and "clear the task `plan`" in line


@pytest.mark.slow
def test_a_group_runs_twice_in_a_users_dag_and_ignores_that_dags_params(home, airflow, folder):
    spec = str(home.specs / f"{counter(home, folder, 'in.group', mode='staged')}.yaml")
    code = f"""
with DAG("users", params={{"limit": 1, "partition": "no", "side": "left"}}, default_args={{"retries": 0}}):
    named = task(lambda: "by-task", task_id="named")()
    task_group({spec!r}, partition="{{{{ params.side }}}}-{{{{ ds }}}}") >> task_group({spec!r}, partition=named)
with DAG("blank"):
    task_group({spec!r}, group_id="one", partition="{{{{ dag_run.conf.get('day') }}}}")
"""
    with home.dag_file("users.py", code):
        run = airflow.run("users", logical_date="2026-01-05T00:00Z")
        assert set(states(run).values()) == {"success"}, airflow.log[-5000:]
        assert {"in_group.publish", "in_group__1.publish"} < set(states(run))
        assert states(airflow.run("blank"))["one.plan"] == "failed" and "`partition` came to 'None'" in airflow.log
    assert list(folder.published()) == ["by-task", "left-2026-01-05"]


@pytest.mark.slow
def test_the_derived_example_is_made_from_the_same_day_of_flights(home, airflow, folder):
    home.example("flights", folder)
    shardmill.run(home.specs / "flights.yaml", "2026-01-05")
    name = home.example("delays", delays := folder.another(), airflow={})
    run = airflow.run(name, partition="2026-01-05")
    assert (run["state"], states(run)["announce"]) == ("success", "skipped"), airflow.log[-5000:]
    assert sum(ids(delays, column="count_all")) == 720
    assert not shardmill.run(home.specs / "delays.yaml", "2026-01-05").changed


@pytest.mark.slow
def test_params_arrive_exactly_and_in_their_declared_types(home, airflow, folder):
    (home.specs / "echo.py").write_text("def generate(chunk): yield {'params': [repr(chunk.params)]}")
    declared = {"seed": 1, "rate": 0.5, "sizes": [10, 20], "word": "x", "flag": False, "free": None, "n": "${N:-5}"}
    name = counter(home, folder, "echo", source={"python": "echo.py:generate", "params": declared})
    typed = {"seed": "1234567890123456789", "rate": "2", "sizes": "[10, 30]", "word": "007", "flag": True, "n": "6"}
    airflow.run(name, partition="a", **{f"param_{key}": value for key, value in typed.items()})
    expected = {"seed": 1234567890123456789, "rate": 2.0, "sizes": [10, 30], "word": "007", "flag": True}
    assert ids(folder, column="params") == [repr(expected | {"free": None, "n": 6})]
    assert 'overrides the spec\'s params with {"seed": 1234567890123456789, "rate": 2.0,' in airflow.log

    airflow.run(name, partition="a", param_seed=7, param_sizes=[1], param_word=None, param_free={"a": 1})  # by the API
    expected = {"seed": 7, "sizes": [1], "free": {"a": 1}, "n": 5}
    assert ids(folder, column="params") == [repr(declared | expected)]

    assert ["plan", "failed", 1, None] in airflow.run(name, partition="a", param_seed="1.5")["tasks"]
    assert "param `seed`: expected an integer, as the spec has, found 1.5" in airflow.log
