"""Calls to one dataset repo through `huggingface_hub`: bounded in time, and with its errors sorted into ours."""

from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub import HfApi, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from shardmill.locations import Credentials, Location
from shardmill.runtime.stopping import awaited
from shardmill.storage.hub_errors import translated
from shardmill.storage.retries import retried, timeout

T = TypeVar("T")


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
        return retried(lambda: self.call_once(what, request, patience))

    def call_once(self, what: str, request: Callable[[], T], patience: float = 1) -> T:
        """Give a request `patience` times the time-out. Most of the client's calls would wait for ever."""
        with translated(f"{self.location}: {what}"):
            return awaited(request, patience * timeout())

    def send(self, method: str, url: str, headers: dict[str, str] | None = None, **options: Any) -> Any:
        """Make a request for which the client has no method, through its session and with its token."""
        headers = build_hf_headers(token=self.api.token, headers=headers)
        response = get_session().request(method, url, headers=headers, timeout=timeout(), **options)
        if not response.is_redirect:
            hf_raise_for_status(response)
        return response

    def get_json(self, url: str, query: dict[str, str]) -> Any:
        """Ask one of the Hub's side services, once: its callers have other ways to the answer."""
        return self.call_once(url, lambda: self.send("GET", url, params=query).json())
