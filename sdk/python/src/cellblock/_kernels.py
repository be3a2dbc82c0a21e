"""Session methods for kernels, variables and packages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from ._errors import build_api_error
from ._handle import SessionHandle
from ._modes import invoke_callback, operation
from ._paths import quote_segment
from ._responses import Installation, KernelInfo, Undone, Variable
from ._streams import EventStream


class Kernels(SessionHandle):
    """Without `kernel_id`, a method acts on the kernel that the session was created with."""

    @operation
    async def interrupt(self, *, kernel_id: str | None = None) -> None:
        """Interrupts the running cell, if there is one. Queued cells still run."""
        await self._call("POST", "/interrupt", query={"kernel_id": kernel_id})

    @operation
    async def restart(self, *, kernel_id: str | None = None) -> None:
        """Cancels every cell and clears the variables. Files and packages stay."""
        await self._call("POST", "/restart", query={"kernel_id": kernel_id}, no_read_timeout=True)

    @operation
    async def undo(
        self, execution_id: str | None = None, *, kernel_id: str | None = None
    ) -> Undone:
        """Rolls the variables back to their state before the last cell. Files are unchanged.

        With `execution_id`, raises `ConflictError` unless that is the last cell.
        """
        body, query = {"execution_id": execution_id}, {"kernel_id": kernel_id}
        response = await self._call("POST", "/undo", body=body, query=query, no_read_timeout=True)
        return Undone.from_json(response)

    @operation
    async def list_variables(self, *, kernel_id: str | None = None) -> list[Variable]:
        response = await self._call("GET", "/variables", query={"kernel_id": kernel_id})
        return [Variable.from_json(entry) for entry in response["variables"]]

    @operation
    async def get_variable(
        self, name: str, *, offset: int = 0, limit: int = 100, kernel_id: str | None = None
    ) -> Variable:
        """Describes a variable. A table comes with its schema and a page of its rows."""
        query = {"offset": offset, "limit": limit, "kernel_id": kernel_id}
        response = await self._call("GET", f"/variables/{quote_segment(name)}", query=query)
        return Variable.from_json(response)

    @operation
    async def notebook(self, *, kernel_id: str | None = None) -> dict[str, Any]:
        """Returns the history and its outputs as the JSON of an `.ipynb` file."""
        return dict(await self._call("GET", "/notebook", query={"kernel_id": kernel_id}))

    @operation
    async def install(
        self,
        *packages: str | Iterable[str],
        timeout_s: float | None = None,
        on_log: Callable[[str], object] | None = None,
    ) -> Installation:
        """Installs requirements, such as `"jieba"` or `"numpy==2.2.*"`, in this session only.

        A failed installation is returned, not raised: see `ok` and `raise_for_status`.
        """
        names = [name for item in packages for name in ([item] if isinstance(item, str) else item)]
        path = await self._build_path("/packages")
        body = {"packages": names, "timeout_s": timeout_s}
        stream = EventStream(
            self._transport, "POST", path, body=body, final_events=("result", "error")
        )
        async with contextlib.aclosing(stream.events()) as events:
            async for event in events:
                if event.text:
                    await invoke_callback(on_log, event.text)
        if event.name == "error":
            raise build_api_error(event.data["error"])
        return Installation.from_json(event.data)

    @operation
    async def list_kernels(self) -> list[KernelInfo]:
        response = await self._call("GET", "/kernels")
        return [KernelInfo.from_json(entry) for entry in response["kernels"]]

    @operation
    async def add_kernel(self, kernel: str | None = None, *, cwd: str | None = None) -> KernelInfo:
        """Starts another kernel in the same jail, with separate variables."""
        body = {"kernel": kernel, "cwd": cwd}
        return KernelInfo.from_json(await self._call("POST", "/kernels", body=body))

    @operation
    async def remove_kernel(self, kernel_id: str) -> None:
        await self._call("DELETE", f"/kernels/{quote_segment(kernel_id)}", is_deletion=True)
