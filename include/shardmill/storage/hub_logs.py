"""Keeping the Hub's client quiet. This is for the command line and Airflow's tasks, whose processes are our own."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# These write a line for each request or retry, with its address, which for an LFS upload is signed.
_LOGGERS = ("httpx", "httpx2", "huggingface_hub.utils._http")


@contextmanager
def quiet_hub_client() -> Iterator[None]:
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars(), ExitStack() as restoring:
        for logger in map(logging.getLogger, _LOGGERS):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
