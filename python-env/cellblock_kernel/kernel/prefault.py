"""Takes the copy-on-write page faults that follow a checkpoint while the kernel is idle.

After a fork, the first write to each page faults. A trivial cell writes to over a thousand pages,
which takes longer than the cell itself. So the kernel runs a cell with no effects and no output.
"""

import collections
import linecache
from typing import Any

_CODE = "0+0"


class _NullChannel:
    def send_multipart(self, frames: list[bytes]) -> None:
        pass


def prefault_pages(kernel: Any) -> None:
    shell, parent = kernel.shell, kernel.get_parent("shell")
    if shell.ast_transformers or shell.input_transformers_post or shell.logger.log_active:
        return  # The user's transformers or log would observe the cell.
    request = {
        "header": kernel.session.msg_header("execute_request"),
        "msg_type": "execute_request",
        "metadata": {},
        "content": {"code": _CODE, "silent": True, "stop_on_error": False},
    }
    null_channel = _NullChannel()
    overrides: tuple[tuple[Any, str, Any], ...] = (
        (kernel, "shell_stream", null_channel),
        (kernel, "iopub_socket", null_channel),
        (kernel, "finish_metadata", lambda *_: {}),
        (shell.events, "callbacks", collections.defaultdict(list)),
        (shell, "last_execution_result", None),
        (shell, "last_execution_succeeded", True),
    )
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in overrides]
    for owner, name, value in overrides:
        setattr(owner, name, value)
    try:
        kernel.handle_request(request)
        shell.display_formatter.formatters["text/plain"](0)
    finally:
        for owner, name, value in originals:
            setattr(owner, name, value)
        kernel.set_parent([], parent)
    name = shell.compile.get_code_name(_CODE, f"{_CODE}\n", shell.execution_count)
    linecache.cache.pop(name, None)
    shell.compile._filename_map.pop(name, None)
