"""Every key that a spec may have, with its type and default. docs/spec.md describes them."""

import codecs
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardmill.errors import SpecError
from shardmill.input_formats import FORMATS
from shardmill.locations import Location, allowed_locations, is_url
from shardmill.names import MAX_SHARDS, check_partition, check_split
from shardmill.runtime.units import parse_duration, parse_size
from shardmill.spec.periods import PeriodUnit, name_of

MANTISSA_BITS = {"float16": 10, "float32": 23, "float64": 52}
_DTYPE = (
    r"bool|u?int(8|16|32|64)|float(16|32|64)|string|binary|date32|image|audio|label"
    r"|timestamp\[(s|ms|us|ns)(, ?tz=[\w/+:-]+)?\]|duration\[(s|ms|us|ns)\]|decimal\([1-9]\d?, ?\d\d?\)"
)


def _checked(check: Callable[[Any], Any]) -> BeforeValidator:
    def validate(value: Any) -> Any:
        try:
            return check(value)
        except SpecError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


def _known(lookup: Callable[[str], object], what: str) -> AfterValidator:
    def validate(name: str) -> str:
        try:
            lookup(name)
        except (LookupError, ValueError, OSError, ZoneInfoNotFoundError):
            raise ValueError(f"expected {what}, found {name!r}") from None
        return name

    return AfterValidator(validate)


def _shorthand(key: str) -> BeforeValidator:
    """Let a lone string stand for a mapping with only `key`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _unquoted(pattern: str) -> BeforeValidator:
    """Let a value be in quotes, as it is when a variable gives it."""
    return BeforeValidator(
        lambda value: json.loads(value.lower()) if isinstance(value, str) and re.fullmatch(pattern, value) else value
    )


def _date(value: Any) -> Any:
    if isinstance(value, str | int) and not re.fullmatch(r"\d{4}-\d\d-\d\d([T ].*)?", str(value)):
        raise ValueError(f"expected a date as year-month-day, such as 2026-01-31, found {value!r}")
    return value


Integer = Annotated[int, Field(strict=True), _unquoted(r"0|-?[1-9][0-9]*")]
Number = Annotated[float, Field(strict=True), _unquoted(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")]
Flag = Annotated[bool, Field(strict=True), _unquoted("(?i)true|false")]
Count = Annotated[Integer, Field(ge=1)]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_-]{0,99}$")]
SpecName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$")]
Strings = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Effort = Literal["fast", "balanced", "max"]
Compatibility = Literal["standard", "portable"]
TRANSFERS = 4  # of full shards at once, unless the spec says otherwise
StageName = Literal["plan", "generate", "encode", "upload", "build", "verify", "publish", "cleanup"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, values: Any) -> Any:
        """A key with nothing after it is as one that was left out."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}


