"""The keyword arguments that several calls share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

if TYPE_CHECKING:
    from ssl import SSLContext

LocalPath: TypeAlias = str | os.PathLike[str]
Format: TypeAlias = Literal["summary", "notebook", "text"]


class ConnectionOptions(TypedDict, total=False):
    """The server's address and the HTTP client's settings."""

    url: str | None
    """`CELLBLOCK_URL` by default. With neither, a private server is started."""
    token: str | None
    """`CELLBLOCK_TOKEN` by default."""
    verify: bool | LocalPath | SSLContext
    """The TLS trust anchors: a file of CA certificates, or an `SSLContext`."""
    cert: LocalPath | tuple[LocalPath, LocalPath]
    """A client certificate: one PEM file, or the paths of the certificate and its key."""
    retries: int
    """The maximum number of consecutive retries without progress; 5 by default."""
    http_timeout_s: float
    """The HTTP read and write timeout; 60 by default. It does not limit a cell's duration."""
    httpx_options: Mapping[str, Any]
    """Further arguments for the httpx client, such as `proxy` or `headers`."""


class LimitSettings(TypedDict, total=False):
    memory_mb: int
    cpus: float
    processes: int
    disk_mb: int
    output_kb: int
    code_kb: int


class NetworkSettings(TypedDict, total=False):
    allow_hosts: Sequence[str]


class Deadline(TypedDict):
    at: str
    """An RFC 3339 time."""
    then: Literal["delete", "hibernate"]


class Settings(TypedDict, total=False):
    """A session's settings, with the API's names. Omitted ones take the server's defaults."""

    profile: Literal["default", "strict"]
    limits: LimitSettings
    timeout_s: float
    idle_timeout_s: float
    retention_s: float | None
    deadline: Deadline | None
    checkpoints: bool
    kernel: str
    env: Mapping[str, str]
    secrets: Mapping[str, str]
    metadata: Mapping[str, Any]
    network: NetworkSettings
    datasets: Sequence[str]
    package_relay: bool
    precheck: bool
    snapshot: str


class SessionOptions(ConnectionOptions, Settings, total=False):
    pass


class CellOptions(TypedDict, total=False):
    timeout_s: float | None
    """Defaults to the session's `timeout_s`. Time in the queue does not count."""
    keep: Literal["always", "on_success", "never"]
    """When to keep the cell's changes to variables."""
    format: Format
    metadata: Mapping[str, Any]
    env: Mapping[str, str]
    """Environment variables for this cell only."""
    kernel_id: str | None
    idempotency_key: str
    """A call that reuses a key returns the first call's execution. Random by default."""


class TerminalSize(TypedDict):
    rows: int
    cols: int


class CommandOptions(TypedDict, total=False):
    cwd: str
    env: Mapping[str, str]
    timeout_s: float | None
    """Defaults to the session's `timeout_s`. With None, it runs until the session hibernates."""
    stdin: bool
    """Whether standard input stays open for `write_stdin`. Otherwise it is empty."""
    terminal: TerminalSize


def split_options(options: Mapping[str, Any]) -> tuple[Any, Any]:
    """Splits `options` into the connection options and the remaining ones."""
    remaining = dict(options)
    return {name: remaining.pop(name) for name in options if name in _CONNECTION_NAMES}, remaining


_CONNECTION_NAMES = ConnectionOptions.__optional_keys__
