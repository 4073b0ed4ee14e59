"""What Airflow asks of a provider package: the connection types."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "shardmill",
        "name": "shardmill",
        "description": "Publishes generated datasets as Parquet shards.",
        "connection-types": [
            {
                "connection-type": "huggingface",
                "hook-name": "Hugging Face",
                "hook-class-name": "shardmill_airflow.hooks.HuggingFaceHook",
                "ui-field-behaviour": {
                    "hidden-fields": ["schema", "port", "login", "extra"],
                    "relabeling": {"password": "Token", "host": "Endpoint"},
                    "placeholders": {"host": "https://huggingface.co"},
                },
            },
            {
                "connection-type": "shardmill_gcs",
                "hook-name": "Google Cloud Storage (shardmill)",
                "hook-class-name": "shardmill_airflow.hooks.GcsHook",
                "ui-field-behaviour": {
                    "hidden-fields": ["schema", "port", "extra"],
                    "relabeling": {"password": "Key (JSON)", "host": "Key file", "login": "Project"},
                    "placeholders": {"host": "A path on the workers, in place of the key"},
                },
            },
        ],
    }
