"""From a spec to the drafted plan of one partition: its params, and its share of the inputs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from shardmill.compat.format2 import held_by_receipts
from shardmill.errors import RepoMissingError, SpecError
from shardmill.input_formats import FORMATS
from shardmill.inputs.arrivals import Arrival
from shardmill.inputs.discovery import Input, list_inputs
from shardmill.inputs.listing import Leniency
from shardmill.inputs.waiting import input_patterns
from shardmill.locations import Connect
from shardmill.metadata.card import About
from shardmill.metadata.head import EMPTY
from shardmill.metadata.ledger import LedgerRow, Mark, input_key, pack_keys
from shardmill.pipeline.journal import inputs_of_live_plans
from shardmill.pipeline.plan import Plan
from shardmill.provenance.drop_folder import DropFolder
from shardmill.provenance.freshness import spec_basis
from shardmill.provenance.intake import Intake
from shardmill.provenance.upstream import Upstream, upstream_of
from shardmill.repo import open_destination
from shardmill.repo.destination import Destination
from shardmill.repo.ledgers import Ledgers
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.caching import cached_property
from shardmill.runtime.units import list_some
from shardmill.sources.files import FileSource, file_key
from shardmill.sources.generator import GeneratorSource, expand_params
from shardmill.sources.items import Frozen, Items, find_items
from shardmill.sources.media_folders import MediaSource
from shardmill.sources.memory import MemorySource
from shardmill.sources.source import Worker
from shardmill.sources.upstream_shards import DatasetSource
from shardmill.spec import Settings, Spec
from shardmill.spec.params import check_params
from shardmill.spec.schedules import check_schedule

_AnySource = GeneratorSource | FileSource | MediaSource | DatasetSource


def spec_plan(
    spec: Spec,
    partition: str,
    worker: Worker,
    *,
    connect: Connect | None = None,
    params: Mapping[str, Any] | None = None,
    replace: bool = False,
    force: bool = False,
    keep_finished: bool = False,
    only_own_inputs: bool = False,
    limit: int | None = None,
    spec_file: str | None = None,
) -> Plan:
    """Return the work that a spec describes. `connect` is for its destinations, where it is not the worker's."""
    if force and keep_finished:
        raise SpecError("a run cannot both be forced, which makes every chunk again, and keep its finished chunks.")
    check_schedule(spec)
    overrides = check_params(spec, params or {})
    is_trial = limit is not None
    upstream = upstream_of(spec, spec_file, worker.connect)
    if upstream:
        upstream.check_has(spec, partition, force)
    lister = _Lister(spec, spec_file, partition, worker, connect or worker.connect, is_trial, replace, only_own_inputs)
    settings = {key: getattr(spec, key) for key in Settings.model_fields}
    if upstream and spec.source.dataset:
        keeps_splits = upstream.keeps_splits(spec)
        source, intake = lister.dataset(upstream, keeps_splits, overrides)
        if keeps_splits:
            del settings["splits"], settings["split_by"]
    else:
        source, intake = lister.generator(overrides) if spec.source.python else lister.files()

    about = About(**dict(spec.card), description=spec.description)
    return Plan(
        partition=partition,
        settings=Settings.model_validate(settings),
        source=source or MemorySource(),
        spec=spec.name,
        spec_file=spec_file,
        spec_basis=spec_basis(spec),
        seed=(spec.source.seed or "") if spec.source.python else None,
        scheduled_by=spec.partition_by if spec.runs_by_itself else None,
        upstream=upstream.partition(spec, partition) if upstream else None,
        about=None if about == About() else about,
        intake=intake,
        may_be_empty=source is None or (isinstance(source, FileSource) and intake.is_from_drop_folder),
        replace=replace,
        force=force,
        incremental=spec.incremental and not is_trial and source is not None,
        keep_finished=keep_finished,
        limit=limit,
        keeps_twins=bool(spec.source.keep_twins),
    )


