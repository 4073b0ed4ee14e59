"""Calling a user's generator, plain or async, and saying what went wrong in it."""

import asyncio
import inspect
import signal
import traceback
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardmill.convert.batches import is_batch
from shardmill.errors import ShardmillError, SpecError
from shardmill.sources.tracking import STANDARD_LIBRARY

_LIBRARY = Path(__file__).parents[1]


def batches_from(call: Callable[[], Any], where: str, loop: asyncio.Runner) -> Generator[Any, None, None]:
    """Yield what a generator gives. All its calls share one event loop, so that it can keep its clients."""
    result = call()
    if inspect.isawaitable(result) or isinstance(result, AsyncIterable):
        yield from _from_loop(_async_batches(result, where), loop)
    else:
        yield from _plain_batches(result, where)


def _plain_batches(result: Any, where: str) -> Generator[Any, None, None]:
    if result is None:
        raise SpecError(f"{where}: the generator returned None. It should yield batches.")
    if (returned := (yield from [result] if is_batch(result) else result)) is not None and _may_hold_rows(returned):
        raise SpecError(
            f"{where}: the generator yields, and then returns a {type(returned).__name__}, which would be lost.",
            "Write `yield` in place of that `return`, or `yield from` for several batches. If it has no rows, drop it.",
        )


def _may_hold_rows(value: object) -> bool:
    return is_batch(value) or (isinstance(value, Iterable) and not isinstance(value, str))


async def _async_batches(result: Awaitable[Any] | AsyncIterable[Any], where: str) -> AsyncIterator[Any]:
    given = result if isinstance(result, AsyncIterable) else await result
    if isinstance(given, AsyncIterable):
        async for batch in given:
            yield batch
    else:
        for batch in _plain_batches(given, where):
            yield batch


def _from_loop(batches: AsyncIterator[Any], loop: asyncio.Runner) -> Iterator[Any]:
    """One task runs the generator from start to end, as its time-outs and task groups need."""
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise SpecError(
            "an async generator needs an event loop of its own, and this thread has one already, as in a notebook.",
            "Call `await asyncio.to_thread(shardmill.run, ...)`.",
        )
    handed: asyncio.Queue[list[Any]] = asyncio.Queue()

    async def hand_over() -> None:
        try:
            async for batch in batches:
                handed.put_nowait([batch])
                await handed.join()
        finally:
            handed.put_nowait([])

    task = loop.get_loop().create_task(hand_over())
    try:
        while one := loop.run(handed.get()):
            yield one.pop()
            handed.task_done()
        task.result()
    finally:
        task.cancel()


@contextmanager
def failing_as(make_error: Callable[[str], ShardmillError]) -> Iterator[None]:
    """Turn a failure of the user's code, `sys.exit` included, into the error that is made from its description."""
    try:
        yield
    except ShardmillError:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, SystemExit) and _is_from_a_signal(error):
            raise
        raise make_error(_describe(error)) from error


def _is_from_a_signal(error: SystemExit) -> bool:
    """A program's handler of SIGTERM runs within whatever code it interrupts."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _describe(error: BaseException) -> str:
    """Return an error of the user's code in one line, with the innermost line of that code which it came through."""
    what = f"{type(error).__name__}: {' '.join(str(error).split())}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_ours(frame.filename)]
    if not frames:
        return what
    folder = Path(frames[0].filename).parent
    own = [frame for frame in frames if _is_own(Path(frame.filename), folder)]
    return f"{what} ({own[-1].filename}, line {own[-1].lineno})"


def _is_ours(file: str) -> bool:
    is_pythons = Path(file).is_relative_to(STANDARD_LIBRARY) and "site-packages" not in file
    return file.startswith("<") or is_pythons or Path(file).is_relative_to(_LIBRARY)


def _is_own(file: Path, folder: Path) -> bool:
    """Whether a file is in the generator's folder, other than in a virtual environment there."""
    return file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts
