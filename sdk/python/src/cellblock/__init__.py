"""The client for Cellblock: stateful, jailed Jupyter kernels.

```python
with cellblock.Session() as session:
    print(session.execute("1 + 1").text)
```
"""

from ._client import AsyncClient, Client, execute
from ._errors import (
    APIError,
    AtCapacityError,
    CellblockError,
    ConflictError,
    ExecutionError,
    ExpiredError,
    ForbiddenError,
    InvalidRequestError,
    LocalServerError,
    NotFoundError,
    QuotaExceededError,
    TooLargeError,
    TransportError,
    UnauthorizedError,
    UnavailableError,
)
from ._options import CellOptions, CommandOptions, ConnectionOptions, Settings
from ._outputs import CellError, FileChange, Output
from ._responses import (
    Command,
    FileInfo,
    Forks,
    Installation,
    KernelInfo,
    Limits,
    Link,
    Loss,
    Notice,
    Package,
    SessionInfo,
    Snapshot,
    Token,
    ToolAnswer,
    ToolImage,
    Undone,
    Usage,
    Variable,
)
from ._result import Event, Result
from ._session import AsyncSession, Session

__version__ = "0.1.0"

__all__ = [
    "APIError",
    "AsyncClient",
    "AsyncSession",
    "AtCapacityError",
    "CellError",
    "CellOptions",
    "CellblockError",
    "Client",
    "Command",
    "CommandOptions",
    "ConflictError",
    "ConnectionOptions",
    "Event",
    "ExecutionError",
    "ExpiredError",
    "FileChange",
    "FileInfo",
    "ForbiddenError",
    "Forks",
    "Installation",
    "InvalidRequestError",
    "KernelInfo",
    "Limits",
    "Link",
    "LocalServerError",
    "Loss",
    "NotFoundError",
    "Notice",
    "Output",
    "Package",
    "QuotaExceededError",
    "Result",
    "Session",
    "SessionInfo",
    "Settings",
    "Snapshot",
    "Token",
    "TooLargeError",
    "ToolAnswer",
    "ToolImage",
    "TransportError",
    "UnauthorizedError",
    "UnavailableError",
    "Undone",
    "Usage",
    "Variable",
    "execute",
]
