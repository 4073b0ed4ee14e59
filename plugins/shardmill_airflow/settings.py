"""From a spec's `airflow` section to the arguments of an operator."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from shardmill.spec import Spec
from shardmill.spec.keys import StageName, TaskSettings

_DEFAULTS = {"retries": 2, "retry_delay": timedelta(seconds=30)}


def task_arguments(spec: Spec, file: Path, stage: StageName, default_args: Mapping[str, Any]) -> dict[str, Any]:
    """The stage's settings win over the spec's, those over the user's `default_args`, and those over our defaults."""
    settings: dict[str, Any] = {}
    for layer in (spec.airflow, spec.airflow.stages.get(stage, TaskSettings())):
        settings |= layer.model_dump(include=set(TaskSettings.model_fields), exclude_none=True)
    if "retry_delay" in settings:
        settings["retry_delay"] = timedelta(seconds=settings["retry_delay"])
    if "timeout" in settings:
        settings["execution_timeout"] = timedelta(seconds=settings.pop("timeout"))
    if "pod_override" in settings.get("executor_config", ()):
        settings["executor_config"]["pod_override"] = _pod(settings["executor_config"]["pod_override"])
    defaults = {key: value for key, value in _DEFAULTS.items() if key not in default_args}
    return {"spec_file": str(file), **defaults, **settings}


def _pod(manifest: Any) -> Any:
    """The Kubernetes executor takes only its client's own class, which YAML cannot give."""
    if "spec" in manifest:  # the class insists on containers, and Airflow calls the task's own "base"
        manifest = {**manifest, "spec": {"containers": [{"name": "base"}], **manifest["spec"]}}
    try:
        from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
    except ImportError:  # then that executor is not in use
        return manifest
    return PodGenerator.deserialize_model_dict(manifest)
