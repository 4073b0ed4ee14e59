"""shardmill among a user's own DAGs, under a live scheduler, with the UI driven from Chromium."""

import datetime as dt
import json
import shutil

import pytest

import shardmill
from tests.e2e.chromium import browser, shoot
from tests.support.airflow_home import Home
from tests.support.projects import ROOT
from tests.support.tokenizer import TOKENIZER

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("live")]  # one Airflow at a time
ECHO = "def generate(chunk): yield {'day': [chunk.partition], 'params': [repr(chunk.params)]}"
COPY = """
import pathlib, shardmill
def generate(chunk):
    upstream = pathlib.Path(__file__).with_name("nightly.yaml")
    yield shardmill.load(upstream, first=chunk.partition, last=chunk.partition).to_table(["day"])
"""
USERS_DAGS = """
import os, pathlib
from airflow.sdk import get_current_context
HOME = pathlib.Path(os.environ["AIRFLOW_HOME"])

def note(name, text):
    with (HOME / f"{name}.txt").open("a") as file:
        print(text, file=file)

@task
def consume(name):
    for event in get_current_context()["triggering_asset_events"][Asset(name)]:
        note(f"{name}_events", event.extra["partition"])

for name in ("nightly", "derived"):
    with DAG(f"reads_{name}", schedule=[Asset(name)]):
        consume(name)

def on_failure(context):
    note("failures", context["ti"].task_id)

with DAG("own", default_args={"on_failure_callback": on_failure}):
    before = task(note, task_id="before")("steps", "before")
    after = task(note, task_id="after")("steps", "after")
    before >> task_group(HOME / "include/specs/grouped.yaml", partition="{{ dag_run.conf.name }}") >> after
"""
CORPUS = "hf://datasets/acme/corpus"
PARAMS = {"seed": 1, "big": 1234567890123456789, "rate": 0.5, "whole": 2.0, "sizes": [10, 20], "word": "x"}


