"""The values that one run gives a generator's params. Each has the type that the spec gives its param."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardmill.errors import SpecError
from shardmill.names import unknown_name
from shardmill.spec.keys import Spec
from shardmill.spec.loading import expand

KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "text",
    list: "a list in JSON, such as [10, 30]",
    dict: 'a mapping in JSON, such as {"size": 10}',
}
_EXACT_FLOATS = 2**53  # below this, a float holds every integer


def parse_param(spec: Spec, name: str, text: str) -> Any:
    """Return what was typed for a param, on the command line or in a form. Text stays exactly as it is."""
    kind = type(_default(spec, name))
    if kind is str:
        return text
    if kind is bool and text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError):
        if kind is float:
            return float(text)  # such as .5, which is no JSON
    return text


def check_params(spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in their params' types. A param whose default is null takes any JSON value."""
    return {name: _as_kind(name, value, type(_default(spec, name))) for name, value in given.items()}


def _default(spec: Spec, name: str) -> Any:
    declared = spec.source.params
    if name not in declared:
        raise SpecError(f"param {unknown_name(name, declared)}", "To add one, give it a default under `source.params`.")
    return expand(declared[name], f"source.params.{name}")


def _as_kind(name: str, given: Any, kind: type) -> Any:
    try:
        value = json.loads(json.dumps(given))  # as a worker will get it, with a list in place of a tuple
    except (TypeError, ValueError) as error:
        raise SpecError(f"param `{name}` is stored in the plan, so it must be a JSON value: {error}.") from None
    if kind is float and type(value) is int and abs(value) <= _EXACT_FLOATS:
        return float(value)
    if kind is int and type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS:
        return int(value)
    if kind in KINDS and type(value) is not kind:
        raise SpecError(f"param `{name}`: expected {KINDS[kind]}, as the spec has, found {given!r:.80}.")
    return value
