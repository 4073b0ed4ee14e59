"""Routing, a log of requests, slow links, and faults on demand."""

import json
import re
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

DROP, HANG = "drop", "hang"  # in place of a status: close the connection, or say nothing for a while


@dataclass
class Request:
    method: str
    target: str
    headers: object
    body: bytes
    route: str = ""
    received: int = 0
    sent: int = 0
    time: float = field(default_factory=time.monotonic)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    def json(self):
        return json.loads(self.body or b"{}")


@dataclass
class Reply:
    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


class Refusal(Exception):
    def __init__(self, status, message, **headers):
        self.status, self.message = status, message
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


@dataclass
class Fault:
    route: str
    status: object
    after_applying: bool
    times: float
    skip: int
    matching: str
    headers: dict
    action: object = None

    def strikes(self, request):
        text = unquote(request.target) + request.body[:4000].decode("latin1")
        if self.times <= 0 or not re.fullmatch(self.route, request.route) or not re.search(self.matching, text):
            return False
        self.skip -= 1
        self.times -= self.skip < 0
        return self.skip < 0


def route(methods, pattern):
    def mark(handler):
        handler.route = (methods.split(), re.compile(pattern))
        return handler

    return mark


def ranged(request, data, headers):
    """A file, or the part of it that a Range header asks for."""
    headers = {"Accept-Ranges": "bytes", "Content-Type": "application/octet-stream", **headers}
    if not (match := re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))):
        return Reply(200, data, headers)
    first = int(match[1]) if match[1] else max(0, len(data) - int(match[2]))
    last = min(int(match[2]), len(data) - 1) if match[1] and match[2] else len(data) - 1
    if first >= len(data):
        raise Refusal(416, "The requested range cannot be satisfied.")
    return Reply(
        206, memoryview(data)[first : last + 1], {**headers, "Content-Range": f"bytes {first}-{last}/{len(data)}"}
    )


class Server:
    def __init__(self):
        self._lock = threading.RLock()
        self._was_reset = threading.Event()
        self._routes = [
            getattr(self, name)
            for kind in type(self).__mro__
            for name, member in vars(kind).items()
            if hasattr(member, "route")
        ]
        self.reset()
        handler = type("Handler", (_Handler,), {"owner": self})
        self._http = type("Http", (ThreadingHTTPServer,), {"request_queue_size": 256})(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self.faults = [], []
        self.latency, self.bandwidth = 0, None  # seconds for each request; bytes a second on each connection
        self.link, self._link_free = None, 0  # bytes a second over all connections together
        self.page_size = 1000
        self.hang_seconds = 3
        self._was_reset.set()
        self._was_reset = threading.Event()
        self.truncating = None  # a pattern: matching uploads are acknowledged, but only half is kept

    def fail_next(self, route=".*", status=500, after_applying=False, times=1, skip=0, matching="", headers=None):
        self.faults.append(Fault(route, status, after_applying, times, skip, matching, headers or {}))

    def fail_always(self, route=".*", status=500, **options):
        self.fail_next(route, status, times=float("inf"), **options)

    def before_next(self, route, action, matching=""):
        """Let something else happen just before a request is served."""
        self.faults.append(Fault(route, None, False, 1, 0, matching, {}, action))

    def refusal(self, error):
        raise NotImplementedError

    def admitted(self, request):
        """A context in which a request is served, and which may refuse it."""
        return nullcontext()

    def route_of(self, request, handler):
        return handler.__name__

    def one_at_a_time(self):
        return self._lock

    def serve(self, request):
        path, handler, match = urlsplit(request.target).path, None, None
        for handler in self._routes:
            methods, pattern = handler.route
            if request.method in methods and (match := pattern.fullmatch(path)):
                request.route = self.route_of(request, handler)
                break
        with self._lock:
            self.requests.append(request)
            fault = next((fault for fault in self.faults if fault.strikes(request)), None)
        if fault and fault.action:
            fault, _ = None, fault.action()
        if not fault or fault.after_applying:
            try:
                if not match:
                    raise Refusal(404, f"no route for {request.method} {path}")
                with self.admitted(request), self.one_at_a_time():
                    reply = handler(request, *(unquote(group or "") for group in match.groups()))
            except Refusal as error:
                reply = self.refusal(error)
        request.received, request.body = len(request.body), b""
        if fault and fault.status in (DROP, HANG):
            self._was_reset.wait(self.hang_seconds if fault.status == HANG else 0)
            return None
        if fault:
            reply = self.refusal(Refusal(fault.status, "injected fault"))
            reply.headers |= fault.headers
        return reply if isinstance(reply, Reply) else Reply(200, reply)

    def delay(self, size):
        """Wait for as long as `size` bytes would take on the wire."""
        until = time.monotonic() + (size / self.bandwidth if self.bandwidth else 0)
        if self.link:
            with self._lock:
                self._link_free = max(self._link_free, time.monotonic()) + size / self.link
                until = max(until, self._link_free)
        time.sleep(max(0, until - time.monotonic()) + self.latency)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    owner: Server

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            length = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(length)) < length:
                raise ConnectionError("the client died in mid-request")
            return body
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def do_GET(self):
        request = Request(self.command, self.path, self.headers, self._body())
        if (reply := self.owner.serve(request)) is None:
            self.close_connection = True
            return
        body, headers = reply.body, reply.headers
        if not isinstance(body, bytes | memoryview):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
        request.sent = 0 if self.command == "HEAD" else len(body)
        self.owner.delay(request.received + request.sent)
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: request.sent])

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass
