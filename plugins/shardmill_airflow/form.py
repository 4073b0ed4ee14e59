"""The trigger form, and reading a generator's params back from it.

A typed field would pass through JavaScript, which rounds large integers, turns 2.0 into 2 and the items of an edited
list into text. So each param is a text field, and is parsed here. The form also stores all its defaults in the run's
conf. A hidden field records what they were, so that they are not taken for overrides after the spec has changed.
"""

import json
from collections.abc import Mapping
from typing import Any

from airflow.sdk import Param

from shardmill.errors import SpecError
from shardmill.names import PARTITION, short_hash
from shardmill.spec import Spec, expand

_PARAM = "param_"
_DEFAULTS = "defaults_"
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "text",
    list: "a list in JSON, such as [10, 30]",
    dict: 'a mapping in JSON, such as {"size": 10}',
}


def form(spec: Spec) -> dict[str, Param]:
    fields = {
        "partition": Param(
            None,
            type=["null", "string"],
            pattern=f"^({PARTITION})?$",
            title="Partition",
            description=f"A date such as 2026-01-05 or a name such as v1. If empty, the run's own {spec.partition_by}.",
        ),
        "force": Param(False, type="boolean", title="Force", description="Make every chunk again, finished or not."),
        "keep_finished": Param(
            False,
            type="boolean",
            title="Keep finished chunks",
            description="Reuse finished chunks although the generator's code has changed.",
        ),
        "limit": Param(
            None,
            type=["null", "integer"],
            minimum=1,
            title="Chunk limit",
            description=(
                "Makes this run a trial of so many chunks, which publishes nothing. Take care: a backfill ignores this "
                'form, and publishes, unless "Override parameters" is ticked. Unpausing the DAG also starts its latest '
                "scheduled run, which publishes. `shardmill run --limit` tries a paused spec."
            ),
        ),
    }
    shown = _shown(spec)
    for name, value in shown.items():
        fields[_PARAM + name] = _field(name, value, spec.source.params[name])
    if shown:
        fields[_defaults_key(shown)] = Param(json.dumps(shown), const=json.dumps(shown))
    return fields


def overrides(spec: Spec, conf: Mapping[str, Any]) -> dict[str, Any]:
    """Return the params that a run's conf sets, each in the type that the spec gives it. Text stays as it was typed."""
    declared = expand(spec.source.params, "source.params")
    current = _shown(spec)
    recorded = [key for key in (_defaults_key(current), *conf) if key in conf and key.startswith(_DEFAULTS)]
    shown = json.loads(conf[recorded[0]]) if recorded else current
    found = {}
    for name, default in declared.items():
        if _PARAM + name not in conf:
            continue
        given = conf[_PARAM + name]
        if given is None and recorded and isinstance(default, str):
            given = ""  # the form sends an emptied field as null
        is_emptied = given is None or (given == "" and not isinstance(default, str))
        if not is_emptied and given != shown.get(name):
            found[name] = _parsed(name, given, default)
    return found


def _shown(spec: Spec) -> dict[str, str | bool]:
    """Return what the form has in each param's field. Variables stay unexpanded, since they may hold secrets."""
    return {name: _as_field(value) for name, value in spec.source.params.items()}


def _as_field(value: Any) -> str | bool:
    if value is None:
        return ""
    return value if isinstance(value, str | bool) else json.dumps(value, ensure_ascii=False, default=str)


def _defaults_key(shown: Mapping[str, Any]) -> str:
    """It changes with the defaults, or Airflow would refuse an earlier run's conf for differing from the constant."""
    return _DEFAULTS + short_hash(shown)[:8]


def _field(name: str, shown: str | bool, value: Any) -> Param:
    if isinstance(shown, bool):
        return Param(shown, type=["null", "boolean"], title=name, section="Generator")
    layout: dict[str, Any] = {"format": "multiline"} if "\n" in shown else {}
    expected = f"Takes {_KINDS[type(value)]}." if isinstance(value, list | dict) else None
    return Param(shown, description=expected, title=name, section="Generator", **layout)


def _parsed(name: str, given: Any, default: Any) -> Any:
    """`given` is text from the form, or any JSON value from the API."""
    kind = type(default)
    value = _json_or_text(given) if isinstance(given, str) and kind is not str else given
    if kind is float and type(value) is int and abs(value) <= 2**53:
        return float(value)
    if kind is int and type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if kind in _KINDS and type(value) is not kind:
        raise SpecError(f"param `{name}`: expected {_KINDS[kind]}, as the spec has, found {given!r:.80}.")
    return value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
