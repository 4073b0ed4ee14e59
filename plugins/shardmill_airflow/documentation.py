"""What a DAG's page says about its spec."""

from collections.abc import Sequence

from shardmill.names import as_markdown
from shardmill.runtime.units import counted, human_size
from shardmill.spec import SourceSettings, Spec
from shardmill.spec.loading import SpecFolder
from shardmill_airflow.form import TRIAL

WARNING_TAG = "Warning: see Dag Docs"  # of all that a DAG can say, only its tags are shown without a click


def page_warnings(spec: Spec, folder: SpecFolder) -> list[str]:
    if spec.after and spec.after not in folder.specs:
        return [f"This runs after {spec.after}, but no sound spec in its folder has that name."]
    return []


def documentation(spec: Spec, warnings: Sequence[str]) -> str:
    fractions = ", ".join(f"{name} {fraction:.4g}" for name, fraction in spec.splits.items())
    facts = {
        "Source": _source_text(spec.source),
        "Partition": _partition_text(spec),
        "Splits": fractions + (f", by {spec.split_by}" if spec.split_by else ""),
        "Shards": f"about {human_size(spec.shard_size)}, effort {spec.effort}, {spec.mode} mode",
        **{f"Destination {key}": destination.url for key, destination in spec.destinations.items()},
    }
    paragraphs = [
        f"### {as_markdown(spec.name)}",
        f"To try it without publishing, trigger [{as_markdown(spec.name + TRIAL)}](dags/{spec.name}{TRIAL}).",
        *(f"**Warning**: {as_markdown(warning)}" for warning in warnings),
        as_markdown(spec.description.strip()),
        "\n".join(f"- **{as_markdown(label)}**: {as_markdown(value)}" for label, value in facts.items()),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _partition_text(spec: Spec) -> str:
    if spec.after:
        return f"each that {spec.after} publishes"
    offset = f", {counted(abs(spec.day_offset), 'day')} {'earlier' if spec.day_offset < 0 else 'later'}"
    return f"the run's {spec.partition_by} in {spec.timezone}" + (offset if spec.day_offset else "")


def _source_text(source: SourceSettings) -> str:
    if source.files:
        return ", ".join(source.files)
    if source.dataset:
        return f"{source.python}, for each shard of {source.dataset}" if source.python else source.dataset
    if source.items is None:
        return f"{source.python}, {counted(source.chunks, 'chunk')}"
    items = source.items if isinstance(source.items, str) else counted(len(source.items), "item")
    return f"{source.python}, for {items}"
