"""The nightly run, the trigger form and a backfill, racing under a live scheduler."""

import datetime as dt
from urllib.parse import quote

import pytest
import requests

import shardmill
from tests.e2e.chromium import browser, shoot
from tests.support.airflow_home import Home
from tests.support.flights import flights_of, sorted_rows
from tests.support.projects import ids, write

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("live")]  # one Airflow at a time


def test_a_scheduled_run_the_form_and_a_backfill_publish_every_flight_once(tmp_path, gcs, hub, cli):
    from tests.e2e.stack import listening_addresses, live, postgres, until

    home = Home(tmp_path / "home")
    tasks = {"pool": "shardmill", "tasks": 1, "retry_delay": "5s"}
    home.example("flights", gcs, hub, airflow=tasks, start_date="2020-01-01")
    home.spec(name="broken", source={"python": "x.py:y"}, destinations={"to": "out"}, mode="quick")
    home.example("flights", gcs.another(), name="stuck", airflow={"pool": "gpus"})
    with postgres(home), live(home) as airflow:
        assert airflow.url in airflow.banner and airflow.password in airflow.banner
        assert listening_addresses(airflow.process) == {"127.0.0.1"}
        (error,) = until(lambda: airflow.api("GET", "importErrors")["import_errors"], 180, "the import error")
        assert "broken.yaml: mode: expected 'staged' or 'streaming'" in error["stack_trace"]

        with browser(airflow) as page:
            airflow.unpause("flights")
            (scheduled,) = until(lambda: airflow.runs("flights"), 120, "the scheduled run")
            tonight = dt.date.fromisoformat(scheduled["logical_date"][:10])
            days = [str(tonight - dt.timedelta(back)) for back in range(5, -1, -1)]

            page.goto(f"{airflow.url}/dags/flights")
            page.get_by_role("button", name="Trigger").first.click()
            page.fill("#element_partition", days[0])  # the backfill's first day too
            shoot(page, "form")
            airflow.backfill("flights", days[0], days[-2])
            page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
            until(lambda: any(run["run_type"] == "manual" for run in airflow.runs("flights")), 60, "the form's run")
            page.goto("about:blank")  # the UI's polling would compete for two cores

            runs = airflow.finished("flights", 7, 900)
            assert sorted((run["run_type"], run["state"]) for run in runs) == [
                *[("backfill", "success")] * 5,
                ("manual", "success"),
                ("scheduled", "success"),
            ]
            for place in (gcs, hub):
                rows = shardmill.load(place.location).to_table()
                assert sorted_rows(rows.to_pylist()) == flights_of(*days) and len(place.globbed("flight")) == len(rows)
            assert cli.json("verify", home.specs / "flights.yaml", "--deep")["ok"] and list(hub.repo.branches) == [
                "main"
            ]
            assert airflow.api("GET", "assets/events")["total_entries"] == 2 * 7  # with a key and without

            run = f"dags/flights/dagRuns/{quote(scheduled['dag_run_id'])}"
            links = airflow.api("GET", f"{run}/taskInstances/publish/links")["extra_links"]
            assert links["Bucket (gcs)"].endswith(gcs.location.removeprefix("gs:/"))
            assert links["Hub commit (hub)"].rpartition("/commit/")[2] in hub.repo.commits

            page.goto(f"{airflow.url}/{run.replace('dagRuns', 'runs')}/tasks/publish")
            page.get_by_text(f"Published partition {tonight}").first.wait_for()
            shoot(page, "log")
            page.set_viewport_size({"width": 2700, "height": 640})
            page.goto(f"{airflow.url}/{run.replace('dagRuns', 'runs')}")
            page.get_by_role("button", name="Graph").first.click()
            page.locator(".react-flow__node").first.wait_for()
            shoot(page, "graph")

            for finding in shardmill.Repository(home.specs / "flights.yaml").status().attention:
                assert finding.kind == "unusual"  # as a storm or the New Year is, if the test runs on such a day
                cli.follow(finding.text)

            page.get_by_role("button", name="Grid").first.click()
            page.set_viewport_size({"width": 1600, "height": 1000})
            assert requests.get(f"{airflow.url}/shardmill/health/flights", timeout=60).status_code == 401
            for dag, expected in {"stuck": "The pool gpus does not exist", "flights": f"{len(rows):,}"}.items():
                page.goto(f"{airflow.url}/dags/{dag}")
                page.get_by_role("link", name="Dataset health").click()
                page.frame_locator("iframe").get_by_text(expected).first.wait_for()
            assert page.frame_locator("iframe").locator("h1").inner_text() == "Healthy"
            shoot(page, "health")

            def listed():
                assets = airflow.api("GET", "assets")["assets"]
                return next(asset["extra"] for asset in assets if asset["name"] == "flights, last publish")

            assert until(listed, 120, "the next parse").keys() == {"partition", "rows"}
            page.goto(f"{airflow.url}/assets")
            page.get_by_text("flights, last publish").first.wait_for()
            shoot(page, "assets")

        assert airflow.interrupt() == []


def test_a_backfill_of_a_new_drop_folder_is_all_green_and_takes_each_file_once(tmp_path, folder):
    from tests.e2e.stack import live, postgres

    home = Home(tmp_path / "home")
    for number in range(3):
        write(tmp_path / f"incoming/{number}.csv", f"id\n{number}\n")
    source, destinations = {"files": str(tmp_path / "incoming/*.csv")}, {"to": folder.location}
    home.spec(name="orders", schedule="0 2 * * *", start_date="2026-01-01", source=source, destinations=destinations)

    with postgres(home), live(home) as airflow:  # on SQLite, the scheduler may die when runs start together
        airflow.unpause("orders")
        airflow.backfill("orders", "2026-01-05", "2026-01-07")
        assert [run["state"] for run in airflow.finished("orders", 4, 600)] == ["success"] * 4
    assert ids(folder) == [0, 1, 2]
