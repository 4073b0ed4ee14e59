"""Conversions that the first release got wrong, and that datasets may still hold the results of.

An input is known by a digest of its values, so a corrected conversion would make a published input look new, and double
it. And a correction that changes a column would keep a nightly dataset from taking tomorrow's file. So each place that
converts otherwise than that release did asks a `Corrections` first.
"""

import logging

import pyarrow as pa

log = logging.getLogger(__name__)


class Corrections:
    """Decides, for one reading of some input, whether each correction is made, and remembers those that were."""

    def __init__(self, dataset: pa.Schema | None = None, enabled: bool = True, quiet: bool = False) -> None:
        self.dataset = dataset  # the columns of the other partitions, if there are any
        self.enabled = enabled  # False converts as the first release did, to learn what it would have published
        self.made: set[str] = set()
        self.forgone: set[str] = set()
        self._quiet = quiet  # an earlier reading of the same input has given the warnings

    def make(self, what: str) -> bool:
        """Return whether to correct. Ask only where the values would really differ; `what` says how, for a message."""
        if self.enabled:
            self.made.add(what)
        return self.enabled

    def dataset_type(self, column: str) -> pa.DataType | None:
        """Return the type that a column already has in the dataset, if it has the column."""
        if self.dataset is None or column not in self.dataset.names:
            return None
        return self.dataset.field(column).type

    def forgo(self, warning: str) -> None:
        """Say, once, that a correction is left out so that the rows fit the columns that the dataset already has."""
        if self.enabled and not self._quiet and warning not in self.forgone:
            log.warning("%s", warning)
        self.forgone.add(warning)
