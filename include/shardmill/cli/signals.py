"""What Ctrl-C and SIGTERM do to a command."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from shardmill.runtime.stopping import Stopped

_LONGEST_STOP = 7  # seconds; saving a checkpoint gets fewer


@contextmanager
def ended_by_signals() -> Iterator[None]:
    """Let the work save what it can, and then end the process without waiting for the threads that are left."""

    def stop(number: int, frame: object) -> None:
        watchdog = threading.Timer(_LONGEST_STOP, _exit, [number])
        watchdog.daemon = True
        watchdog.start()
        raise Stopped(number)

    with ExitStack() as restoring:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup … &`
                restoring.callback(signal.signal, number, signal.signal(number, stop))
        try:
            yield
        except Stopped as stopped:
            _exit(*stopped.args)


def _exit(number: int) -> None:
    print("shardmill: stopped. Nothing published is harmed; run it again to go on.", file=sys.stderr, flush=True)
    sys.stdout.flush()
    for child in import_module("multiprocessing").active_children():  # a generator's pool, which may hold a GPU
        child.kill()
    os._exit(128 + number)
