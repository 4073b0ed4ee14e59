"""Chromium, kept on loopback."""

import shutil
from contextlib import contextmanager

from tests.support.projects import ROOT

SCREENSHOTS = ROOT / ".state" / "screenshots"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def blank_page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        arguments = [*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        page = chromium.new_page(viewport={"width": 1500, "height": 850}, locale="en-US")
        page.set_default_timeout(90_000)
        try:
            yield page
        finally:
            shoot(page, "last")
            chromium.close()


@contextmanager
def browser(airflow):
    """Yields a page that is logged in to Airflow."""
    with blank_page() as page:
        page.goto(airflow.url)
        page.fill("input[name=username]", "admin")
        page.fill("input[name=password]", airflow.password)
        page.click("button[type=submit]")
        page.get_by_role("link", name="Dags").first.wait_for()
        yield page


def shoot(page, name, **options):
    page.wait_for_timeout(1500)
    page.screenshot(path=SCREENSHOTS / f"{name}.png", **options)
