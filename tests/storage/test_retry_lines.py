"""A retry prints one short line, whatever a server or a gateway before it has answered."""

import json
from html import escape

import pytest

from tests.conftest import ON_S3
from tests.support.projects import opened
from tests.support.servers.base import Reply

DETAILS = json.dumps({"code": 503, "errors": [{"domain": "global", "reason": "backendError"}]}, indent=2)
ANSWERS = {
    DETAILS: "Service Unavailable",
    f"The backend is busy: {DETAILS}": "The backend is busy",
    "<!DOCTYPE html>\n<html><body>Down for maintenance</body></html>": "Service Unavailable",
    "Slow down.\nRequest 17 of host 4": "Slow down",
    "busy " * 500: "busy " * 39 + "busy",
}


@pytest.mark.parametrize("store", ["gcs", "hub", *ON_S3])
def test_a_retry_prints_one_plain_line(request, monkeypatch, caplog, store):
    place = request.getfixturevalue(store)
    place.put("a.txt", b"content")
    for answer, shown in ANSWERS.items():
        body = answer if store in ("gcs", "hub") else f"<Error><Message>{escape(answer)}</Message></Error>"
        reply = Reply(503, body.encode(), {"Content-Type": "text/plain"})
        monkeypatch.setattr(place.server, "refusal", lambda _, reply=reply: reply)
        place.server.fail_next("download|resolve", 503)
        caplog.clear()
        assert opened(place.location).storage.read("a.txt") == b"content"
        assert caplog.messages == [f"{place.location}: a.txt: 503 {shown}. Trying again in 0.0 s."]
