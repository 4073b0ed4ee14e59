"""Calls to one dataset repo through `huggingface_hub`, with time-outs and with its errors sorted into ours."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from shardmill.errors import (
    ConflictError,
    NotFoundError,
    RepoMissingError,
    ShardmillError,
    SpecError,
    StoreError,
    TransientError,
)
from shardmill.locations import Credentials, Location
from shardmill.storage.retries import is_transient, retried, server_wait, timeout

T = TypeVar("T")


def _unsigned(record: logging.LogRecord) -> bool:
    """The address of an upload or a download is signed, and so is a credential of sorts."""
    record.msg, record.args = re.sub(r"(https?://[^\s?]+)\?\S*[Ss]ignature\S*", r"\1", record.getMessage()), ()
    return True


for _logger in (httpx.__name__, "huggingface_hub.utils._http"):
    logging.getLogger(_logger).addFilter(_unsigned)


def _limit_time(request: httpx.Request) -> None:
    """Most of the client's calls take no time-out and wait for ever. Those that set one keep it."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {key: limits.get(key) or timeout() for key in ("connect", "read", "write", "pool")}


class HubClient:
    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self.repo: dict[str, Any] = {"repo_id": location.container, "repo_type": "dataset"}
        self._credentials = dict(credentials)

    @property
    def api(self) -> HfApi:
        return HfApi(endpoint=self._credentials.get("endpoint"), token=self._credentials.get("token"))

    def call(self, what: str, request: Callable[[], T]) -> T:
        def attempt() -> T:
            with self.translated(what):
                return request()

        return retried(attempt)

    def get_json(self, url: str, query: Mapping[str, str]) -> Any:
        """Ask one of the Hub's side services, once: its callers have other ways to the answer."""
        with self.translated(url):
            response = get_session().get(url, params=query, headers=build_hf_headers(token=self.api.token))
            hf_raise_for_status(response)
            return response.json()

    @contextmanager
    def translated(self, what: str) -> Iterator[None]:
        if _limit_time not in (hooks := get_session().event_hooks["request"]):
            hooks.append(_limit_time)
        try:
            yield
        except ShardmillError:
            raise
        except Exception as error:
            # The client wraps a failed upload in a RuntimeError that names the file.
            wrapped = isinstance(error, RuntimeError) and error.__cause__
            where = f"{self.location}: {error}".rstrip(".") if wrapped else f"{self.location}: {what}"
            if (ours := _translation(wrapped or error, where)) is None:
                raise
            raise ours from None


def _translation(error: BaseException, where: str) -> ShardmillError | None:
    # Messages leave the client's own text out: it quotes URLs, and those of uploads and downloads are signed.
    if isinstance(error, errors.HfHubHTTPError):
        response = error.response
        status = response.status_code
        said = f"{where}: {status} {str(error.server_message or response.reason_phrase).rstrip('.')}."
        advice = " Set HF_TOKEN, or the spec's connection, to a token with access to this repo."
        if isinstance(error, errors.RepositoryNotFoundError) and not isinstance(error, errors.GatedRepoError):
            return RepoMissingError(f"{where}: the repo does not exist, or is private.{advice}")
        if status == 404:
            return NotFoundError(said)
        if status in (409, 412):
            return ConflictError(f"{where}: another writer committed first.")
        if is_transient(status):
            return TransientError(said, server_wait(response.headers))
        return StoreError(said + advice if status in (401, 403) else said)
    if isinstance(error, errors.HFValidationError):
        return SpecError(f"{where}: {error}")
    if isinstance(error, errors.EntryNotFoundError):
        return NotFoundError(f"{where}: {error}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return StoreError(f"{where}: HF_HUB_OFFLINE is set.")
    # A RuntimeError comes from Xet, or from a session that the client closed under another thread. A gateway's error
    # page reaches us as bad JSON.
    if isinstance(error, httpx.TransportError | ConnectionError | TimeoutError | RuntimeError | JSONDecodeError):
        return TransientError(f"{where}: the connection failed ({type(error).__name__}).")
    if isinstance(error, ValueError):  # the Hub refused the card's metadata, or an LFS object
        return StoreError(f"{where}: {error}")
    return None
