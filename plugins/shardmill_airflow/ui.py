"""The plugin that gives each DAG's page a tab with its dataset's health."""

from typing import Any
from urllib.parse import urlsplit

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin


class LazyHealthApp:
    """Every process of Airflow loads its plugins, but only the API server needs what the page imports."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from shardmill_airflow.health_page import app

        await app(scope, receive, send)


class ShardmillPlugin(AirflowPlugin):
    name = "shardmill"
    fastapi_apps = [{"name": "shardmill", "app": LazyHealthApp(), "url_prefix": "/shardmill"}]
    external_views = [
        {
            "name": "Dataset health",
            "href": urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
            + "/shardmill/health/{DAG_ID}",
            "destination": "dag",
            "url_route": "dataset-health",
        }
    ]
