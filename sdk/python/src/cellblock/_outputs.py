"""The parts of a result: its error, file changes and displayed objects."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ._model import Model
from ._options import LocalPath

IMAGE_SUFFIXES = {
    "image/png": ".png",
    "image/jpeg": ".jpg",
    "image/gif": ".gif",
    "image/webp": ".webp",
    "image/svg+xml": ".svg",
}


@dataclass
class CellError(Model):
    name: str
    value: str
    traceback: list[str]

    def __str__(self) -> str:
        return f"{self.name}: {self.value}"


@dataclass
class FileChange(Model):
    path: str
    size: int
    change: Literal["created", "modified", "deleted"]


@dataclass
class Output(Model):
    """One MIME type of a displayed object."""

    output: int
    """The index of the displayed object, shared by all of its MIME types."""
    type: str
    data: Any
    """JSON for a JSON type, base64 for a binary one, and otherwise text."""
    metadata: Any = None

    @property
    def content(self) -> bytes:
        """The image's file content."""
        if self.type not in IMAGE_SUFFIXES:
            raise ValueError(f"{self.type} is not an image")
        if self.type == "image/svg+xml":
            return str(self.data).encode()
        return base64.b64decode(self.data)

    def save(self, path: LocalPath) -> Path:
        """Writes an image to a file."""
        Path(path).write_bytes(self.content)
        return Path(path)

    def __repr__(self) -> str:
        return f"Output(output={self.output}, type={self.type!r}, data={self.data!r:.200})"
