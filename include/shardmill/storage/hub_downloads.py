"""Reading a file's bytes from the Hub, which serves a small one itself and redirects to a signed address for others."""

import os
from functools import lru_cache
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from shardmill.errors import StoreError
from shardmill.storage.hub_client import HubClient
from shardmill.storage.retries import timeout

Span = tuple[int, int]  # the start and the length

_EXPIRED = (400, 401, 403, 404, 410)  # what a storage host may answer to an old signature
_MAX_REDIRECTS = 10


@lru_cache(maxsize=1)
def _session(process: int) -> requests.Session:
    """A session for signed addresses, which are credentials: the Hub's client would write them to the host's log."""
    session = requests.Session()
    session.auth = lambda request: request  # or a `.netrc` could add a password
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session


class Downloads:
    def __init__(self, client: HubClient) -> None:
        self._client = client
        self._signed: dict[str, str | None] = {}  # by the Hub's own address, which has the revision

    def read(self, url: str, span: Span | None, is_pinned: bool) -> bytes:
        """The signed address of a file that cannot change is used until it expires, since it costs no quota."""
        if span and is_pinned:
            if url not in self._signed:
                _, self._signed[url] = self._resolve("HEAD", url, None)
            if signed := self._signed.get(url):
                try:
                    return _read_signed(signed, span)
                except requests.HTTPError as error:
                    if error.response is None or error.response.status_code not in _EXPIRED:
                        raise
                    self._signed.pop(url, None)
        response, signed = self._resolve("GET", url, span)
        return _read_signed(signed, span) if signed else _part(response.content, response.status_code, span)

    def _resolve(self, method: str, url: str, span: Span | None) -> tuple[Any, str | None]:
        """Return the Hub's last response, and the address on another host to which that leads, if any."""
        for _ in range(_MAX_REDIRECTS):
            response = self._client.send(method, url, _headers(span), follow_redirects=False)
            if not response.is_redirect:
                return response, None
            target = urljoin(url, response.headers.get("Location", ""))
            if urlsplit(target)[:2] != urlsplit(url)[:2]:
                return response, target
            url = target
        raise StoreError(f"{url} redirects more than {_MAX_REDIRECTS} times.")


def _read_signed(url: str, span: Span | None) -> bytes:
    with _session(os.getpid()).get(url, headers=_headers(span), timeout=timeout(), stream=True) as response:
        response.raise_for_status()
        return _part(b"".join(response.iter_content(1 << 20)), response.status_code, span)


def _headers(span: Span | None) -> dict[str, str]:
    if span is None:
        return {}
    start, length = span
    return {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}


def _part(content: bytes, status: int, span: Span | None) -> bytes:
    has_ignored_range = status == 200
    return content[span[0] : sum(span)] if span and has_ignored_range else content
