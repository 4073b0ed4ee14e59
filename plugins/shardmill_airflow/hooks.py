"""From Airflow connections to the credentials that the stores take."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from shardmill.errors import SpecError

# Each of these selects an identity in a way that shardmill does not follow. Ignoring one would run as somebody else.
_UNSUPPORTED = ("impersonation_chain", "key_secret_name", "credential_config_file", "idp_issuer_url", "is_anonymous")


class HuggingFaceHook(BaseHook):
    """A token for the Hub, and optionally another endpoint."""

    conn_type = "huggingface"
    conn_name_attr = "connection_id"
    default_conn_name = "huggingface_default"
    hook_name = "Hugging Face"

    def __init__(self, connection_id: str = default_conn_name) -> None:
        super().__init__()
        self.connection_id = connection_id

    def get_conn(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(**credentials(self.connection_id))


class GcsHook(BaseHook):
    """A service account for GCS, as a type of connection that needs no Google provider."""

    conn_type = "shardmill_gcs"
    conn_name_attr = "connection_id"
    default_conn_name = "shardmill_gcs_default"
    hook_name = "Google Cloud Storage (shardmill)"

    def __init__(self, connection_id: str = default_conn_name) -> None:
        super().__init__()
        self.connection_id = connection_id


def credentials(connection_id: str | None) -> Mapping[str, Any]:
    """Without a connection, each client finds its own."""
    if connection_id is None:
        return {}
    try:
        connection = BaseHook.get_connection(connection_id)
    except AirflowNotFoundException:
        raise SpecError(f"Airflow has no connection {connection_id!r}. Add it under Admin > Connections.") from None
    if connection.conn_type == HuggingFaceHook.conn_type:
        if not connection.password:
            raise SpecError(f"connection {connection_id!r} has no token.")
        host = connection.host and (connection.host if "://" in connection.host else f"https://{connection.host}")
        return {"token": connection.password, "endpoint": host.rstrip("/") if host else None}
    if connection.conn_type == GcsHook.conn_type:
        if connection.host and connection.password:
            raise SpecError(f"connection {connection_id!r} has both a key and a key file. Keep one.")
        return _service_account(f"connection {connection_id!r}", connection.login, connection.host, connection.password)
    if connection.conn_type == "google_cloud_platform":
        return _google(connection)
    raise SpecError(
        f"connection {connection_id!r} is {connection.conn_type}; expected huggingface, shardmill_gcs or "
        "google_cloud_platform."
    )


def _google(connection: Connection) -> Mapping[str, Any]:
    """Read directly: the Google provider would add over a hundred packages."""
    extra = {
        key.removeprefix("extra__google_cloud_platform__"): value for key, value in connection.extra_dejson.items()
    }
    where = f"connection {connection.conn_id!r}"
    if unsupported := [key for key in _UNSUPPORTED if extra.get(key)]:
        raise SpecError(
            f"{where} sets {unsupported[0]}, which shardmill does not support. Use key_path or keyfile_dict."
        )
    if extra.get("key_path") and extra.get("keyfile_dict"):
        raise SpecError(f"{where} sets both key_path and keyfile_dict. Keep one.")
    return _service_account(where, extra.get("project"), extra.get("key_path"), extra.get("keyfile_dict"))


def _service_account(where: str, project: str | None, key_file: str | None, key: Any) -> Mapping[str, Any]:
    try:
        key = Path(key_file).read_text() if key_file else key
        key = dict(json.loads(key) if isinstance(key, str) else key) if key else None
    except OSError as error:
        raise SpecError(f"{where}: {key_file}: {error.strerror}.") from None
    except (ValueError, TypeError):
        raise SpecError(f"{where}: its key is not a JSON object.") from None
    if key and key.get("private_key"):
        key["private_key"] = key["private_key"].replace("\\n", "\n")  # pasting into the form escapes it twice
        mask_secret(key["private_key"])
    return {"project": project or (key or {}).get("project_id"), "key": key}