class Column(Section):
    dtype: str | None = None
    shape: tuple[Count | None, ...] | None = Field(None, max_length=16)
    keep_bits: Count | None = None
    max_error: Annotated[Number, Field(gt=0, allow_inf_nan=False)] | None = None
    names: tuple[Annotated[str, Field(min_length=1)], ...] | None = None  # of a label's classes, in their order

    @field_validator("dtype")
    @classmethod
    def _known_dtype(cls, dtype: str | None) -> str | None:
        if dtype is not None and not re.fullmatch(_DTYPE, dtype):
            raise ValueError(
                f"found {dtype!r}; allowed: bool, int8 to int64, uint8 to uint64, float16, float32, float64, string, "
                "binary, date32, timestamp[us], timestamp[us, tz=UTC], duration[us], decimal(10, 2), image, audio, "
                "label"
            )
        return dtype

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.shape and None in self.shape[1:]:
            raise ValueError("only the first dimension of `shape` may be null")
        if self.shape and self.dtype in ("image", "audio"):
            raise ValueError(f"an {self.dtype} column takes no `shape`")
        if self.keep_bits and self.dtype and self.keep_bits > MANTISSA_BITS.get(self.dtype, 0):
            raise ValueError(
                "`keep_bits` needs a float dtype, and is at most 10 (float16), 23 (float32) or 52 (float64)"
            )
        if self.max_error and self.dtype and self.dtype not in MANTISSA_BITS:
            raise ValueError("`max_error` needs a float dtype")
        if len(self.rounding) > 1:
            raise ValueError("give `keep_bits` for a relative error or `max_error` for an absolute one, but not both")
        if self.dtype == "label" and not self.names:
            raise ValueError(
                "a label needs `names`, as in {dtype: label, names: [cat, dog]}, or label[cat,dog] on the command line"
            )
        if self.names is not None and self.dtype != "label":
            raise ValueError("`names` goes only with `dtype: label`")
        repeated = [name for name, count in Counter(self.names or ()).items() if count > 1]
        if repeated:
            raise ValueError(f"`names` has {repeated[0]!r} twice")
        return self

    @property
    def rounding(self) -> dict[str, Any]:
        """The key that asks for rounding, if there is one, with its value."""
        return self.model_dump(include={"keep_bits", "max_error"}, exclude_none=True)

    @field_validator("names", mode="before")
    @classmethod
    def _ordered(cls, names: Any) -> Any:
        if isinstance(names, set | frozenset):
            raise ValueError("a set has no order, and a label's number is its place; give a list")
        return names


Columns = dict[str, Annotated[Column, _shorthand("dtype")]]


class ReadOptions(Section):
    """How input files are read, where the files cannot say so themselves."""

    format: Annotated[str, _known(FORMATS.__getitem__, f"one of {', '.join(FORMATS)}")] | None = None
    config: str | None = None
    encoding: Annotated[str, _known(codecs.lookup, "a text encoding such as utf-8, utf-16 or cp1252")] = "utf-8"
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    quoted: Flag | None = None  # unless it is written out, true where that is not in doubt
    decimal: Literal[".", ","] | None = None
    null_markers: Strings | None = None
    skip_rows: Annotated[Integer, Field(ge=0)] | None = None
    skip_footer: Annotated[Integer, Field(ge=0, le=100)] | None = None
    empty_rows: Literal["keep", "skip"] | None = None
    names: Strings | None = None
    drop: Strings = ()
    rename: dict[str, str] = {}
    media_root: str | None = None
    exclude: Strings = ()

    @field_validator("media_root")
    @classmethod
    def _local_folder(cls, folder: str | None) -> str | None:
        if folder is not None and (not folder or is_url(folder)):
            raise ValueError(f"expected a folder on this machine, found {folder!r}")
        return folder

    def new_name(self, column: str) -> str | None:
        """Return the name under which a file's column is stored, if it is."""
        return None if column in self.drop else self.rename.get(column, column)

    def as_basis(self) -> dict[str, Any]:
        """Return what decides the rows. The media that they embed are known by their content, wherever they lie."""
        # These only lift a refusal, or choose among the files.
        left_out = {"media_root", "exclude", *(["quoted"] if self.quoted else [])}
        if self.empty_rows == "skip":
            left_out.add("empty_rows")
        if self.skip_footer == 0:
            left_out.add("skip_footer")
        return self.model_dump(exclude_defaults=True, exclude=left_out)


class Wait(Section):
    timeout: Annotated[int, _checked(parse_duration)]
    then: Literal["fail", "skip"]
    marker: str | None = None
    still_for: Annotated[int, _checked(parse_duration)] | None = None

    @property
    def still_seconds(self) -> float:
        """How long the inputs must have been unchanged, where no marker says that they are complete."""
        return min(300, self.timeout / 2) if self.still_for is None else self.still_for

    @model_validator(mode="after")
    def _one_sign(self) -> Self:
        if self.marker and self.still_for is not None:
            raise ValueError("give either `marker` or `still_for`")
        return self


_OF_INPUTS = ("connection", "wait", "repeat_inputs", "changed_files", "keep_twins", "max_skipped")


