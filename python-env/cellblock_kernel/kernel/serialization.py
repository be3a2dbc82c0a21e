"""Serializes any value that a cell displays as JSON that the server accepts."""

import json
import math
from typing import Any

from jupyter_client.jsonutil import json_default

# The server kills a kernel that sends a message larger than 64 MiB.
_MAX_MESSAGE_BYTES = 60 * 2**20
_KEPT_CHARACTERS = 2**20

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=json_default).encode


def pack(value: Any) -> bytes:
    try:
        return _encode(value).encode()
    except (TypeError, ValueError):
        return _encode(_to_json_value(value)).encode()


def pack_content(content: dict[str, Any]) -> bytes:
    """Serializes a message's content, reduced to truncated text if it exceeds the size limit."""
    packed = pack(content)
    if len(packed) <= _MAX_MESSAGE_BYTES:
        return packed
    if "metadata" in content and isinstance(content.get("data"), dict):
        note = f"[This output took {len(packed):,} bytes; the limit is {_MAX_MESSAGE_BYTES:,}.]"
        text = content["data"].get("text/plain")
        content = {**content, "data": {"text/plain": f"{text}\n{note}"}}
    return pack(_truncate_strings(content))


def _to_json_value(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    try:
        return _to_json_value(json_default(value))
    except TypeError:
        return repr(value)


def _truncate_strings(value: Any) -> Any:
    if isinstance(value, str) and len(value) > 2 * _KEPT_CHARACTERS:
        omitted = len(value) - 2 * _KEPT_CHARACTERS
        head, tail = value[:_KEPT_CHARACTERS], value[-_KEPT_CHARACTERS:]
        return f"{head}\n[... {omitted:,} characters left out ...]\n{tail}"
    if isinstance(value, dict):
        return {key: _truncate_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_truncate_strings(item) for item in value]
    return value
