"""From Airflow connections to the credentials that the stores take."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from shardmill.errors import SpecError
from shardmill.storage.connections import AirflowConnection


class _Hook(BaseHook):
    """Airflow wants a class for each type of connection."""

    conn_name_attr = "connection_id"
    default_conn_name: str

    def __init__(self, connection_id: str | None = None) -> None:
        super().__init__()
        self.connection_id = connection_id or self.default_conn_name


class HuggingFaceHook(_Hook):
    """A token for the Hub, and optionally another endpoint."""

    conn_type = "huggingface"
    default_conn_name = "huggingface_default"
    hook_name = "Hugging Face"

    def get_conn(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(**credentials(self.connection_id))


class GcsHook(_Hook):
    """A service account for GCS, as a type of connection that needs no Google provider."""

    conn_type = "shardmill_gcs"
    default_conn_name = "shardmill_gcs_default"
    hook_name = "Google Cloud Storage (shardmill)"


class S3Hook(_Hook):
    """A key for S3 or R2, as a type of connection that needs no Amazon provider, and leaves `aws` to that."""

    conn_type = "shardmill_s3"
    default_conn_name = "shardmill_s3_default"
    hook_name = "S3 or R2 (shardmill)"


def credentials(connection_id: str | None) -> Mapping[str, Any]:
    """Without a connection, each client finds its own."""
    if connection_id is None:
        return {}
    try:
        connection = BaseHook.get_connection(connection_id)
    except AirflowNotFoundException:
        raise SpecError(f"Airflow has no connection {connection_id!r}. Add it under Admin > Connections.") from None
    fields = {name: getattr(connection, name) for name in ("conn_type", "host", "port", "login", "password")}
    found = AirflowConnection(conn_id=connection_id, extra=connection.extra_dejson, **fields).credentials()
    if private_key := (found.get("key") or {}).get("private_key"):
        mask_secret(private_key)
    return found
