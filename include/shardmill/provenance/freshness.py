"""Whether a partition is what its spec would make now. Reuse, `status`, `accept` and `run` all ask here."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shardmill.errors import DamagedError
from shardmill.locations import Connect
from shardmill.metadata.ledger import LedgerRow
from shardmill.metadata.manifest import Manifest, SpecRecipe
from shardmill.names import short_hash
from shardmill.provenance.upstream import Upstream, upstream_of
from shardmill.repo.ledgers import Ledgers
from shardmill.repo.snapshot import Snapshot
from shardmill.sources.seeds import seed_basis
from shardmill.sources.user_code import Code
from shardmill.spec import Spec

_LONGEST_CHAIN = 32  # of derived datasets
_WORDS = {  # for the keys of a basis that are not the spec's own
    "code": "the generator's code",
    "version": "`source.version`",
    "params": "the params",
    "seed": "`source.seed`",
    "reading": "the way in which the input is read",
    "upstream": "the upstream's rows",
    "labels": "the labels",
    "metadata": "the metadata files",
}


def spec_basis(spec: Spec) -> dict[str, str]:
    """Return a digest of each part of a spec that decides the rows. Variables count as they are written."""
    source = spec.source
    parts: dict[str, object] = {"columns": spec.model_dump(include={"columns"}, exclude_defaults=True)}
    if reading := source.read_options.as_basis():
        parts["reading"] = reading
    if source.python:
        code = {"code": source.python} if source.version is None else {"version": source.version}
        parts |= {**code, "params": source.params}
    return {name: short_hash(value) for name, value in parts.items()}


def changes_between(then: SpecRecipe, now: SpecRecipe) -> list[str]:
    """Return the keys of all in a basis that is now otherwise. The modules are part of the code."""
    keys = {key for key, _ in then.basis.items() ^ now.basis.items()}
    return sorted(keys | {"code"} if "code" in now.basis and then.modules != now.modules else keys)


def in_words(changes: list[str]) -> str:
    return " and ".join(_WORDS.get(key, f"`{key}`") for key in changes)


@dataclass(frozen=True)
class Discrepancy:
    """One way in which a partition is not what its spec would make now."""

    partition: str
    name: str  # another after each further change, so that `accept` holds only until then


@dataclass(frozen=True)
class InputCorrected(Discrepancy):
    is_pushed: bool


@dataclass(frozen=True)
class UpstreamChanged(Discrepancy):
    pass


@dataclass(frozen=True)
class UpstreamOutdated(Discrepancy):
    link: Upstream  # the first in the chain that is outdated


@dataclass(frozen=True)
class Stale(Discrepancy):
    changes: str  # in words


def find_discrepancies(
    snapshot: Snapshot,
    spec: Spec | None,
    spec_file: str | None,
    connect: Connect,
    manifests: Mapping[str, Manifest],
    depth: int = 0,
) -> list[Discrepancy]:
    """Return those that nobody has accepted. Only the partitions of `manifests` can be found to be stale."""
    found: list[Discrepancy] = []
    if spec is None or not spec.source.dataset:  # a copy has its upstream's ledger, and is told of it from there
        found += _corrected(snapshot)
    if spec and (upstream := upstream_of(spec, spec_file, connect)):
        found += _unlike_upstream(snapshot, upstream, connect, depth)
    if spec and spec_file:
        found += _stale(snapshot, spec, Path(spec_file).resolve().parent, manifests)
    return [one for one in found if one.name not in snapshot.head.state_of(one.partition).lineage.accepts]


def _corrected(snapshot: Snapshot) -> Iterator[Discrepancy]:
    with suppress(DamagedError):  # the audit says so
        for held, seen in Ledgers().read(snapshot, snapshot.head.states()).corrections():
            if held.partition in snapshot.head.partitions:
                yield InputCorrected(held.partition, correction_name(seen), bool(held.input.values))


def correction_name(seen: LedgerRow) -> str:
    return short_hash(seen.id, seen.content, seen.context)


def _unlike_upstream(snapshot: Snapshot, upstream: Upstream, connect: Connect, depth: int) -> Iterator[Discrepancy]:
    """Of a partition that has not recorded its upstream rows, nothing is known."""
    further: dict[str, list[Discrepancy]] = defaultdict(list)
    if depth < _LONGEST_CHAIN:
        for one in find_discrepancies(upstream.snapshot, upstream.spec, upstream.spec_file, connect, {}, depth + 1):
            further[one.partition].append(one)
    for name, summary in snapshot.head.partitions.items():
        theirs = upstream.snapshot.head.partitions.get(name)
        if summary.derived_from is None or theirs is None:
            continue
        for one in further[name]:
            link = one.link if isinstance(one, UpstreamOutdated) else upstream
            yield UpstreamOutdated(name, short_hash("upstream", one.name), link)
        if summary.derived_from != theirs.as_upstream:
            yield UpstreamChanged(name, short_hash(theirs.as_upstream.model_dump()))


def _stale(snapshot: Snapshot, spec: Spec, folder: Path, manifests: Mapping[str, Manifest]) -> Iterator[Discrepancy]:
    basis = spec_basis(spec)

    @cache
    def modules_now(names: tuple[str, ...]) -> dict[str, str]:
        return Code.of(spec.source.python, folder).modules_now(names) if spec.source.python and names else {}

    for name, manifest in manifests.items():
        then, origins = manifest.recipe, snapshot.head.partitions[name].origins
        if then is None or any(origin.spec != spec.name for origin in origins):
            continue
        seed = seed_basis(spec.source.python and (spec.source.seed or snapshot.head.state_of(name).lineage.seed))
        # A module that this machine does not have is not known to have changed.
        now = SpecRecipe(basis=basis | seed, modules=then.modules | modules_now(tuple(then.modules)))
        if changes := changes_between(then, now):
            yield Stale(name, short_hash(now.model_dump()), in_words(changes))
