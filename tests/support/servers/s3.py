"""Real S3 servers on loopback, and a proxy before them that logs requests and gives the faults that they never do."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.servers.base import Reply, Server, route

KEY, SECRET = "testkey", "testsecret123"
CLIENT_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # until a test names a server
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
_CODES = {200: "InternalError", 403: "AccessDenied", 409: "ConditionalRequestConflict", 503: "SlowDown"}
_OF_THE_CONNECTION = ("connection", "date", "expect", "server", "transfer-encoding")


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _seaweedfs(folder):
    """Anyone may read the bucket `public`."""
    identities = [
        {"name": "owner", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = _free_ports(len(names))
    options = (
        "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 -s3.port.iceberg=0 "
        "-s3.config=s3.json -master.volumeSizeLimitMB=256 -volume.max=100 -volume.preStopSeconds=0 "
        "-volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
    )
    listening = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    return ["weed", "server", f"-dir={folder}", *options.split(), *listening], {}, ports[0]


def _minio(folder):
    (port,) = _free_ports(1)
    environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    environment |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    return ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", "data"], environment, port


PROGRAMS = {"seaweedfs": _seaweedfs, "minio": _minio}


@contextmanager
def running_s3(program):
    """Start a server with the buckets `bucket` and `public`, and give a proxy before it."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command, environment, port = PROGRAMS[program](Path(folder))
        assert shutil.which(command[0]), f"{command[0]} is not on the PATH; see docs/development.md"
        environment |= {"HOME": folder, "PATH": os.environ["PATH"]}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as process:
            try:
                proxy = S3Proxy(f"http://127.0.0.1:{port}")
                _create_buckets(proxy.client, log)
                yield proxy
            finally:
                process.kill()


def _create_buckets(client, log):
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 90
    for bucket in ("bucket", "public"):
        while True:
            try:
                if bucket not in [one["Name"] for one in client.list_buckets()["Buckets"]]:
                    client.create_bucket(Bucket=bucket)
                client.put_object(Bucket=bucket, Key="ready", Body=b"yes")
                break
            except (BotoCoreError, ClientError):
                assert time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.2)


class S3Proxy(Server):
    """Its routes have the names of those of the GCS server. `client` goes to the real server directly."""

    def __init__(self, upstream):
        import boto3
        from botocore.config import Config

        self.upstream = upstream
        config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
        self.client = boto3.Session(KEY, SECRET).client("s3", endpoint_url=upstream, config=config)
        super().__init__()

    def reset(self):
        super().reset()
        self.edit_reply = lambda request, reply: None  # to answer as another server would
        self.answer_instead = lambda request: None

    def one_at_a_time(self):
        return nullcontext()  # races are for the real server to settle

    def refusal(self, error):
        code = _CODES.get(error.status, "Injected")
        body = f"<Error><Code>{code}</Code><Message>{error.message}</Message></Error>"
        return Reply(error.status, body.encode(), {"Content-Type": "application/xml"})

    def route_of(self, request, handler):
        return "copy" if "x-amz-copy-source" in request.headers else handler.__name__

    @route("GET", r"/[^/]+/?")
    def list(self, request):
        return self._forward(request)

    @route("GET", r".*")
    def download(self, request):
        return self._forward(request)

    @route("HEAD", r".*")
    def stat(self, request):
        return self._forward(request)

    @route("PUT", r".*")
    def upload(self, request):
        return self._forward(request)

    @route("DELETE", r".*")
    def delete(self, request):
        return self._forward(request)

    def _forward(self, request):
        if reply := self.answer_instead(request):
            return reply
        with closing(http.client.HTTPConnection(urlsplit(self.upstream).netloc)) as connection:
            connection.request(request.method, request.target, request.body, _end_to_end(request.headers))
            response = connection.getresponse()
            reply = Reply(response.status, response.read(), _end_to_end(response.headers))
        self.edit_reply(request, reply)
        return reply


def _end_to_end(headers):
    return {name.title(): value for name, value in headers.items() if name.lower() not in _OF_THE_CONNECTION}
