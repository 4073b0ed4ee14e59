"""Calls to one dataset repo through `huggingface_hub`: bounded in time, and with its errors sorted into ours."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Any, TypeVar

import requests
from huggingface_hub import HfApi, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from shardmill.errors import (
    BusyError,
    NotFoundError,
    RepoMissingError,
    ShardmillError,
    SpecError,
    StoreError,
    TimedOutError,
    TransientError,
)
from shardmill.locations import Credentials, Location
from shardmill.runtime.stopping import call_with_timeout
from shardmill.storage.retries import PreconditionError, is_transient, refusal_text, retry, server_wait, timeout

T = TypeVar("T")
try:
    from huggingface_hub.utils import httpx
except ImportError:  # the earlier releases do not say which they use, and all use this one
    import httpx  # type: ignore[no-redef]

_TOKEN_ADVICE = "Set HF_TOKEN, or the spec's connection, to a token with access to this repo."
_STORAGE_ADVICE = "Free some, as by squashing a repo's history, or ask the Hub for more. Finished chunks are kept."
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ([^)]*)\)")
_COMMIT_QUOTA_WAIT = re.compile(r"retry this action in (?:about )?(\d+) (second|minute|hour)")
_SECONDS = {"second": 1, "minute": 60, "hour": 3600}


class HubClient:
    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self.repo: dict[str, Any] = {"repo_id": location.container, "repo_type": "dataset"}
        self._credentials = dict(credentials)

    @property
    def api(self) -> HfApi:
        return HfApi(endpoint=self._credentials.get("endpoint"), token=self._credentials.get("token"))

    def call(self, what: str, request: Callable[[], T], patience: float = 1) -> T:
        """As `call_once`, but transient errors are retried."""
        return retry(lambda: self.call_once(what, request, patience))

    def call_once(self, what: str, request: Callable[[], T], patience: float = 1) -> T:
        """Give a request `patience` times the time-out. Most of the client's calls would wait for ever."""
        with translate_errors(f"{self.location}: {what}"):
            return call_with_timeout(request, patience * timeout())

    def send(self, method: str, url: str, headers: dict[str, str] | None = None, **options: Any) -> Any:
        """Make a request for which the client has no method, through its session and with its token."""
        headers = build_hf_headers(token=self.api.token, headers=headers)
        response = get_session().request(method, url, headers=headers, timeout=timeout(), **options)
        if not response.is_redirect:
            hf_raise_for_status(response)
        return response


class XetRefusalError(StoreError):
    """An upload was forbidden. Xet's client keeps the status, and drops the server's reason."""


@contextmanager
def translate_errors(where: str) -> Iterator[None]:
    try:
        yield
    except ShardmillError:
        raise
    except Exception as error:
        is_wrapper = isinstance(error, RuntimeError) and error.__cause__  # as around a failed LFS upload
        ours = _translation(is_wrapper or error, where)
        if ours is None:
            raise
        raise ours from None


def _translation(error: BaseException, where: str) -> ShardmillError | None:
    # Messages leave the client's own text out: it quotes URLs, and those of uploads and downloads are signed.
    if isinstance(error, errors.RepositoryNotFoundError) and not isinstance(error, errors.GatedRepoError):
        return RepoMissingError(f"{where}: the repo does not exist, or is private.", _TOKEN_ADVICE)
    if isinstance(error, errors.HfHubHTTPError):
        response = error.response
        return _refusal(where, response.status_code, error.server_message or response.reason_phrase, response.headers)
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return _refusal(where, error.response.status_code, error.response.reason, error.response.headers)
    if xet := _XET_STATUS.search(str(error)):
        refusal = _refusal(where, int(xet[1]), xet[2], {})
        return XetRefusalError(refusal.finding) if xet[1] in ("401", "403") else refusal
    if isinstance(error, errors.HFValidationError):
        return SpecError(f"{where}: {error}")
    if isinstance(error, errors.EntryNotFoundError):
        return NotFoundError(f"{where}: {error}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return StoreError(f"{where}: HF_HUB_OFFLINE is set.")
    if isinstance(error, TimeoutError | httpx.TimeoutException | requests.Timeout):
        return TimedOutError(f"{where}: there was no answer in time.")
    # A RuntimeError comes from Xet, or from a session that the client closed under another thread. A gateway's error
    # page reaches us as bad JSON.
    broken = (httpx.TransportError, requests.RequestException, ConnectionError, RuntimeError, JSONDecodeError)
    if isinstance(error, broken):
        return TransientError(f"{where}: the connection failed ({type(error).__name__}).")
    if isinstance(error, ValueError):  # the Hub refused the card's metadata, or an LFS object
        return StoreError(f"{where}: {error}")
    if isinstance(error, OSError):
        return StoreError(f"{where}: {error}.", "The Hub's client needs a folder, HF_HOME, that it can write to.")
    return None


def _refusal(where: str, status: int, reason: str, headers: Mapping[str, str]) -> ShardmillError:
    said = refusal_text(where, status, reason)
    if status == 404:
        return NotFoundError(said)
    if status == 409:
        return BusyError(f"{where}: the Hub is busy with another commit to this repo.")
    if status == 412:
        return PreconditionError(said)
    if status in (408, 504):
        return TimedOutError(said)
    if is_transient(status):
        return TransientError(said, server_wait(headers) or _wait_in(reason))
    if status in (402, 403) and re.search(r"storage (limit|quota|space|patterns)", reason, re.IGNORECASE):
        return StoreError(f"{said} The account's storage quota is full.", _STORAGE_ADVICE)
    if status == 402:
        advice = "Read from another destination, or wait until it is renewed."
        return StoreError(f"{said} The account's egress allowance, for downloads, is used up.", advice)
    return StoreError(said, _TOKEN_ADVICE if status in (401, 403) else "")


def _wait_in(reason: str) -> float | None:
    """The quota of commits gives its wait in words."""
    match = _COMMIT_QUOTA_WAIT.search(reason)
    return int(match[1]) * _SECONDS[match[2]] if match else None
