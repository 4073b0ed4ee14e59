"""From YAML files to validated specs, with errors that give the file, the key and what is allowed."""

import difflib
import glob
import os
import re
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from shardmill.errors import SpecError
from shardmill.locations import PathOrUrl, expand_home, is_url
from shardmill.names import MAX_DEPTH, MAX_SPEC_BYTES
from shardmill.spec.keys import Spec

Model = TypeVar("Model", bound=BaseModel)
SUFFIXES = (".yaml", ".yml")
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_AS_WRITTEN = ("description", "card")  # text for the card, in which `${VAR}` is just text
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_MAX_VALUES = 100_000  # once aliases are followed
_MAX_ERRORS = 10  # shown at once


class _SpecLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# What an unquoted value must look like to be anything but text. So `010`, `no`, `1:30` and `2026-01-05` stay as typed,
# and `1e-3` is a number. A YAML 1.2 loader would not do: it reads `010` as 10 and `0x1F` as 31.
_SCALARS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(((0|[1-9]\d*)\.\d*|\.\d+)([eE][-+]?\d+)?|[1-9]\d*[eE][-+]?\d+)",
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
}
_SpecLoader.yaml_implicit_resolvers = {}
for _kind, _pattern in _SCALARS.items():
    _SpecLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"^(?:{_pattern})$"), None)


def spec_file_of(given: PathOrUrl | Sequence[PathOrUrl]) -> str | None:
    """Return the absolute path of a spec that was given in place of a location, if that is what it is."""
    if not isinstance(given, str | os.PathLike) or is_url(os.fspath(given)):
        return None
    path = Path(given)
    return str(path.absolute()) if path.suffix.lower() in SUFFIXES and not path.is_dir() else None


def load_spec(path: Path) -> Spec:
    """Read a spec. Folders in it are taken relative to the file."""
    try:
        raw = _parse(path)
        with _naming(path):
            values = _with_variables_expanded(raw)
        spec = validate(Spec, values, str(path))
        with _naming(path):
            return _anchored(spec, path.resolve().parent)
    except SpecError:
        raise
    except Exception as error:  # whatever is wrong with one spec must name its file, and spare the others
        raise SpecError(f"{path} cannot be read as a spec: {type(error).__name__}: {error}") from error


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None


def _with_variables_expanded(raw: dict[str, Any]) -> dict[str, Any]:
    """A variable may hold a secret, so none is expanded into what goes on the card."""
    for key, names in _names_on_the_card(raw).items():
        if variable := _VARIABLE.search(str(names)):
            raise SpecError(
                f"{key}: these names go on the dataset's card, so they take no variable, found {variable[0]}. "
                "Write them out."
            )
    values = {key: value if key in _AS_WRITTEN else expand(value, str(key)) for key, value in raw.items()}
    if "params" in _section(raw, "source"):
        # Params are shown in Airflow and stored in the plan, so their variables wait until the generator is called.
        values["source"]["params"] = raw["source"]["params"]
    return values


def _names_on_the_card(raw: dict[str, Any]) -> dict[str, Any]:
    """Return, by key, the values that name columns or classes."""
    columns = _section(raw, "columns")
    return {
        **{f"source.{key}": _section(raw, "source").get(key) for key in ("names", "drop", "rename")},
        **{f"columns.{name}.names": _section(columns, name).get("names") for name in columns},
    }