class SourceSettings(ReadOptions):
    python: str | None = Field(None, pattern=r"^.+:\w+$")
    chunks: Annotated[Count, Field(le=MAX_SHARDS)] = 1
    params: dict[str, Any] = {}
    items: str | tuple[Any, ...] | None = None
    items_per_chunk: Count | None = None
    version: str | None = None
    seed: Annotated[str, Field(min_length=1)] | None = None  # by default the dataset's, or else the spec's name
    files: Strings = ()
    dataset: Annotated[str, Field(min_length=1)] | None = None
    connection: str | None = None
    wait: Wait | None = None
    repeat_inputs: Flag = False
    changed_files: Literal["refuse", "correction", "new"] = "refuse"
    keep_twins: Flag | None = None  # unless it is written out, an item with a twin is refused
    max_skipped: Annotated[Number, Field(ge=0)] = 0

    def most_skipped(self, inputs: int) -> int:
        """Return how many of so many inputs a run may leave out."""
        return math.ceil(round(self.max_skipped * inputs, 6)) if self.max_skipped < 1 else int(self.max_skipped)

    @property
    def items_glob(self) -> str | None:
        """`items`, unless that is a list or names a function."""
        if not isinstance(self.items, str):
            return None
        is_function = not is_url(self.items) and re.fullmatch(r"(.+\.py|[\w.]+):\w+", self.items)
        return None if is_function else self.items

    @property
    def patterns(self) -> tuple[str, ...]:
        """Those of `files`, or the glob of `items`."""
        return (self.items_glob,) if self.items_glob else self.files

    @property
    def is_by_partition(self) -> bool:
        return any("{partition}" in pattern for pattern in self.patterns)

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions.model_validate({key: getattr(self, key) for key in ReadOptions.model_fields})

    @property
    def is_drop_folder(self) -> bool:
        """Whether the partitions share its files out, as far as the spec itself shows."""
        return bool(self.files or self.items) and not (self.repeat_inputs or self.is_by_partition)

    @field_validator("items", mode="before")
    @classmethod
    def _text_or_list(cls, items: Any) -> Any:
        if not isinstance(items, str | list | tuple) or not items:
            raise ValueError(f"expected a glob, a list or file.py:function, found {items!r:.80}")
        return items

    @field_validator("version", "seed", mode="before")
    @classmethod
    def _not_a_fraction(cls, text: Any, info: ValidationInfo) -> Any:
        if isinstance(text, float):
            raise ValueError(f"put it in quotes, or 1.1 and 1.10 would be the same {info.field_name}")
        return text

    @field_validator("seed")
    @classmethod
    def _none_however_spelled(cls, seed: str) -> str:
        return "none" if seed.lower() == "none" else seed

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.python or self.dataset) == bool(self.files):
            raise ValueError("give `python: file.py:function`, `files: a glob` or `dataset: a spec or location`")
        if self.files:
            kind, allowed = "files", {*_OF_INPUTS, *ReadOptions.model_fields}
        elif self.dataset:
            kind, allowed = (
                "dataset",
                {"connection", "python", *(["params", "version", "seed"] if self.python else ["drop", "rename"])},
            )
        elif self.items is None:
            kind, allowed = "python", {"chunks", "items", "params", "version", "seed", "keep_twins"}
        else:
            kind, allowed = "items", {"python", "items_per_chunk", "params", "version", "seed", *_OF_INPUTS}
        if self.items_glob:
            allowed.add("exclude")
        if stray := self.model_fields_set - allowed - {kind}:
            raise ValueError(f"`{min(stray)}` does not go with `{kind}`; allowed: {', '.join(sorted(allowed))}")
        fixed = [pattern for pattern in self.patterns if "{partition}" not in pattern]
        if fixed and self.is_by_partition and not self.repeat_inputs:
            raise ValueError(
                f"{fixed[0]} has no {{partition}}, unlike another pattern, so each partition would hold its rows "
                "again. If that is meant, set `repeat_inputs: true`"
            )
        if self.wait and self.items and not (self.items_glob or self.wait.marker):
            raise ValueError("`wait` needs a `marker`, unless `items` is a glob")
        return self


