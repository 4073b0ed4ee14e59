"""The plugin that gives each DAG's page a tab with its dataset's health, and Airflow a page with them all."""

from typing import Any
from urllib.parse import urlsplit

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin

from shardmill_airflow import spent_conf

_HEALTH = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/") + "/shardmill/health/"


class LazyHealthApp:
    """Every process of Airflow loads its plugins, but only the API server needs what the page imports."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from shardmill_airflow.health_page import app

        await app(scope, receive, send)


class ShardmillPlugin(AirflowPlugin):
    name = "shardmill"
    fastapi_apps = [{"name": "shardmill", "app": LazyHealthApp(), "url_prefix": "/shardmill"}]
    external_views = [
        {"name": "Dataset health", "href": _HEALTH + "{DAG_ID}", "destination": "dag", "url_route": "dataset-health"},
        {"name": "Datasets", "href": _HEALTH, "destination": "nav", "category": "browse", "url_route": "datasets"},
    ]
    listeners = [spent_conf]
