"""A Parquet dataset that shardmill did not write: its configs and splits, and an index from its files' footers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.arrow.canonical import canonical_table
from shardmill.errors import DataError, NotFoundError, SpecError, StoreError
from shardmill.inputs.accounting import Account, common_format, named_splits
from shardmill.inputs.file_names import format_of
from shardmill.inputs.layout import Configs
from shardmill.inputs.listing import Contents, Found, contents_of, find, read_card, refuse_table_formats
from shardmill.locations import Location
from shardmill.names import short_hash
from shardmill.parquet.decoding import BATCH_BYTES, decoded_size, without_rows
from shardmill.parquet.int96 import Fit, Int96Columns
from shardmill.reader.data_files import DataFile, PlainFile
from shardmill.reader.index import GroupFinder, Index, MayMatch, RowGroup, View, check_split
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import ordered_map
from shardmill.runtime.units import list_some

PlainSplits = dict[str, list[PlainFile]]
_KEPT_FOOTERS = 16
_SAMPLED_GROUPS = 32
_SAMPLED_FILES = 8
_MAGIC = b"PAR1"


class PlainDataset:
    """Its files are accounted for as a push's are, when a config is first asked for."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.found = find(location)
        refuse_table_formats(self.found)
        with _advice_for_readers():
            contents = contents_of(self.found)
        if not _has_parquet(self.found, contents):
            raise NotFoundError(f"{location} holds no dataset: there are no Parquet files.")
        self.card = read_card(self.found, contents, str(location))
        self.declared = Configs.of(self.card, str(location))
        self._account = Account(self.found, contents, self.declared, list(contents.files))
        self._splits: dict[str, PlainSplits] = {}

    def chosen(self, config: str | None) -> dict[str, PlainSplits]:
        """Return the named config, or all of them."""
        return {name: self.splits(name) for name in (self.declared.entries if config is None else [config])}

    def splits(self, config: str | None) -> PlainSplits:
        """Return the splits of the named config, or of the default one."""
        config = self.declared.choose(config)
        if config not in self._splits:
            self._splits[config] = self._find_splits(config)
        return self._splits[config]

    def _find_splits(self, config: str) -> PlainSplits:
        account = self._account
        with _advice_for_readers():
            account.refuse_unlisted([name for name in account.unlisted if format_of(name) == "parquet"])
            files = account.data_files(config, "parquet")
            if self.found.kind != "file" and (kind := common_format(files)) not in ("", "parquet"):
                raise DataError(f"{files[0].url} is {kind}, not Parquet.")
            names = named_splits(files)
        if packed := [file.name for file in files if file.entry.is_gzipped]:
            raise StoreError(
                f"{self.location}: {list_some(packed, 3)} has `Content-Encoding: gzip`, so no part of it can be read "
                "alone.",
                "Upload it without that, or `push` it to a new place and read it there.",
            )
        splits: PlainSplits = {}
        for file, split in zip(files, names, strict=True):
            splits.setdefault(split or "train", []).append(PlainFile(self.found.storage, file.entry, file.keys))
        return splits


@contextmanager
def _advice_for_readers() -> Iterator[None]:
    """A reader has none of the settings with which a push gets past a stray file."""
    try:
        yield
    except (DataError, SpecError) as error:
        advice = "Name the files to read by a glob, such as FOLDER/train/*.parquet, or list them in the folder's card."
        raise type(error)(error.finding, advice) from None


def _has_parquet(found: Found, contents: Contents) -> bool:
    """Hive, Impala and Trino write their files without the extension."""
    if found.kind == "file" or "parquet" in map(format_of, contents.files):
        return bool(contents.files)
    unknown = (entry for name, entry in contents.files.items() if not format_of(name) and entry.size > len(_MAGIC))
    return any(found.storage.read(entry.path, 0, len(_MAGIC)) == _MAGIC for entry in islice(unknown, _SAMPLED_FILES))


