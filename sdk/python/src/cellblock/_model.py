"""Decodes the API's JSON into dataclasses, using their type annotations."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable
from datetime import datetime
from typing import Any, Self

Decoder = Callable[[Any], Any]
_FIELD_DECODERS: dict[type, list[tuple[str, Decoder | None]]] = {}


class Model:
    """A response with the API's field names. `response["name"]` indexes the raw JSON."""

    raw: dict[str, Any]
    """The JSON as received, including fields that this version does not know."""

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> Self:
        values = {
            name: raw[name] if decode is None or raw[name] is None else decode(raw[name])
            for name, decode in _get_field_decoders(cls)
            if name in raw
        }
        model = cls(**values)
        object.__setattr__(model, "raw", raw)
        return model

    def __getitem__(self, name: str) -> Any:
        return self.raw[name]


def _get_field_decoders(model: Any) -> list[tuple[str, Decoder | None]]:
    if model not in _FIELD_DECODERS:
        hints = typing.get_type_hints(model)
        _FIELD_DECODERS[model] = [
            (name, _create_decoder(hints[name])) for name in model.__dataclass_fields__
        ]
    return _FIELD_DECODERS[model]


def _create_decoder(hint: Any) -> Decoder | None:
    """Returns the decoder for the type `hint`, or None if the JSON value needs no conversion."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _create_decoder(arguments[0])
    if origin is list and (decode := _create_decoder(arguments[0])):
        return lambda entries: [decode(entry) for entry in entries]
    if hint is datetime:
        return datetime.fromisoformat
    return getattr(hint, "from_json", None)
