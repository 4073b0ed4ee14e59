"""Requests to one S3 server through boto3: as whom, for which region, and with its errors sorted into ours."""

import json
import os
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

from shardmill.errors import ConflictError, NotFoundError, ShardmillError, SpecError, StoreError, TransientError
from shardmill.locations import Credentials, Location
from shardmill.runtime.stopping import call_with_timeout
from shardmill.storage.retries import PreconditionError, is_transient, refusal_text, retry, server_wait, timeout

try:
    import boto3
    import botocore.config
    import botocore.credentials
    import botocore.parsers
    import urllib3
    from botocore import exceptions as boto_errors
except ImportError:
    raise SpecError("s3:// needs boto3. Install the extra: shardmill[s3].") from None

T = TypeVar("T")
Response = dict[str, Any]

_BROKEN = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    urllib3.exceptions.HTTPError,
)
_HARMED_ON_THE_WAY = ("BadDigest", "IncompleteBody", "RequestTimeout", "XAmzContentSHA256Mismatch")
_WANTS_A_SIGNATURE = (400, 401, 403)  # R2 answers 400, and so does AWS for an object under KMS
_WRONG_REGION = "InvalidRegionName"  # R2's answer to all of AWS's regions but us-east-1
_CREDENTIALS_ADVICE = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name an Airflow connection."
_PERMISSIONS_ADVICE = (
    "Reading needs s3:GetObject and s3:ListBucket, and writing also s3:PutObject and s3:DeleteObject. Under a KMS key, "
    "add kms:Decrypt and kms:GenerateDataKey, and if objects get tags, s3:GetObjectTagging and s3:PutObjectTagging."
)
_ENDPOINT_ADVICE = "For another server than AWS, set AWS_ENDPOINT_URL or the destination's `endpoint`."
_creating = threading.Lock()


class S3Client:
    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        own = credentials if "endpoint_url" in credentials else {}  # a source's connection may be for another store
        endpoint = location.endpoint or own.get("endpoint_url")
        self._settings = json.dumps({**own, "endpoint_url": endpoint, "bucket_region": location.region})

    def call(self, what: str, request: Callable[[Any], T]) -> T:
        """As `call_once`, but transient errors are retried."""

        def attempt() -> T:
            try:
                return self.call_once(what, request)
            except ConflictError as error:  # a 409 without a condition: another request had the key at that instant
                raise TransientError(str(error)) from None

        return retry(attempt)

    def call_once(self, what: str, request: Callable[[Any], T]) -> T:
        where = f"{self.location}: {what}"
        try:
            return call_with_timeout(partial(self._send, where, request))
        except boto_errors.CredentialRetrievalError as error:
            raise _retrieval_error(where, **error.kwargs) from None
        except _BROKEN as error:
            raise TransientError(f"{where}: the connection failed ({type(error).__name__}).") from None
        except boto_errors.BotoCoreError as error:  # such as a profile that does not exist
            raise StoreError(f"{where}: {_one_line(error)}.") from None

    def _send(self, where: str, request: Callable[[Any], T]) -> T:
        """A request is sent again if it lacked credentials that can now be found, or had the machine's region."""
        connection = self._connection()
        while True:  # each of the two is mended only once
            client = connection.client
            try:
                return request(client)
            except boto_errors.ClientError as error:
                response = self._with_reason(client, error.response)
            if _is_anonymous(client) and _status(response) in _WANTS_A_SIGNATURE:
                is_mended = connection.look_for_credentials(client)
            else:
                is_mended = _code(response) == _WRONG_REGION and connection.use_auto_region(client)
            if not is_mended:
                raise self._refusal(where, client, response)

    def _connection(self) -> "_SharedClient":
        environment = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        with _creating:
            try:
                return _connect(self._settings, environment, timeout(), os.getpid())
            except ValueError as error:
                raise SpecError(f"{self.location}: {error}. An endpoint is a URL such as https://host:9000.") from None

    def _with_reason(self, client: Any, response: Response) -> Response:
        """The answer to a HEAD has no body. If it is a bad request, a listing may tell why."""
        if _code(response) == "400":
            try:
                client.list_objects_v2(Bucket=self.location.container, Prefix=self.location.path, MaxKeys=1)
            except boto_errors.ClientError as error:
                return dict(error.response) if _status(error.response) == 400 else response
        return response

    def _refusal(self, where: str, client: Any, response: Response) -> ShardmillError:
        status, code = _status(response), _code(response)
        said = refusal_text(where, status, response.get("Error", {}).get("Message") or code)
        endpoint_advice = [_ENDPOINT_ADVICE] if client.meta.endpoint_url.endswith(".amazonaws.com") else []
        if code == "NoSuchBucket":
            finding = f"{self.location}: the bucket {self.location.container} does not exist."
            return StoreError(finding, " ".join(["Create it first.", *endpoint_advice]))
        if code == _WRONG_REGION:
            return StoreError(said, "Set the destination's `region` to one that the server takes. R2's is `auto`.")
        if status == 404:
            return NotFoundError(said)
        if status == 412:
            return PreconditionError(said)
        if status == 409:
            return ConflictError(said)
        if is_transient(status) or code in _HARMED_ON_THE_WAY:  # the client makes a 500 of an error inside a 200
            headers = {name.title(): value for name, value in response["ResponseMetadata"]["HTTPHeaders"].items()}
            return TransientError(said, server_wait(headers))
        if _is_anonymous(client) and status in _WANTS_A_SIGNATURE:
            return NoCredentialsError(
                " ".join([said, "It found no AWS credentials.", _CREDENTIALS_ADVICE, *endpoint_advice])
            )
        return StoreError(said, " ".join([_PERMISSIONS_ADVICE, *endpoint_advice]) if status in (401, 403) else "")