class PlainIndex(Index):
    def __init__(self, source: PlainDataset, view: View) -> None:
        super().__init__(view)
        if view.first or view.last:
            raise SpecError(f"{source.location} is not a shardmill dataset, so it has no partitions. Use a filter.")
        splits = source.splits(view.config)
        check_split(source.location, view.split, splits)
        self._files = splits[view.split]
        self._int96: dict[DataFile, Int96Columns] = {}
        self.location = source.location
        self.snapshot = short_hash([(file.path, file.size, file.version) for file in self._files])
        self.revision = source.found.storage.revision

    @cached_property
    def schema(self) -> pa.Schema:
        if self.view.schema is not None:
            return self.view.schema
        stored = self._stored_schema()
        keys = dict.fromkeys(key for file in self._files for key in file.keys if key not in stored.names)
        added = [(key, pa.array([file.keys.get(key) for file in self._files]).type) for key in keys]
        return pa.schema([*stored, *added])

    def files(self, may_match: MayMatch | None = None) -> list[DataFile]:
        return list(self._files)  # a file may have a column named like its folder, so each is judged by its footer

    def group_at(self, row: int) -> tuple[RowGroup, int]:
        return self._finder.group_at(row)

    @cached_property
    def _finder(self) -> GroupFinder:
        return GroupFinder(self.all_groups(), 0)

    def _raw_row_bytes(self) -> float:
        """Judge by a few groups, from all over the dataset."""
        groups = self.all_groups()
        sample = groups[:: max(1, len(groups) // _SAMPLED_GROUPS)]
        size = 0
        for group in sample:
            metadata = self.fetcher.footer(group.file).metadata.row_group(group.number)
            size += sum(decoded_size(metadata.column(leaf)) for leaf in range(metadata.num_columns))
        return size / max(1, sum(group.rows for group in sample))

    def at(self, snapshot: str, revision: str | None, view: View) -> Index:
        earlier = PlainIndex(PlainDataset(self.location.at(revision)), view)
        if earlier.snapshot != snapshot:
            raise StoreError(f"the files of {self.location} have changed since this state was saved.")
        return earlier

    def _stored_tables(self, group: RowGroup, columns: list[str], batch_bytes: int) -> Iterator[pa.Table]:
        int96 = self._int96_columns(group.file)
        wanted = [name for name in int96.names if name in columns]
        if not wanted:
            yield from super()._stored_tables(group, columns, batch_bytes)
            return
        for table in self.fetcher.tables(group.file, group.number, columns, batch_bytes, int96.raw_metadata):
            fits = int96.fits([table])
            for name in wanted:  # any exact unit will do, since the cast to the schema is checked
                table = int96.converted(table, name, fits[name].unit(group.file.name, name))
            yield table

    def _int96_columns(self, file: DataFile) -> Int96Columns:
        """Changing a footer is slow, so the last few are kept for the other row groups of their files."""
        int96 = self._int96.get(file)
        if int96 is None:
            int96 = Int96Columns(self.fetcher.footer(file))
            if len(self._int96) >= _KEPT_FOOTERS:
                self._int96 = {}
            self._int96[file] = int96
        return int96

    def _stored_schema(self) -> pa.Schema:
        """Return the union of the files' schemas."""
        surveys = list(ordered_map(self._survey, self._files))
        fits: defaultdict[str, Fit] = defaultdict(Fit)
        for _, own_fits in surveys:
            for name, fit in own_fits.items():
                fits[name] &= fit
        far_columns = {name for name, fit in fits.items() if fit.unit(self.location, name) == "us"}

        union = pa.schema([])
        previous = None
        for file, (own, own_fits) in zip(self._files, surveys, strict=True):
            for name in far_columns & own_fits.keys():
                field = pa.field(name, self._int96_columns(file).type_in(name, "us"))
                own = own.set(own.get_field_index(name), field)
            if previous is not None and own.equals(previous):
                continue
            previous = own
            try:
                union = schemas.unify([union, canonical_table(without_rows(own)).schema], file.path, grow=True)
            except DataError as error:
                raise DataError(error.finding, "Pass `schema` to say which to read.") from None
        return union

    def _survey(self, file: DataFile) -> tuple[pa.Schema, dict[str, Fit]]:
        """Return a file's schema, and the units that hold its INT96 columns. Those have no statistics, so are read."""
        footer = self.fetcher.footer(file)
        int96 = Int96Columns(footer)
        groups = range(footer.num_row_groups if int96.names else 0)
        tables = (self.fetcher.tables(file, group, int96.names, BATCH_BYTES, int96.raw_metadata) for group in groups)
        return footer.schema_arrow, int96.fits(chain.from_iterable(tables))
