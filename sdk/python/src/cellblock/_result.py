"""An execution's result, and the events that precede it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from ._errors import ExecutionError
from ._model import Model
from ._options import LocalPath
from ._outputs import IMAGE_SUFFIXES, CellError, FileChange, Output
from ._rendering import render_html, render_text
from ._responses import Command, Notice, Variables


@dataclass
class Result(Model):
    """An execution's result, successful or not: see `ok` and `raise_for_status`."""

    id: str
    kernel_id: str
    execution_count: int | None
    started_at: datetime | None
    duration_ms: float
    status: Literal[
        "queued", "running", "ok", "error", "timeout", "interrupted", "out_of_memory", "crashed"
    ]
    variables: Variables
    """The state of the session's variables after the cell."""
    error: CellError | None
    files: list[FileChange]
    truncated: bool
    notices: list[Notice]
    metadata: dict[str, Any]
    stdout: str = ""
    stderr: str = ""
    results: list[Output] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """With `format="notebook"`, the outputs in order, as nbformat has them."""
    code: str | None = None
    """Set when an execution is fetched or listed."""
    file_contents: dict[str, bytes] = field(default_factory=dict, repr=False)
    """With `return_files=True`, the files that a one-shot cell wrote."""

    def __post_init__(self) -> None:
        for index, item in enumerate(self.outputs):
            self.stdout += item["text"] if item.get("name") == "stdout" else ""
            self.stderr += item["text"] if item.get("name") == "stderr" else ""
            self.results += [
                Output.from_json({"output": index, "type": mime_type, "data": data})
                for mime_type, data in item.get("data", {}).items()
            ]

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def raise_for_status(self) -> Self:
        """Raises `ExecutionError` unless the cell succeeded."""
        if self.ok:
            return self
        if self.error is None:
            raise ExecutionError(f"the cell's status is {self.status}, expected ok", self)
        error = ExecutionError(str(self.error), self)
        error.add_note("\n".join(self.error.traceback))
        raise error

    @property
    def text(self) -> str:
        """Compact text for a model: the output, any error, the files and the notices."""
        return str(self.raw["text"]) if "text" in self.raw else render_text(self)

    @property
    def images(self) -> list[Output]:
        """One image for each displayed object that has any."""
        images: dict[int, Output] = {}
        for entry in self.results:
            if entry.type in IMAGE_SUFFIXES:
                images.setdefault(entry.output, entry)
        return list(images.values())

    def save_images(self, folder: LocalPath = ".") -> list[Path]:
        """Writes the images to the directory `folder`, with file names unique to the execution."""
        os.makedirs(folder, exist_ok=True)
        return [
            image.save(Path(folder, f"{self.id[:12]}-{index}{IMAGE_SUFFIXES[image.type]}"))
            for index, image in enumerate(self.images, 1)
        ]

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return render_html(self)


@dataclass
class Event:
    """A server-sent event. `data` is its JSON payload."""

    name: str
    """For a cell: `started`, `stdout`, `stderr`, `display`, `update`, `clear`, `error`, `gap`
    (the reader fell behind and missed events) and, last, `result`."""
    data: dict[str, Any]
    id: int | None = None

    @property
    def text(self) -> str:
        """The text of a `stdout` or `stderr` event, or an empty string for other events."""
        return str(self.data["text"]) if self.name in ("stdout", "stderr") else ""

    @property
    def result(self) -> Result:
        """The result that a cell's `result` event carries."""
        return Result.from_json(self._get_result_data())

    @property
    def command(self) -> Command:
        """The finished command that a command's `result` event carries."""
        return Command.from_json(self._get_result_data())

    def _get_result_data(self) -> dict[str, Any]:
        if self.name != "result":
            raise ValueError(f"expected a result event, got a {self.name} event")
        return self.data