class _SharedClient:
    """The client that a process's threads share for one identity at one server."""

    def __init__(self, settings: dict[str, Any], seconds: float) -> None:
        self._endpoint = settings.pop("endpoint_url")
        self._region = settings.pop("bucket_region") or settings.get("region_name")  # None: the machine's
        self._identity = settings
        self._seconds = seconds
        self._replacing = threading.Lock()
        self._session, self._has_credentials = _log_in(settings)
        self.client = self._new_client()

    def look_for_credentials(self, refused: Any) -> bool:
        """Return whether there is now a better client than the unsigned one that was refused.

        botocore asks for a machine's role once, for one second, so finding none does not show that there is none.
        """
        with self._replacing:
            if not self._has_credentials:
                self._session, self._has_credentials = _log_in(self._identity)
                if self._has_credentials:
                    self.client = self._new_client()
            return self.client is not refused

    def use_auto_region(self, refused: Any) -> bool:
        """Return whether there is now a better client than the refused one. A region that the user named stays."""
        with self._replacing:
            if self._region is None:
                self._region = "auto"
                self.client = self._new_client()
            return self.client is not refused

    def _new_client(self) -> Any:
        config = botocore.config.Config(
            signature_version="s3v4" if self._has_credentials else botocore.UNSIGNED,  # a public bucket needs none
            retries={"total_max_attempts": 1},  # our own retries are logged, and honour waits
            request_checksum_calculation="when_required",  # not every server takes the client's own checksums
            response_checksum_validation="when_required",
            connect_timeout=self._seconds,
            read_timeout=self._seconds,
            max_pool_connections=64,
        )
        return self._session.client("s3", endpoint_url=self._endpoint, region_name=self._region, config=config)


@lru_cache(maxsize=16)
def _connect(settings: str, environment: tuple[object, ...], seconds: float, process: int) -> _SharedClient:
    """One for each identity and process: connections must not cross a fork."""
    return _SharedClient(json.loads(settings), seconds)


def _log_in(identity: dict[str, Any]) -> tuple[Any, bool]:
    """Return a new session, and whether it has found credentials."""
    session = boto3.Session(**identity)
    try:
        return session, session.get_credentials() is not None
    except (OSError, ValueError) as error:  # from a credential_process that is missing, or prints no JSON
        raise StoreError(
            f"the AWS credentials of the profile {session.profile_name} cannot be read: {_one_line(error)}.",
            "If it has a credential_process, see that the program is installed and prints JSON.",
        ) from None


class NoCredentialsError(TransientError):
    """Airflow's next try may find credentials. Asking again at once would only keep a person waiting."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.retries_exhausted = True


def _retrieval_error(where: str, provider: str, error_msg: object) -> TransientError:
    reason = _one_line(error_msg) or "it gave no reason"
    if provider == botocore.credentials.ProcessProvider.METHOD:
        return NoCredentialsError(f"{where}: the AWS profile's credential_process failed: {reason}.")
    return TransientError(f"{where}: the AWS credentials could not be fetched from {provider}: {reason}.")


def _is_anonymous(client: Any) -> bool:
    return client.meta.config.signature_version is botocore.UNSIGNED


def _status(response: Response) -> int:
    return int(response["ResponseMetadata"]["HTTPStatusCode"])


def _code(response: Response) -> str:
    return str(response.get("Error", {}).get("Code") or "")


def _one_line(text: object) -> str:
    return " ".join(str(text).split()).rstrip(".")
