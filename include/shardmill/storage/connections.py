"""From a spec's `connection` to the credentials that a store takes, in Airflow and outside it."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from shardmill.errors import SpecError
from shardmill.locations import Credentials

# Each of these selects an identity in a way that shardmill does not follow. Ignoring one would run as somebody else.
_UNSUPPORTED = ("impersonation_chain", "key_secret_name", "credential_config_file", "idp_issuer_url", "is_anonymous")
_AWS_FIELDS = (
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
    "profile_name",
    "region_name",
    "endpoint_url",
)


def default_credentials(connection: str | None) -> Credentials:
    """Each client finds its own. That is how everything is read outside Airflow."""
    return {}


def credentials_for_writing(connection: str | None) -> Credentials:
    """Outside Airflow, a destination is written as its connection says, never as whoever is logged in."""
    if connection is None:
        return {}
    variable = f"AIRFLOW_CONN_{connection.upper()}"
    if not os.environ.get(variable):
        raise SpecError(
            f"the spec writes with the connection {connection!r}, which only Airflow has here. Nothing was changed.",
            f"Set {variable} as Airflow takes it, or pass --own-credentials to write as yourself.",
        )
    try:
        found = AirflowConnection.parse(connection, os.environ[variable])
    except (ValueError, TypeError, KeyError):  # whose message could show the secret
        raise SpecError(f"{variable} is neither a connection's URI nor its JSON with a `conn_type`.") from None
    return found.credentials()


@dataclass(frozen=True, repr=False)
class AirflowConnection:
    """The fields of an Airflow connection that shardmill reads."""

    conn_id: str
    conn_type: str
    host: str | None = None
    port: int | None = None
    login: str | None = None
    password: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, conn_id: str, text: str) -> Self:
        """Read either form of an `AIRFLOW_CONN_` variable."""
        fields = json.loads(text) if text.lstrip().startswith("{") else _fields_of_uri(text)
        extra = fields.get("extra") or {}
        return cls(
            conn_id,
            fields["conn_type"].replace("-", "_"),
            fields.get("host"),
            fields.get("port"),
            fields.get("login"),
            fields.get("password"),
            dict(json.loads(extra) if isinstance(extra, str) else extra),
        )

    def credentials(self) -> Credentials:
        match self.conn_type:
            case "huggingface":
                return self._hub()
            case "shardmill_gcs":
                return self._service_account(self.login, self.host, self.password)
            case "google_cloud_platform":
                return self._google()
            case "aws":
                return self._aws({"host": self.host, **self.extra})
            case "shardmill_s3":
                return self._aws({**self.extra, "endpoint_url": self._server or self.extra.get("endpoint_url")})
        raise self._error(
            f"is {self.conn_type}; expected huggingface, shardmill_gcs, google_cloud_platform, shardmill_s3 or aws."
        )

    @property
    def _server(self) -> str | None:
        """The host as a URL. Airflow moves the port of a connection's URI into a field of its own."""
        if not self.host:
            return None
        url = (self.host if "://" in self.host else f"https://{self.host}").rstrip("/")
        return f"{url}:{self.port}" if self.port and re.fullmatch(r"\w+://[^:/]+", url) else url

    def _hub(self) -> Credentials:
        if not self.password:
            raise self._error("has no token.")
        return {"token": self.password, "endpoint": self._server}

    def _google(self) -> Credentials:
        """Read directly: the Google provider would add over a hundred packages."""
        extra = {key.removeprefix("extra__google_cloud_platform__"): value for key, value in self.extra.items()}
        if unsupported := [key for key in _UNSUPPORTED if extra.get(key)]:
            raise self._error(f"sets {unsupported[0]}, which shardmill does not support. Use key_path or keyfile_dict.")
        return self._service_account(extra.get("project"), extra.get("key_path"), extra.get("keyfile_dict"))

    def _aws(self, fields: dict[str, Any]) -> Credentials:
        """Any other field could choose an identity or a server, as `role_arn` and `service_config` do."""
        given = {key: value for key, value in fields.items() if value not in (None, "", {})}
        if unsupported := [key for key in given if key not in _AWS_FIELDS]:
            raise self._error(
                f"sets {unsupported[0]}, which shardmill does not support. Use login and password, or profile_name; "
                "a profile can assume a role. A server's address goes in the extra, as endpoint_url."
            )
        if self.login or self.password:
            given |= {"aws_access_key_id": self.login, "aws_secret_access_key": self.password}
        if bool(given.get("aws_access_key_id")) != bool(given.get("aws_secret_access_key")):
            raise self._error("has only half of a key. Give its id as login and its secret as password.")
        return {key: given.get(key) for key in _AWS_FIELDS}

    def _service_account(self, project: str | None, key_file: str | None, key: Any) -> Credentials:
        if key_file and key:
            raise self._error("has both a key and a key file. Keep one.")
        try:
            key = Path(key_file).read_text() if key_file else key
            key = dict(json.loads(key) if isinstance(key, str) else key) if key else None
        except OSError as error:
            raise self._error(f"names the key file {key_file}: {error.strerror}.") from None
        except (ValueError, TypeError):
            raise self._error("has a key that is not a JSON object.") from None
        if key and key.get("private_key"):
            key["private_key"] = key["private_key"].replace("\\n", "\n")  # pasting into the form escapes it twice
        return {"project": project or (key or {}).get("project_id"), "key": key}

    def _error(self, finding: str) -> SpecError:
        return SpecError(f"connection {self.conn_id!r} {finding}")


def _fields_of_uri(uri: str) -> dict[str, Any]:
    """A host with a protocol of its own is written as in huggingface://https://:token@hub.example."""
    conn_type, rest = uri.split("://", 1)
    parts = urlsplit(rest if "://" in rest.partition("?")[0] else f"//{rest}")
    host = unquote(parts.netloc.rpartition("@")[2])
    query = dict(parse_qsl(parts.query))
    return {
        "conn_type": conn_type,
        "host": f"{parts.scheme}://{host}" if parts.scheme else host,
        "login": unquote(parts.username or ""),
        "password": unquote(parts.password or ""),
        "extra": query.get("__extra__", query),
    }
