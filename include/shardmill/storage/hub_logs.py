"""Keeping the Hub's client quiet. This is for the command line and Airflow's tasks, whose processes are our own."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# These write a line for each request or retry, with its address, which for an LFS upload is signed.
_LOGGERS = ("httpx", "httpx2", "huggingface_hub.utils._http")


@contextmanager
def quiet_hub_client() -> Iterator[None]:
    with ExitStack() as restoring:
        if "huggingface_hub" in sys.modules:
            from huggingface_hub.utils import disable_progress_bars

            restoring.enter_context(disable_progress_bars())
        else:  # it may never be needed, and reads this when it is imported
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        for logger in map(logging.getLogger, _LOGGERS):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
