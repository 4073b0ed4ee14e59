"""The pages on health, the audit and backfills under a live scheduler, as someone on call meets them."""

import json
import shutil
import threading

import pytest

import shardmill
from tests.airflow.conftest import ACCOUNT
from tests.conftest import HUB
from tests.e2e.chromium import browser, shoot
from tests.support.airflow_home import Home
from tests.support.nights import NIGHTLY, night
from tests.support.servers.s3 import KEY, SECRET

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("live")]  # one Airflow at a time
ROWS = """
import pathlib
def generate(chunk):
    rows = int(pathlib.Path(__file__).with_name("rows.txt").read_text())
    yield {"word": [f"cell {number} of {chunk.partition}" for number in range(rows)]}
"""
GROUPS = f"""
import os, pathlib
SPECS = pathlib.Path(os.environ["AIRFLOW_HOME"]) / "elsewhere"
with DAG("own", schedule={NIGHTLY!r}):
    task_group(SPECS / "first.yaml") >> task_group(SPECS / "second.yaml")
with DAG("unrelated"):
    task(lambda: None, task_id="plan", doc=f"Spec: {{SPECS}}/first.yaml")()
"""


def write_spec(home, name, to=None, **keys):
    source, destinations = {"python": "rows.py:generate"}, to or {"to": str(home.folder / name)}
    home.spec(name=name, mode="streaming", source=source, destinations=destinations, airflow={"retries": 0}, **keys)
    return home.specs / f"{name}.yaml"


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    from tests.e2e.stack import live, postgres, until

    home = Home(tmp_path_factory.mktemp("tabs"), HF_TOKEN="", AWS_SECRET_ACCESS_KEY="not-the-connection's")
    (elsewhere := home.folder / "elsewhere").mkdir()
    for folder in (home.specs, elsewhere):
        (folder / "rows.py").write_text(ROWS)
        (folder / "rows.txt").write_text("10")
    for name, nights in {"first": (2, 1, 0), "second": (3, 1, 0)}.items():
        spec = shutil.move(write_spec(home, name), elsewhere)
        for ago in nights:
            shardmill.run(spec, night(ago))
    write_spec(home, "stores")
    write_spec(home, "daily", schedule="0 2 * * *", start_date="2026-01-01", timezone="Europe/Paris")
    with home.dag_file("users.py", GROUPS), postgres(home), live(home) as airflow:
        until(lambda: {"own", "stores"} <= {dag["dag_id"] for dag in airflow.api("GET", "dags")["dags"]}, 180, "DAGs")
        yield airflow


def tab(page, airflow, dag):
    page.goto(f"{airflow.url}/dags/{dag}")
    page.get_by_role("link", name="Dataset health").click()
    return page.frame_locator("iframe").locator("body:has(h1, p)")


def test_the_audit_is_due_without_being_unpaused(airflow):
    audit = airflow.api("GET", "dags/shardmill_audit")
    assert not audit["is_paused"] and audit["next_dagrun_run_after"]


def test_a_dag_with_groups_is_judged_by_its_own_schedule_and_opens_on_the_worst(airflow):
    with browser(airflow) as page:
        text = tab(page, airflow, "own").inner_text()
        assert text.startswith("1 of 2 datasets needs attention") and text.index("second") < text.index("first")
        assert f"Partition {night(2)} is missing, which the DAG own should have made" in text
        page.frame_locator("iframe").get_by_role("link", name="first").click()
        page.frame_locator("iframe").get_by_text("Latest commits").wait_for()
        assert "cell 0" not in page.frame_locator("iframe").locator("body").inner_text()  # it has no `preview`
        assert "publishes no shardmill dataset" in tab(page, airflow, "unrelated").inner_text()

        (spec := airflow.home.folder / "elsewhere" / "first.yaml").rename(away := spec.with_suffix(".away"))
        try:
            text = page.request.get(f"{airflow.url}/shardmill/health/own").text()
        finally:
            away.rename(spec)
        assert "API server lacks the spec of first" in text


