"""What Airflow asks of a provider package: the connection type."""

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
            }
        ],
    }