def write_spec(home, name, python="echo.py:generate", params=None, **keys):
    source = {"python": python, "params": params or {}}
    tasks = {"retries": 1, "retry_delay": "1s"}  # SQLite is sometimes locked
    destinations = {"to": str(home.folder / name)}
    home.spec(name=name, mode="streaming", source=source, destinations=destinations, airflow=tasks, **keys)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    from tests.e2e.stack import live

    home = Home(tmp_path_factory.mktemp("users"), AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL="20")
    for name, code in {"echo.py": ECHO, "copy_day.py": COPY, "mended.py": ECHO}.items():
        (home.specs / name).write_text(code)
    write_spec(home, "nightly", schedule="0 2 * * *", day_offset=-1, start_date="2020-01-01")
    write_spec(home, "derived", "copy_day.py:generate", after="nightly")
    write_spec(home, "orphan", after="nowhere")
    write_spec(home, "tried", schedule="0 2 * * *")
    write_spec(home, "grouped")
    write_spec(home, "form", params=PARAMS)
    write_spec(home, "mended", "mended.py:generate", checks={"min_rows": 2})
    for name in ("corpus.yaml", "corpus_tokens.yaml"):
        shutil.copy(ROOT / "include" / "specs" / name, home.specs)
    tokenizer = {**TOKENIZER, "truncation": None, "padding": None}
    (home.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    home.environment |= {"CORPUS_REPO": CORPUS, "CORPUS_TOKENIZER": str(home.folder / "tokenizer.json")}
    with home.dag_file("users.py", USERS_DAGS), live(home) as airflow:
        yield airflow


def notes(airflow, name):
    file = airflow.home.folder / f"{name}.txt"
    return file.read_text().split() if file.exists() else []


def published(airflow, name, column):
    """The value in each partition's one row."""
    table = shardmill.load(airflow.home.folder / name).to_pandas(["partition", column])
    return dict(zip(table["partition"], table[column], strict=True))


def outcome(airflow, dag, count=1):
    runs = airflow.finished(dag, count, 300)
    return max(runs, key=lambda run: run["run_after"])["state"]


def task_log(airflow, dag, task):
    files = (airflow.home.folder / ".state/logs" / f"dag_id={dag}").glob(f"*/task_id={task}/**/*.log")
    latest = max(files, key=lambda file: file.stat().st_mtime)
    return [json.loads(line) for line in latest.read_text().splitlines()]


def errors(airflow, dag, task):
    return [line["event"] for line in task_log(airflow, dag, task) if line["level"] == "error"]


def test_a_nightly_run_a_backfill_and_a_typed_partition_each_reach_both_kinds_of_consumer(airflow):
    from tests.e2e.stack import until

    def heard(name):
        return set(notes(airflow, f"{name}_events"))

    def expect(*days):
        for name in ("nightly", "derived"):
            until(lambda name=name: heard(name) >= set(days), 300, f"events of {name}")
            assert heard(name) == set(days) and len(airflow.runs(f"reads_{name}")) <= len(days)
        runs = airflow.finished("derived", len(days), 120)
        assert sorted(run["partition_key"] for run in runs) == sorted(days)
        assert published(airflow, "derived", "day") == {day: day for day in days}

    for dag in ("reads_nightly", "reads_derived", "derived", "nightly"):
        airflow.unpause(dag)
    (scheduled,) = until(lambda: airflow.runs("nightly"), 120, "the scheduled run")
    yesterday = str(dt.date.fromisoformat(scheduled["logical_date"][:10]) - dt.timedelta(1))
    expect(yesterday)

    # One run at a time: Airflow holds back an event that comes just as it starts a consumer.
    airflow.backfill("nightly", "2026-01-05", "2026-01-07", max_active_runs=1)
    expect(yesterday, "2026-01-04", "2026-01-05", "2026-01-06")
    airflow.trigger("nightly", partition="v1")
    expect(yesterday, "2026-01-04", "2026-01-05", "2026-01-06", "v1")
    assert airflow.api("GET", "importErrors")["import_errors"] == []

    airflow.backfill("nightly", "2026-02-01", "2026-02-01", dag_run_conf={"partition": "v2"})
    assert [run["state"] for run in airflow.finished("nightly", 6, 120)].count("failed") == 1
    assert "would send every one of its dates to partition v2" in errors(airflow, "nightly", "plan")[0]


def test_the_corpus_example_goes_from_text_to_tokens_in_two_configs_of_one_repo(airflow):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(airflow.home.folder / "tokenizer.json")).compile()
    airflow.unpause("corpus_tokens")
    airflow.unpause("corpus")
    assert outcome(airflow, "corpus") == outcome(airflow, "corpus_tokens") == "success"
    rows = 0
    for split in shardmill.Repository(f"{CORPUS}/text").inspect().splits:
        text, tokens = (shardmill.load(CORPUS, split, config=config).to_table() for config in ("text", "tokens"))
        assert tokens["id"].equals(text["id"])
        assert tokens["tokens"].to_pylist() == [tokenizer.encode(one).ids for one in text["text"].to_pylist()]
        rows += len(text)
    assert rows


def test_a_group_runs_between_the_users_tasks_and_calls_their_failure_callback(airflow):
    from tests.e2e.stack import until

    airflow.unpause("own")
    airflow.trigger("own", name="v1")
    assert outcome(airflow, "own") == "success" and published(airflow, "grouped", "day") == {"v1": "v1"}
    assert (notes(airflow, "steps"), notes(airflow, "failures")) == (["before", "after"], [])

    airflow.trigger("own", name="no/such/name")
    assert outcome(airflow, "own", 2) == "failed" and notes(airflow, "steps") == ["before", "after", "before"]
    assert until(lambda: notes(airflow, "failures"), 30, "the callback") == ["grouped.plan"]


