"""The trigger form, and reading back what a run asks for.

A typed field would pass through JavaScript, which rounds large integers, turns 2.0 into 2 and the items of an edited
list into text. So each param is a text field, and is parsed here. The form also stores all its defaults in the run's
conf. A hidden field records what they were, so that they are not taken for overrides after the spec has changed.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from airflow.sdk import Param
from pydantic import StrictBool

from shardmill.errors import SpecError
from shardmill.names import short_hash, unknown_name
from shardmill.spec import Spec, expand, validate
from shardmill.spec.keys import Count, Section
from shardmill.spec.params import KINDS, check_params, parse_param

_PARAM = "param_"
_DEFAULTS = "defaults_"
_HEADING = "about_backfills"
_LINEAGE = "openlineage"  # Airflow adds this key when another DAG triggers the run
TRIAL = ".trial"  # ends the id of the DAG that tries a spec


class Request(Section):
    """What a run's conf asks for. It is read from there, since Airflow can be told not to put it into `params`."""

    partition: str | None = None
    replace: StrictBool = False
    force: StrictBool = False
    keep_finished: StrictBool = False
    limit: Count | None = None
    params: dict[str, Any] = {}


def form(spec: Spec, is_trial: bool) -> dict[str, Param]:
    partition = Param(
        None,
        type=["null", "string"],
        title="Partition",
        description=f"A date such as 2026-01-05 or a name such as v1. If empty, the run's own {spec.partition_by}."
        + ("" if is_trial else f" Leave it empty in a backfill. To publish nothing, trigger {spec.name}{TRIAL}."),
    )
    heading = _backfill_heading(spec) if spec.schedule and not is_trial else {}
    fields = {**heading, "partition": partition, **(_trial_fields() if is_trial else _run_fields())}
    shown = _shown(spec)
    for name, value in shown.items():
        fields[_PARAM + name] = _field(name, value, spec.source.params[name])
    if shown:
        fields[_defaults_key(shown)] = Param(json.dumps(shown), const=json.dumps(shown))
    return fields


def _backfill_heading(spec: Spec) -> dict[str, Param]:
    """A section's title is the first text of ours in the form, and the only one that is seen without scrolling."""
    title = (
        f"In a backfill, dates are in the UI's time zone, so set that to {spec.timezone} first. The fields below count "
        'only with "Override parameters", even for new days; without it, a day keeps its old params.'
    )
    return {_HEADING: Param(True, const=True, section=title)}


def _run_fields() -> dict[str, Param]:
    return {
        "replace": _switch(
            "Replace", "Replace the partition's rows even where that looks like an accident. It holds for one publish."
        ),
        "force": _switch("Force", "Make every chunk again, finished or not."),
        "keep_finished": _switch(
            "Keep finished chunks", "Reuse finished chunks although the generator's code has changed."
        ),
    }


def _trial_fields() -> dict[str, Param]:
    description = "So many chunks are made, uploaded and verified. Nothing is published."
    return {"limit": Param(1, type="integer", minimum=1, title="Chunk limit", description=description)}


def _switch(title: str, description: str) -> Param:
    return Param(False, type="boolean", title=title, description=description)


def read_request(spec: Spec, run: Any, is_trial: bool, users_params: Collection[str]) -> Request:
    """Return what a run of a spec's own DAG asks for. `users_params` are those that were given to `build_dags`."""
    conf: Mapping[str, Any] = run.conf or {}
    if conf.get("limit") is not None and not is_trial:
        raise SpecError(f"this DAG publishes, and takes no `limit`. For a trial, trigger {spec.name}{TRIAL}.")
    fields = form(spec, is_trial)
    known = [key for key in (*fields, *users_params) if not key.startswith((_DEFAULTS, _HEADING))]
    for key, value in conf.items():
        is_untouched = value is None or value == _recorded(spec, conf).get(key.removeprefix(_PARAM))
        is_outdated = is_untouched and (key.startswith(_PARAM) or key == "limit")  # the form has since lost that field
        if not (key in known or key.startswith(_DEFAULTS) or key in (_LINEAGE, _HEADING) or is_outdated):
            raise SpecError(f"the run's conf: key {unknown_name(key, known)} Nothing was published.")
    given = {key: conf[key] for key in Request.model_fields.keys() & fields.keys() if conf.get(key) is not None}
    defaults = {"limit": 1} if is_trial else {}
    request = validate(Request, defaults | given | {"params": _overrides(spec, conf)}, "the run's conf")
    if request.partition and run.run_type == "backfill":
        raise SpecError(
            f"this backfill would send every one of its dates to partition {request.partition}. Partition and Replace "
            "are now taken out of its runs. Start it again, for the failed runs too, and leave Partition empty."
        )
    return request


def _overrides(spec: Spec, conf: Mapping[str, Any]) -> dict[str, Any]:
    """Return the params that a run's conf sets. Each is text from the form, or any JSON value from the API."""
    recorded = _recorded(spec, conf)
    shown = recorded or _shown(spec)
    found = {}
    for name, default in expand(spec.source.params, "source.params").items():
        if _PARAM + name not in conf:
            continue
        given = conf[_PARAM + name]
        if given is None and recorded and isinstance(default, str):
            given = ""  # the form sends an emptied field as null
        is_emptied = given is None or (given == "" and not isinstance(default, str))
        if not is_emptied and given != shown.get(name):
            found[name] = parse_param(spec, name, given) if isinstance(given, str) else given
    return check_params(spec, found)


def _recorded(spec: Spec, conf: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that the form showed when it made this conf; none if the conf came from elsewhere."""
    keys = [key for key in (_defaults_key(_shown(spec)), *conf) if key in conf and key.startswith(_DEFAULTS)]
    return json.loads(conf[keys[0]]) if keys else {}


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
    expected = f"Takes {KINDS[type(value)]}." if isinstance(value, list | dict) else None
    return Param(shown, description=expected, title=name, section="Generator", **layout)
