"""Small imitations of GCS and the Hub, on loopback, for the real clients to talk to."""

from tests.support.servers.gcs import GcsServer
from tests.support.servers.hub import HubServer

QUIET_CLIENTS = {
    "NO_GCE_CHECK": "true",
    "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA": "true",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_XET_TELEMETRY_ENABLED": "0",
    "HF_XET_CLIENT_RETRY_BASE_DELAY": "10ms",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


def client_environment(gcs: GcsServer, hub: HubServer) -> dict[str, str]:
    """To be set before the clients are imported."""
    return {**QUIET_CLIENTS, "STORAGE_EMULATOR_HOST": gcs.url, "HF_ENDPOINT": hub.url, "HF_TOKEN": hub.WRITE_TOKEN}
