"""Response models for sessions, files, variables, packages, commands and snapshots."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

from ._errors import ExecutionError
from ._model import Model

S = TypeVar("S")
Variables: TypeAlias = Literal["kept", "rolled_back", "restored", "lost"]


@dataclass
class Notice(Model):
    """A condition that the caller must know about, such as truncated output."""

    code: str
    message: str


@dataclass
class Loss(Model):
    """A variable or resource, such as a child process, that could not be saved or restored."""

    name: str
    reason: str


@dataclass
class Limits(Model):
    memory_mb: int
    cpus: float
    processes: int
    disk_mb: int
    output_kb: int
    code_kb: int


@dataclass
class Usage(Model):
    memory_mb: float
    cpu_s: float
    processes: int


@dataclass
class SessionInfo(Model):
    id: str
    status: Literal["idle", "busy", "hibernated"]
    created_at: datetime
    last_active_at: datetime
    hibernates_at: datetime | None
    expires_at: datetime | None
    profile: str
    limits: Limits
    timeout_s: float
    idle_timeout_s: float
    retention_s: float | None
    deadline: dict[str, str] | None
    checkpoints: bool
    kernel: str
    env: dict[str, str]
    metadata: dict[str, Any]
    network: dict[str, Any]
    datasets: list[str]
    package_relay: bool
    precheck: bool
    isolation: str
    enforcement: dict[str, Any]
    """The mechanism that enforces each limit."""
    usage: Usage | None
    """None while the session is hibernated."""
    skipped: list[Loss] = field(default_factory=list)
    """After `hibernate`, what could not be saved, such as child processes."""


@dataclass
class Token(Model):
    token: str = field(repr=False)
    read_only: bool
    expires_at: datetime | None


@dataclass
class KernelInfo(Model):
    id: str
    kernel: str
    cwd: str | None
    execution_count: int


@dataclass
class FileInfo(Model):
    path: str
    size: int
    modified: datetime


@dataclass
class Link(Model):
    """A signed URL that downloads one file without a token."""

    url: str = field(repr=False)
    expires_at: datetime


@dataclass
class Variable(Model):
    """A kernel variable. Only `get_variable` sets the fields from `schema` on, for a table."""

    name: str
    type: str
    summary: str
    bytes: int | None
    schema: list[dict[str, str]] | None = None
    rows: list[list[Any]] | None = None
    total_rows: int | None = None
    total_columns: int | None = None
    offset: int | None = None
    next_offset: int | None = None


@dataclass
class Package(Model):
    name: str
    version: str


@dataclass
class Installation(Model):
    status: Literal["ok", "error", "timeout"]
    installed: list[Package]
    restart_required: bool
    """True if the kernel has already imported another version of one of them."""
    log: str

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def raise_for_status(self) -> Self:
        """Raises `ExecutionError` unless the install succeeded."""
        if not self.ok:
            raise ExecutionError(
                f"the installation's status is {self.status}, expected ok\n{self.log}", self
            )
        return self


@dataclass
class Undone(Model):
    execution_id: str
    variables: Variables
    notices: list[Notice]


@dataclass
class Snapshot(Model):
    id: str
    name: str | None
    session_id: str
    created_at: datetime
    bytes: int
    skipped: list[Loss]


@dataclass
class Command(Model):
    """A process in the session's jail."""

    id: str
    pid: int
    argv: list[str]
    cwd: str
    terminal: bool
    status: Literal["running", "ok", "error", "timeout", "out_of_memory", "killed"]
    exit_code: int | None
    reason: str | None
    """The reason for termination, or None if the process exited by itself."""
    started_at: datetime
    duration_ms: float
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def raise_for_status(self) -> Self:
        """Raises `ExecutionError` unless the process has exited with code 0."""
        if self.ok:
            return self
        reason = self.reason or f"status {self.status}, exit code {self.exit_code}"
        raise ExecutionError(f"the command failed: {reason}\n{self.stderr}".strip(), self)


@dataclass
class ToolImage(Model):
    mime_type: str
    data: str = field(repr=False)
    """Base64."""


@dataclass
class ToolAnswer(Model):
    """A tool call's response: text and images for a model."""

    text: str
    images: list[ToolImage]
    is_error: bool
    session_id: str | None = None


class Forks(list[S], Generic[S]):
    """The new sessions, as a list."""

    skipped: list[Loss]
    """What could not be copied to the forks, such as child processes."""

    @property
    def sessions(self) -> list[S]:
        return list(self)
