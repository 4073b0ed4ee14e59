"""The types of connection that Airflow's UI offers."""

import pytest

pytestmark = pytest.mark.xdist_group("airflow")


def test_the_ui_offers_s3_under_a_type_that_the_amazon_provider_does_not_have(airflow):
    forms, hook = airflow("""
from airflow.api_fastapi.core_api.services.ui.connections import HookMetaService
from airflow.providers_manager import ProvidersManager
ours = [one for one in HookMetaService.hook_meta_data() if "shardmill" in str(one.hook_class_name)]
result = {one.connection_type: one.model_dump() for one in ours}, ProvidersManager().hooks["shardmill_s3"].hook_name
""")
    assert set(forms) == {"huggingface", "shardmill_gcs", "shardmill_s3"}
    assert forms["shardmill_s3"]["hook_name"] == hook == "S3 or R2 (shardmill)"
    fields = forms["shardmill_s3"]["standard_fields"]
    titles = [fields[name]["title"] for name in ("login", "password", "host")]
    assert titles == ["Access key ID", "Secret access key", "Endpoint"]


def test_a_task_gets_the_key_and_the_whole_endpoint_of_an_s3_connection(airflow):
    found = airflow("""
import os
from shardmill_airflow.hooks import credentials
os.environ["AIRFLOW_CONN_MINIO"] = "shardmill-s3://http://id:words@127.0.0.1:9000?region_name=weur"
result = {key: value for key, value in credentials("minio").items() if value}
""")
    server = {"endpoint_url": "http://127.0.0.1:9000", "region_name": "weur"}
    assert found == {"aws_access_key_id": "id", "aws_secret_access_key": "words", **server}
