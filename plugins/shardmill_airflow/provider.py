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
            {
                "connection-type": "shardmill_s3",
                "hook-name": "S3 or R2 (shardmill)",
                "hook-class-name": "shardmill_airflow.hooks.S3Hook",
                "ui-field-behaviour": {
                    "hidden-fields": ["schema", "port"],
                    "relabeling": {"login": "Access key ID", "password": "Secret access key", "host": "Endpoint"},
                    "placeholders": {"host": "Empty for AWS, or https://ACCOUNT.r2.cloudflarestorage.com"},
                },
            },
        ],
    }