def _section(keys: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the keys under a key. What else may stand there is left for validation to refuse."""
    section = keys.get(key)
    return section if isinstance(section, dict) else {}


def with_variables_shown(spec: Spec, path: Path) -> Spec:
    """Return a spec to display, not to run: its free text has each variable as it is written in the file."""
    raw = _parse(path)

    def as_written(section: Model, keys: dict[str, Any], *names: str) -> Model:
        written = {name: keys[name] for name in names if _VARIABLE.search(str(keys.get(name)))}
        if isinstance(written.get("files"), str):
            written["files"] = [written["files"]]
        return section.model_copy(update=written)

    destinations = {
        key: as_written(destination, keys if isinstance(keys, dict) else {"url": keys}, "url")
        for (key, destination), keys in zip(spec.destinations.items(), raw["destinations"].values(), strict=True)
    }
    source = as_written(spec.source, raw["source"], "files", "dataset", "python", "items")
    return as_written(spec, raw, "split_by").model_copy(update={"destinations": destinations, "source": source})


def _anchored(spec: Spec, folder: Path) -> Spec:
    """Return the spec with its paths taken relative to a folder."""
    destinations = {
        key: entry.model_copy(update={"url": _anchor(entry.url, str(folder))})
        for key, entry in spec.destinations.items()
    }
    if len({entry.url for entry in destinations.values()}) < len(destinations):
        raise SpecError("destinations: two of them are the same place.")
    source, pattern_folder = spec.source, glob.escape(str(folder))
    if source.files:
        source = source.model_copy(update={"files": tuple(_anchor(files, pattern_folder) for files in source.files)})
    if source.dataset:
        source = source.model_copy(update={"dataset": _anchor(source.dataset, str(folder))})
    if source.media_root:
        source = source.model_copy(update={"media_root": _anchor(source.media_root, str(folder))})
    if source.items_glob:
        source = source.model_copy(update={"items": _anchor(source.items_glob, pattern_folder)})
    if source.wait and source.wait.marker:
        wait = source.wait.model_copy(update={"marker": _anchor(source.wait.marker, pattern_folder)})
        source = source.model_copy(update={"wait": wait})
    tokens = spec.tokens
    if tokens and tokens.tokenizer.endswith(".json"):
        tokens = tokens.model_copy(update={"tokenizer": _anchor(tokens.tokenizer, str(folder))})
    return spec.model_copy(update={"destinations": destinations, "source": source, "tokens": tokens})


def _anchor(location: str, folder: str) -> str:
    return location if is_url(location) else os.path.normpath(Path(folder, expand_home(location)))


def _parse(path: Path) -> dict[str, Any]:
    """Read a file's YAML as plain values, within the limits on a spec's size."""
    try:
        if path.stat().st_size > MAX_SPEC_BYTES:
            raise SpecError(f"{path}: a spec is at most {MAX_SPEC_BYTES:,} bytes. Keep data out of `params`.")
        with path.open("rb") as file:
            raw = yaml.load(file, _SpecLoader)
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SpecError(f"{path} is not valid YAML: {error}") from None
    except RecursionError:
        raise SpecError(f"{path}: a spec nests at most {MAX_DEPTH} deep.") from None
    if not isinstance(raw, dict):
        raise SpecError(f"{path}: expected keys such as `name`, `source` and `destinations`.")
    _check_size(raw, path)
    return raw


def _check_size(raw: dict[str, Any], path: Path) -> None:
    """Refuse a spec that is too deep or too large. Aliases can make a short file either, or even endless."""
    values: list[Any] = [raw]  # all those at one depth
    for _ in range(MAX_DEPTH):
        containers = [value for value in values if isinstance(value, dict | list)]
        if sum(map(len, containers)) > _MAX_VALUES:
            raise SpecError(f"{path}: a spec holds at most {_MAX_VALUES:,} values.")
        values = []
        for container in containers:
            values.extend(container.values() if isinstance(container, dict) else container)
        if not values:
            return
    raise SpecError(f"{path}: a spec nests at most {MAX_DEPTH} deep.")


def expand(value: Any, key: str = "") -> Any:
    """Replace `${VAR}` and `${VAR:-default}`. A lone variable that holds a plain integer becomes that integer."""
    if isinstance(value, dict):
        return {name: expand(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [expand(item, key) for item in value]
    if not isinstance(value, str):
        return value

    def lookup(match: re.Match[str]) -> str:
        name, default = match.groups()
        found = os.environ.get(name) or default
        if found is None:
            raise SpecError(f"{key}: the variable {name} is not set. Set it, or write ${{{name}:-default}}.")
        return found

    text = _VARIABLE.sub(lookup, value)
    if _VARIABLE.fullmatch(value) and _PLAIN_INTEGER.fullmatch(text):
        return int(text)
    return text


def validate(model: type[Model], values: Any, where: str) -> Model:
    """Build `model` from `values`, or raise a `SpecError` with a line for each mistake, which starts with `where`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = [f"{where}: {_explain(model, mistake)}" for mistake in error.errors()[:_MAX_ERRORS]]
        raise SpecError("\n".join(lines)) from None


def _explain(model: type[BaseModel], error: ErrorDetails) -> str:
    """Put one of pydantic's errors in the words of a spec."""
    path = [str(part) for part in error["loc"] if part != "[key]"]
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        allowed = sorted(_model_at(model, path[:-1]).model_fields)
        similar = difflib.get_close_matches(path[-1], allowed, n=1)
        guess = f" Did you mean `{similar[0]}`?" if similar else ""
        return f"{key}: unknown key.{guess} Allowed: {', '.join(allowed)}."
    if error["type"] == "missing":
        return f"{key}: this key is required."
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"]).rstrip(".")
        return f"{key}: {reason}."
    if error["type"] == "model_type":
        expectation = f"expected the keys {', '.join(_model_at(model, path).model_fields)}"
    else:
        expectation = error["msg"].replace("Input should be", "expected")
    return f"{key}: {expectation}, found {error['input']!r:.80}."


def _model_at(kind: Any, path: list[str]) -> type[BaseModel]:
    """Return the model that describes the keys at `path` under a value of type `kind`."""
    arguments = typing.get_args(kind)
    if typing.get_origin(kind) is dict:
        _, value_type = arguments
        return _model_at(value_type, path[1:])
    if arguments:  # `Model | None`, or an annotated model
        return _model_at(arguments[0], path)
    model: type[BaseModel] = kind
    if not path:
        return model
    field = model.model_fields[path[0]]
    return _model_at(field.annotation, path[1:])


@dataclass
class SpecFolder:
    """The sound specs of a folder and their files, by name, and what is wrong with the others."""

    specs: dict[str, Spec] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def refuse(self, name: str, reason: str) -> None:
        del self.specs[name]
        self.problems.append(f"{self.files.pop(name)}: {reason}")


def load_folder(folder: Path) -> SpecFolder:
    found = SpecFolder(problems=[] if folder.is_dir() else [f"{folder} is not a folder of specs."])
    files_by_name: dict[str, list[str]] = {}
    for file in sorted(path for path in folder.resolve().glob("[!.]*") if path.suffix.lower() in SUFFIXES):
        try:
            spec = load_spec(file)
        except SpecError as error:
            found.problems.append(str(error))
            continue
        found.specs.setdefault(spec.name, spec)
        found.files.setdefault(spec.name, file)
        files_by_name.setdefault(spec.name, []).append(str(file))
    for name, (_, *others) in files_by_name.items():
        if others:
            found.refuse(
                name, f"name: {name} is also the name of {', '.join(others)}, so neither gets a DAG. Rename one."
            )
    for name in [name for name in found.specs if _follows_itself(name, found.specs)]:
        found.refuse(name, f"after: this leads back to {name}, so its runs would never end.")
    return found


def _follows_itself(name: str, specs: dict[str, Spec]) -> bool:
    upstream = specs[name].after
    for _ in specs:
        if upstream == name or upstream not in specs:
            break
        upstream = specs[upstream].after
    return upstream == name