class DestinationSettings(Section):
    url: str = Field(min_length=1)
    connection: str | None = None
    private: Flag | None = None  # unless it is written out, a new repo is private
    billing_project: str | None = None
    endpoint: str | None = None
    region: str | None = None

    @field_validator("url")
    @classmethod
    def _known_scheme(cls, url: str) -> str:
        try:
            Location.of_dataset(url)
        except SpecError:
            raise ValueError(f"found {url!r}; allowed: {allowed_locations()}, which may end in /CONFIG") from None
        return url.rstrip("/") or url

    @field_validator("endpoint", "region")
    @classmethod
    def _names_a_server(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None or "url" not in info.data:
            return value
        scheme = Location.parse(info.data["url"]).scheme
        if not scheme.takes_endpoint:
            raise ValueError(f"{scheme.example} has none")
        if info.field_name == "endpoint" and not re.fullmatch(r"https?://[^/\s]+/?", value):
            raise ValueError(f"found {value!r}; expected a server's URL without the bucket, such as https://host:9000")
        if info.field_name == "region" and not re.fullmatch(r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*", value):
            raise ValueError(f"found {value!r}; expected a region's name, such as eu-west-1 or auto")
        return value

    @property
    def location(self) -> Location:
        location = Location.of_dataset(self.url)
        return replace(location, billing_project=self.billing_project, endpoint=self.endpoint, region=self.region)

    @property
    def kind(self) -> str:
        return self.location.scheme.kind


class ColumnChecks(Section):
    finite: Flag = False
    max_nulls: Annotated[Number, Field(ge=0, le=1)] | None = None
    max_empty: Annotated[Number, Field(ge=0, le=1)] | None = None
    min: Integer | Number | str | None = Field(None, union_mode="left_to_right")  # text is a date or a time
    max: Integer | Number | str | None = Field(None, union_mode="left_to_right")


class Checks(Section):
    min_rows: Annotated[Integer, Field(ge=0)] | None = None  # by default 1, unless there is rightly no input
    max_size_ratio: Annotated[Number, Field(gt=0)] | None = None
    max_rows_factor: Annotated[Number, Field(ge=1)] | None = None
    max_ratio_factor: Annotated[Number, Field(ge=1)] | None = None
    columns: dict[str, ColumnChecks] = {}


class Tokens(Section):
    tokenizer: str
    column: str = "text"


class Settings(Section):
    """How rows are stored and where: all that `push` and a spec have in common."""

    destinations: dict[Identifier, Annotated[DestinationSettings, _shorthand("url")]] = Field(min_length=1)
    columns: Columns = {}
    allow_new_columns: Flag = False
    splits: dict[Annotated[str, _checked(check_split)], Annotated[Number, Field(gt=0)]] = {"train": 1.0}
    split_by: Annotated[str, Field(min_length=1)] | None = None
    shard_size: Annotated[int, _checked(parse_size), Field(ge=1000, le=50 * 10**9)] = 500_000_000
    effort: Effort = "balanced"
    compatibility: Compatibility = "standard"
    content_defined_chunking: Flag = False
    transfers: Annotated[Count, Field(le=64)] | None = None
    checks: Checks = Checks()
    tokens: Tokens | None = None

    @property
    def primary(self) -> DestinationSettings:
        return next(iter(self.destinations.values()))

    @field_validator("splits")
    @classmethod
    def _add_up(cls, splits: dict[str, float]) -> dict[str, float]:
        if abs(sum(splits.values()) - 1) > 1e-6:
            raise ValueError(f"the fractions must add up to 1, found {sum(splits.values()):g}")
        return splits

    @field_validator("shard_size")
    @classmethod
    def _fits_destinations(cls, size: int, info: ValidationInfo) -> int:
        for destination in info.data.get("destinations", {}).values():
            limit = destination.location.scheme.largest_shard
            if limit and size > limit:
                raise ValueError(f"{destination.url} takes shards of up to {limit / 1e9:g}GB, found {size / 1e9:g}GB")
        return size

    @field_validator("split_by")
    @classmethod
    def _has_splits(cls, column: str | None, info: ValidationInfo) -> str | None:
        if column and len(info.data.get("splits", ())) == 1:
            raise ValueError("there is only one split. Give fractions too, as in `splits: {train: 0.98, test: 0.02}`")
        return column


class TaskSettings(Section):
    retries: Annotated[Integer, Field(ge=0)] | None = None
    retry_delay: Annotated[int, _checked(parse_duration)] | None = None
    timeout: Annotated[int, _checked(parse_duration), Field(ge=1)] | None = None
    pool: str | None = None
    queue: str | None = None
    executor_config: dict[str, Any] | None = None


class Airflow(TaskSettings):
    tasks: Annotated[Count, Field(le=512)] = 16
    stages: dict[StageName, TaskSettings] = {}


class Card(Section):
    license: str | None = None
    pretty_name: str | None = None
    tags: Strings = ()


def _goes_by_position(info: ValidationInfo) -> bool:
    """Whether a spec, as far as it has been read, is known to split its rows by position."""
    source = info.data.get("source")
    may_keep_splits = bool(source and source.dataset)
    return len(info.data.get("splits", ())) > 1 and info.data.get("split_by", "") is None and not may_keep_splits


class Spec(Settings):
    name: SpecName
    description: str = ""
    card: Card = Card()
    source: SourceSettings
    schedule: str | None = None
    after: SpecName | None = None
    partition_by: PeriodUnit = "day"
    start_date: Annotated[date, BeforeValidator(_date)] | None = None
    timezone: Annotated[str, _known(ZoneInfo, "a time zone such as UTC or Europe/Paris")] = "UTC"
    day_offset: Annotated[Integer, Field(ge=-3660, le=3660)] = 0
    mode: Literal["staged", "streaming"] = "staged"
    incremental: Flag = False
    refresh: Flag = False
    preview: Flag = False
    airflow: Airflow = Airflow()

    @field_validator("source", "incremental", "refresh")
    @classmethod
    def _splits_survive_new_inputs(cls, value: SourceSettings | bool, info: ValidationInfo) -> SourceSettings | bool:
        inputs_move = value.items is not None if isinstance(value, SourceSettings) else value
        if inputs_move and _goes_by_position(info):
            raise ValueError(
                "with `items`, `incremental` or `refresh`, several splits need `split_by`, since a row's position "
                "changes with the inputs. Set it to a column that identifies a row or its group, such as the item's "
                "name"
            )
        return value

    @field_validator("after")
    @classmethod
    def _one_trigger(cls, after: str | None, info: ValidationInfo) -> str | None:
        if after and info.data.get("schedule"):
            raise ValueError("a spec runs either on a `schedule` or `after` another. Keep one of the two")
        if after and _goes_by_position(info):
            raise ValueError(
                f"several splits need `source.dataset`, which keeps each row in the split that it has in {after}, or "
                "`split_by`. By position, rows that are held out there could be trained on here"
            )
        return after

    @property
    def runs_by_itself(self) -> bool:
        return bool(self.schedule or self.after)

    def partition(self, named: str | None, moment: date | datetime) -> str:
        """The partition of a run: the one that was named, or else its period in our time zone, plus the offset."""
        if named:
            return check_partition(named)
        zone = ZoneInfo(self.timezone)
        offset = timedelta(days=self.day_offset)
        if not isinstance(moment, datetime):
            moment = datetime.combine(moment, time(), zone)
        utc = datetime.fromtimestamp(moment.timestamp(), UTC)
        if self.partition_by == "hour":  # days of 24 hours, so that a change of the clocks leaves no hour out
            return name_of((utc + offset).astimezone(zone), "hour")
        return name_of(utc.astimezone(zone) + offset, self.partition_by)
