"""Expected failures. Each message says where, what was expected, what was found and what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class ShardmillError(Exception):
    """An expected failure. Unless it is a `TransientError`, trying again will not help."""

    def __init__(self, finding: str = "", advice: str = "") -> None:
        """`advice` is given apart where a caller that knows more may have better."""
        super().__init__(f"{finding} {advice}" if advice else finding)
        self.finding = finding
        self.advice = advice


class SpecError(ShardmillError):
    """A spec, an argument or a name is wrong."""


class RemovalError(SpecError):
    """A change would destroy rows, and nobody has asked for that."""


class DataError(ShardmillError):
    """The rows, or the file that holds them, cannot be stored as they are."""


class InputUnavailableError(DataError):
    """An input has changed or gone since the plan, or its disk has failed. That says nothing of its content."""


class CheckError(ShardmillError):
    """Verification found something other than it expected."""


class StoreError(ShardmillError):
    """A location refused a request, or holds something that cannot be used."""


class NotFoundError(StoreError):
    """A file is not at its location."""


class RepoMissingError(NotFoundError):
    """A whole repo is not there. The Hub answers alike for one that does not exist and one that we may not see."""


class DiskFullError(StoreError):
    """A local or mounted disk has no room for a file."""


class DamagedError(StoreError):
    """A dataset's head, manifest or log is not what shardmill wrote."""


class ExpiredError(StoreError):
    """An earlier snapshot is no longer kept. Nothing is damaged."""


class RowError(DataError):
    """One row of a batch is wrong. Whoever knows where the batch came from turns this into a `DataError`."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


class TransientError(ShardmillError):
    """A later attempt may succeed. For a write, the outcome is unknown: it may have been applied."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait  # seconds, when the server named them
        self.retries_exhausted = False  # so that a loop further out does not start on it again

    def give_up(self, attempts: int) -> None:
        self.retries_exhausted = True
        self.add_note(f"Gave up after {attempts} attempts.")


class ConflictError(TransientError):
    """A conditional write lost to another writer."""


class BusyError(ConflictError):
    """A destination that takes one commit at a time is in the middle of another."""


class TimedOutError(TransientError):
    """A request took too long. A smaller one might not."""


class GeneratorError(TransientError):
    """The user's generator raised. Only its author knows whether that will pass, so Airflow tries again."""


@contextmanager
def disk_errors(where: object) -> Iterator[None]:
    """Turn the operating system's complaints about `where` into plain messages."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise NotFoundError(f"{error.filename or where}: no such file or folder.") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(
                f"{where}: the disk is full ({error.strerror}). Nothing published is harmed. "
                "Free some space and run again; finished chunks are kept."
            ) from error
        raise StoreError(f"{error.filename or where}: {error.strerror or error}.") from error