def test_the_tab_reads_every_store_by_saved_connections_and_names_one_that_hangs(airflow, gcs, minio, hub):
    connections = {
        "gcs": {"conn_type": "shardmill_gcs", "login": "p", "password": json.dumps(ACCOUNT)},
        "s3": {"conn_type": "shardmill_s3", "login": KEY, "password": SECRET, "host": minio.server.url},
        "hub": {"conn_type": "huggingface", "password": HUB.WRITE_TOKEN},
    }
    for name, fields in connections.items():  # by the request that the UI's form makes
        airflow.api("POST", "connections", connection_id=name, **fields)
    places = {"gcs": gcs, "s3": minio, "hub": hub}
    to = {name: {"url": place.location, "connection": name} for name, place in places.items()}
    spec = write_spec(airflow.home, "stores", to, preview=True)
    for ago in (1, 0):
        shardmill.run(spec, night(ago), own_credentials=True)

    with browser(airflow) as page:
        text = tab(page, airflow, "stores").inner_text()
        assert "Healthy" in text and text.count("verified") == 3
        assert text.count(f"of {night(0)}") == text.count(f"of {night(1)}") == 4

        text = tab(page, airflow, "shardmill_audit").inner_text()
        assert text.startswith("2 of 4 datasets need attention") and "stores: Healthy" in text
        shoot(page, "verdicts")
        page.goto(f"{airflow.url}/plugin/datasets")
        assert page.frame_locator("iframe").locator("h1").inner_text() == text.splitlines()[0]

        released = threading.Event()
        gcs.server.before_next(".*", lambda: released.wait(60))
        try:
            assert f"got no answer from {gcs.location}" in tab(page, airflow, "stores").inner_text()
        finally:
            released.set()


def test_first_publishes_at_once_all_emit_and_nothing_sticks_to_a_later_backfill(airflow):
    home, days = airflow.home, ("2026-01-05", "2026-01-07")

    def backfill(first, last, **options):
        """Return the states of its runs."""
        airflow.backfill("daily", first, last, **options)
        runs = airflow.finished("daily", 4, 400)
        return [run["state"] for run in runs if first <= run["logical_date"][:10] <= last]

    def rows():
        return shardmill.load(home.folder / "daily", first=days[0], last=days[0]).num_rows

    with browser(airflow) as page:
        page.goto(f"{airflow.url}/dags/daily")
        page.get_by_role("button", name="Trigger").first.click()
        page.get_by_role("dialog").get_by_text("Backfill", exact=True).click()
        shoot(page, "backfill")
        assert page.get_by_text("set that to Europe/Paris first").bounding_box()["y"] < page.viewport_size["height"]
        page.goto(f"{airflow.url}/dags/daily")
        page.get_by_role("button", name="Dag Docs").click()
        assert page.get_by_role("link", name="daily.trial").evaluate("a => a.href") == f"{airflow.url}/dags/daily.trial"

    # With "Override parameters", the UI sends all the fields of the form. Without it, it sends none.
    form = {name: param["value"] for name, param in airflow.api("GET", "dags/daily/details")["params"].items()}
    airflow.unpause("daily")
    assert backfill(*days, dag_run_conf=form | {"replace": True}, max_active_runs=3) == ["success"] * 3
    assert airflow.api("GET", "assets/events")["total_entries"] == 2 * 4

    (home.specs / "rows.txt").write_text("1")
    again = {"reprocess_behavior": "completed"}
    assert backfill(days[0], days[0], **again) == ["failed"] and rows() == 10
    assert backfill(days[0], days[0], **again, dag_run_conf=form | {"partition": "v1", "replace": True}) == ["failed"]
    (home.specs / "rows.txt").write_text("9")
    assert backfill(days[0], days[0], reprocess_behavior="failed") == ["success"] and rows() == 9
