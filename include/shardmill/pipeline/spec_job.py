"""From a spec to the job of one partition: its params, and its share of the inputs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from shardmill.errors import SpecError
from shardmill.input_formats import FORMATS
from shardmill.inputs.discovery import list_inputs
from shardmill.inputs.waiting import input_patterns
from shardmill.locations import Connect
from shardmill.metadata.card import About
from shardmill.metadata.ledger import LedgerPart, LedgerRow, input_key
from shardmill.pipeline.drop_folder import DropFolder, lists_in
from shardmill.pipeline.plan import Job
from shardmill.pipeline.upstream import Upstream, upstream_of
from shardmill.repo import open_destination
from shardmill.sources.files import FileSource
from shardmill.sources.generator import GeneratorSource, expand_params
from shardmill.sources.items import Items, find_items
from shardmill.sources.media_folders import MediaSource
from shardmill.sources.memory import MemorySource
from shardmill.sources.source import Worker
from shardmill.sources.upstream_shards import DatasetSource
from shardmill.spec import ReadOptions, Settings, Spec
from shardmill.spec.params import check_params
from shardmill.spec.schedules import check_schedule


def spec_job(
    spec: Spec,
    partition: str,
    worker: Worker,
    *,
    connect: Connect | None = None,
    params: Mapping[str, Any] | None = None,
    replace: bool = False,
    force: bool = False,
    keep_finished: bool = False,
    limit: int | None = None,
    max_tasks: int = 1,
    spec_file: str | None = None,
) -> Job:
    """Return the work that a spec describes. `connect` is for its destinations, where it is not the worker's."""
    if force and keep_finished:
        raise SpecError("a run cannot both be forced, which makes every chunk again, and keep its finished chunks.")
    check_schedule(spec)
    overrides = check_params(spec, params or {})
    is_trial = limit is not None
    upstream = upstream_of(spec, spec_file, worker.connect)
    if upstream:
        upstream.check_has(spec, partition, force)
    drop_folder = None
    if not (is_trial or spec.source.dataset or spec.source.repeat_inputs or spec.source.is_by_partition):
        primary = open_destination(spec.primary, connect or worker.connect)
        drop_folder = DropFolder(spec, spec_file, partition, primary, may_lose_inputs=replace or spec.incremental)
    lister = _Lister(spec, partition, worker, is_trial, drop_folder)
    settings = {key: getattr(spec, key) for key in Settings.model_fields}
    if upstream and spec.source.dataset:
        keeps_splits = upstream.keeps_splits(spec)
        intake = lister.dataset(upstream, keeps_splits, overrides)
        if keeps_splits:
            del settings["splits"], settings["split_by"]
    else:
        intake = lister.generator(overrides) if spec.source.python else lister.files()

    about = About(**dict(spec.card), description=spec.description)
    return Job(
        partition=partition,
        settings=Settings.model_validate(settings),
        source=intake.source or MemorySource(),
        spec=spec.name,
        spec_file=spec_file,
        scheduled_by=spec.partition_by if spec.runs_by_itself else None,
        upstream=upstream.partition(spec, partition) if upstream else None,
        about=None if about == About() else about,
        ledger_parts={"": LedgerPart.of(intake.ids)} if intake.ids and not is_trial else {},
        seen_lists=frozenset(lists_in(intake.drop_folder.snapshot.head)) if intake.drop_folder else None,
        may_be_empty=intake.source is None,
        replace=replace,
        force=force,
        incremental=spec.incremental and not is_trial and intake.source is not None,
        keep_finished=keep_finished,
        limit=limit,
        max_tasks=max_tasks,
    )


@dataclass(frozen=True)
class _Intake:
    """What one partition gets of a spec's inputs."""

    source: GeneratorSource | FileSource | MediaSource | DatasetSource | None  # None on a night with no input
    ids: Sequence[LedgerRow] = ()
    drop_folder: DropFolder | None = None  # if that has chosen them


@dataclass(frozen=True)
class _Lister:
    spec: Spec
    partition: str
    worker: Worker
    is_trial: bool
    drop_folder: DropFolder | None  # unless the spec shows that its inputs are none

    def generator(self, overrides: Mapping[str, Any]) -> _Intake:
        settings = self.spec.source
        source = GeneratorSource.of(settings, overrides, self.worker)
        if settings.items is None:
            return _Intake(source)
        params = copy.deepcopy(expand_params(settings.params, overrides))
        listing = find_items(settings, self.partition, params, self.worker, self.is_trial, self._may_be_empty)
        are_plain_values = listing.items and not any(item.id for item in listing.items)
        drop_folder = None if listing.is_by_partition or are_plain_values else self.drop_folder
        items = list(compress(listing.items, drop_folder.choose(listing.items))) if drop_folder else listing.items
        if not items:
            return _Intake(None, drop_folder=drop_folder)
        frozen = Items.of([item.frozen for item in items], settings.items_per_chunk, settings.connection, listing.root)
        ids = [item.id for item in items if item.id]
        return _Intake(source.model_copy(update={"items": frozen}), self._own(ids, drop_folder), drop_folder)

    def dataset(self, upstream: Upstream, keeps_splits: bool, overrides: Mapping[str, Any]) -> _Intake:
        settings = self.spec.source
        if not upstream.snapshot.head.state_of(self.partition).rows:
            return _Intake(None)
        source = DatasetSource.of(
            upstream.destination, upstream.snapshot, self.partition, keeps_splits, settings.rename
        )
        if settings.python is None:
            return _Intake(source)
        return _Intake(GeneratorSource.of(settings, overrides, self.worker).model_copy(update={"dataset": source}))

    def files(self) -> _Intake:
        spec, settings, drop_folder = self.spec, self.spec.source, self.drop_folder
        options = ReadOptions.model_validate({key: getattr(settings, key) for key in ReadOptions.model_fields})
        patterns = input_patterns(settings.files, self.partition)
        credentials = self.worker.connect(settings.connection)
        splits = list(spec.splits) if "splits" in spec.model_fields_set else None
        listing = list_inputs(
            patterns,
            options,
            credentials,
            splits,
            spec.columns,
            is_trial=self.is_trial,
            may_be_empty=self._may_be_empty,
        )
        kind, listed = listing.format, listing.files
        media = None
        if listed and (column := FORMATS[kind].media):
            media = MediaSource.of(column, listed, spec, options, credentials, settings.connection, bool(drop_folder))
        files = media.files if media else listed
        if drop_folder:
            files = list(compress(files, drop_folder.choose(files)))
        if drop_folder and not files:
            return _Intake(None, drop_folder=drop_folder)
        ids = self._own([file.id for file in files], drop_folder)
        if media:
            return _Intake(media.with_only(files) if drop_folder else media, ids, drop_folder)
        return _Intake(
            FileSource.of(kind, files, spec.shard_size, options, self.worker, settings.connection), ids, drop_folder
        )

    @property
    def _may_be_empty(self) -> bool:
        return bool(self.drop_folder and self.drop_folder.has_delivered())

    def _own(self, ids: Sequence[LedgerRow], drop_folder: DropFolder | None) -> Sequence[LedgerRow]:
        """Outside a drop folder, the same path in another partition is another input."""
        if drop_folder:
            return ids
        return [one._replace(place=input_key(f"{self.partition} {one.place}")) for one in ids]