def test_after_a_mend_clearing_the_failed_task_goes_on_or_says_what_to_clear(airflow):
    airflow.unpause("mended")
    run = airflow.trigger("mended", partition="a")
    assert outcome(airflow, "mended") == "failed" and "at least 2 rows" in errors(airflow, "mended", "verify")[0]
    write_spec(airflow.home, "mended", "mended.py:generate", checks={"min_rows": 1})
    airflow.clear("mended", run, "verify")
    assert outcome(airflow, "mended") == "success"

    generator = airflow.home.specs / "mended.py"
    generator.write_text("def rate():\n    return 1 / 0\ndef generate(chunk):\n    yield rate()\n")
    run = airflow.trigger("mended", partition="b")
    assert outcome(airflow, "mended", 2) == "failed" and "mended.py, line 2)" in errors(airflow, "mended", "build")[0]
    generator.write_text(ECHO)
    airflow.clear("mended", run, "build")
    assert outcome(airflow, "mended", 2) == "failed"
    assert "clear the task `plan`" in errors(airflow, "mended", "build")[0]
    airflow.clear("mended", run, "plan")
    assert outcome(airflow, "mended", 2) == "success" and list(published(airflow, "mended", "day")) == ["a", "b"]


def test_the_form_passes_params_exactly_and_its_defaults_are_no_overrides(airflow):
    from tests.e2e.stack import until

    airflow.unpause("form")
    with browser(airflow) as page:
        page.goto(f"{airflow.url}/dags/form")
        page.get_by_role("button", name="Trigger").first.click()
        page.fill("#element_partition", "a")
        page.get_by_text("Leave it empty in a backfill").wait_for()
        page.get_by_role("button", name="Generator").click()
        for name, text in {"seed": "1234567890123456789", "rate": "2.0", "sizes": "[10, 30]", "word": ""}.items():
            page.fill(f"#element_param_{name}", text)
        shoot(page, "params")
        page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
        (run,) = until(lambda: airflow.runs("form"), 60, "the form's run")
    typed = {"seed": 1234567890123456789, "rate": 2.0, "sizes": [10, 30], "word": ""}
    assert outcome(airflow, "form") == "success" and published(airflow, "form", "params") == {"a": repr(PARAMS | typed)}
    assert any(line["event"].endswith(json.dumps(typed)) for line in task_log(airflow, "form", "plan"))

    write_spec(airflow.home, "form", params=PARAMS | {"whole": 3.0})
    until(lambda: airflow.api("GET", "dags/form/details")["params"]["param_whole"]["value"] == "3.0", 120, "the parse")
    airflow.clear("form", run["dag_run_id"])
    assert outcome(airflow, "form") == "success"
    assert published(airflow, "form", "params") == {"a": repr(PARAMS | typed | {"whole": 3.0})}


def test_a_trial_leaves_its_spec_paused_and_publishes_nothing(airflow):
    from tests.e2e.stack import until

    until(lambda: "tried.trial" in [dag["dag_id"] for dag in airflow.api("GET", "dags")["dags"]], 180, "the parse")
    airflow.trigger("tried.trial")
    assert outcome(airflow, "tried.trial") == "success" and airflow.runs("tried") == []
    assert shardmill.Repository(airflow.home.folder / "tried").is_unused()


def test_the_ui_warns_of_a_missing_upstream_and_makes_a_connection_to_gcs(airflow):
    from tests.e2e.stack import until

    until(lambda: "orphan" in [dag["dag_id"] for dag in airflow.api("GET", "dags")["dags"]], 180, "the parse")
    with browser(airflow) as page:
        page.goto(f"{airflow.url}/dags/orphan")
        page.get_by_text("Warning: see Dag Docs").first.wait_for()
        page.get_by_role("button", name="Dag Docs").click()
        page.get_by_text("no sound spec in its folder").first.wait_for()
        shoot(page, "orphan")

        page.goto(f"{airflow.url}/connections")
        page.get_by_role("button", name="Add Connection").click()
        page.fill("input[name=connection_id]", "bucket")
        page.get_by_role("dialog").get_by_role("combobox").fill("Storage (shardmill)")
        page.get_by_role("option").first.click()
        page.get_by_label("Project").fill("my-project")
        page.get_by_label("Key file").fill("/keys/writer.json")
        shoot(page, "connection")
        page.get_by_role("button", name="Save").click()
        (saved,) = until(lambda: airflow.api("GET", "connections")["connections"], 60, "the connection")
    assert (saved["conn_type"], saved["login"], saved["host"]) == ("shardmill_gcs", "my-project", "/keys/writer.json")