@dataclass(frozen=True)
class _Lister:
    """Each of its kinds of source gives what one partition gets of the spec's inputs. A quiet night has no source."""

    spec: Spec
    spec_file: str | None
    partition: str
    worker: Worker
    connect: Connect
    is_trial: bool
    replace: bool
    only_own_inputs: bool

    def generator(self, overrides: Mapping[str, Any]) -> tuple[_AnySource | None, Intake]:
        settings = self.spec.source
        source = GeneratorSource.of(settings, overrides, self.worker)
        if settings.items is None:
            return source, Intake()
        params = copy.deepcopy(expand_params(settings.params, overrides))
        listing = find_items(settings, self.partition, params, self.worker, self.is_trial, self._leniency)
        files = [item for item in listing.items if item.arrival]
        values = [item.frozen for item in listing.items if not item.arrival]  # no other partition has a claim on those
        is_shared_out = not (listing.is_by_partition or (values and not files))
        taken, intake = self._share(
            [item.arrival for item in files if item.arrival], [item.frozen for item in files], is_shared_out, values
        )
        left = {item.frozen.key for item, is_taken in zip(files, taken, strict=True) if not is_taken}
        items = [item.frozen for item in listing.items if item.frozen.key not in left]
        intake = self._with_notes(intake, listing.unfinished, len(items))
        if not (items or intake.absent):
            return None, intake
        frozen = Items.of(items, settings.items_per_chunk, settings.connection, listing.root)
        return source.model_copy(update={"items": frozen}), intake

    def dataset(
        self, upstream: Upstream, keeps_splits: bool, overrides: Mapping[str, Any]
    ) -> tuple[_AnySource | None, Intake]:
        """A plain copy takes the ledger along, so that the spec which made the upstream can go on at the copy."""
        settings = self.spec.source
        intake = Intake(others=() if settings.python else tuple(Ledgers().parts(upstream.snapshot, self.partition)))
        if not upstream.snapshot.head.state_of(self.partition).rows:
            return None, intake
        source = DatasetSource.of(upstream.destination, upstream.snapshot, self.partition, keeps_splits, settings)
        if settings.python is None:
            return source, intake
        return GeneratorSource.of(settings, overrides, self.worker).model_copy(update={"dataset": source}), intake

    def files(self) -> tuple[_AnySource | None, Intake]:
        spec, settings = self.spec, self.spec.source
        options = settings.read_options
        patterns = input_patterns(settings.files, self.partition)
        credentials = self.worker.connect(settings.connection)
        splits = list(spec.splits) if "splits" in spec.model_fields_set else None
        listing = list_inputs(
            patterns, options, credentials, splits, spec.columns, is_trial=self.is_trial, leniency=self._leniency
        )
        kind, listed = listing.format, listing.files
        media = None
        if listed and (column := FORMATS[kind].media):
            is_drop_folder = self._drop_folder is not None
            media = MediaSource.of(column, listed, spec, options, credentials, settings.connection, is_drop_folder)
        files = media.files if media else listed
        described = media.descriptions if media else {}
        arrivals = [Arrival.of_file(file, file_key(file), not media, described.get(file.name, "")) for file in files]
        taken, intake = self._share(arrivals, files)
        files = list(compress(files, taken))
        intake = self._with_notes(intake, listing.unfinished, len(files))
        if not (files or (intake.absent and kind)):
            return None, intake
        if media:
            return media.with_only(files), intake
        return FileSource.of(kind, files, spec.shard_size, options, self.worker, settings.connection), intake

    def _share(
        self,
        arrivals: Sequence[Arrival],
        inputs: Sequence[Input] | Sequence[Frozen],
        is_shared_out: bool = True,
        values: Sequence[Frozen] = (),
    ) -> tuple[list[bool], Intake]:
        """Say of each file whether the partition takes it. `values` are its items that name no file."""
        folder = self._drop_folder if is_shared_out else None
        is_skippable = bool(self.spec.source.max_skipped)
        value_rows = [LedgerRow(place=one.key, id=one.key, member=one.key) for one in values if is_skippable]
        if folder:
            earlier = held_by_receipts(folder.snapshot, self.spec.name, inputs) if self.spec.incremental else ()
            unlisted = [(name, LedgerRow(arrivals[at].row.place, arrivals[at].row.file)) for name, at in earlier]
            taken, intake = folder.share(arrivals, self.worker.connect(self.spec.source.connection), unlisted)
            mirrored = list(map(self._as_own, value_rows))
        else:
            taken, intake = [True] * len(arrivals), Intake()
            mirrored = [
                self._as_own(row) for row in (*(one.row._replace(id=one.natural_id()) for one in arrivals), *value_rows)
            ]
        if not mirrored or self.is_trial:
            return taken, intake
        if is_skippable and not self.replace:
            published = {held.input.place for held in Ledgers().find(self._snapshot, [self.partition]) if held.splits}
            protected = [*intake.protected, *(row.member for row in mirrored if row.place in published)]
            intake = intake.model_copy(update={"with_published_rows": pack_keys(protected)})
        return taken, intake.with_rows([*intake.rows, *mirrored])

    def _as_own(self, row: LedgerRow) -> LedgerRow:
        """Outside a drop folder, the same path in another partition is another input."""
        return row._replace(place=input_key(f"{self.partition} {row.place}"), marks=Mark.REPEATABLE)

    def _with_notes(self, intake: Intake, unfinished: Sequence[str], inputs: int) -> Intake:
        notes = [f"Left what is still being written: {list_some(list(unfinished))}."] if unfinished else []
        update = {"notes": (*intake.notes, *notes), "most_skipped": self.spec.source.most_skipped(inputs)}
        return intake.model_copy(update=update)

    @property
    def _leniency(self) -> Leniency:
        source, folder = self.spec.source, self._drop_folder
        return Leniency(
            unfinished=source.is_drop_folder and not (folder and folder.is_mirror),
            no_files=bool(folder and folder.has_delivered()),
            empty_tables=bool(source.max_skipped),
        )

    @cached_property
    def _drop_folder(self) -> DropFolder | None:
        """None where the spec shows that its inputs are none. A plan that ends meanwhile is then found in the head."""
        if self.is_trial or not self.spec.source.is_drop_folder:
            return None
        planned = inputs_of_live_plans(self._primary, self.partition)
        return DropFolder(
            self.spec, self.spec_file, self.partition, self._snapshot, planned, self.replace, self.only_own_inputs
        )

    @cached_property
    def _primary(self) -> Destination:
        return open_destination(self.spec.primary, self.connect)

    @cached_property
    def _snapshot(self) -> Snapshot:
        try:
            return self._primary.current_snapshot()
        except RepoMissingError:
            return Snapshot(self._primary.storage, EMPTY, None, exists=False)
