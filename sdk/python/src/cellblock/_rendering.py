"""Renders a result as text for a model, and as HTML for a notebook."""

from __future__ import annotations

import base64
import html
import itertools
import json
import re
from typing import Protocol

from ._outputs import IMAGE_SUFFIXES, CellError, FileChange, Output
from ._responses import Notice

MAX_OUTPUT_LENGTH = 16_000
MAX_ERROR_LENGTH = 4_000
MAX_LISTED_FILES = 20

# A notebook's outputs can call its own server, and a cell is untrusted. A cell's HTML therefore
# goes in a sandboxed iframe that runs no script and loads no resource.
FRAME_TEMPLATE = (
    '<iframe sandbox srcdoc="{}" '
    'style="width:100%;height:{}em;border:0;background:white;resize:vertical"></iframe>'
)
FRAME_HEAD = (
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    "<style>body{font:13px sans-serif}table{border:0;border-collapse:collapse}"
    "td,th{border:0;padding:.4em .7em;text-align:right}"
    "tr:nth-child(even){background:#f4f4f4}</style>"
)


class Renderable(Protocol):
    """The fields of `Result` that rendering reads."""

    @property
    def status(self) -> str: ...

    stdout: str
    stderr: str
    results: list[Output]
    error: CellError | None
    files: list[FileChange]
    notices: list[Notice]


def render_text(result: Renderable) -> str:
    parts = [result.stdout, result.stderr, *map(_render_display_text, _group_displays(result))]
    error = "" if result.error is None else _summarize_error(result.error)
    output = _truncate_middle(_join_lines(parts), MAX_OUTPUT_LENGTH)
    return _join_lines([output, _truncate_middle(error, MAX_ERROR_LENGTH), _render_footer(result)])


def render_html(result: Renderable) -> str:
    parts = [_render_preformatted(result.stdout), _render_preformatted(result.stderr)]
    parts += map(_render_display_html, _group_displays(result))
    if result.error is not None:
        parts.append(_render_preformatted(_join_lines(result.error.traceback) or str(result.error)))
    parts.append(_render_preformatted(_render_footer(result)))
    return "".join(parts) or _render_preformatted(f"[{result.status}]")


def _group_displays(result: Renderable) -> list[dict[str, Output]]:
    groups = itertools.groupby(result.results, lambda entry: entry.output)
    return [{entry.type: entry for entry in entries} for _, entries in groups]


def _render_display_text(display: dict[str, Output]) -> str:
    texts = [
        display[mime_type].data
        for mime_type in ("text/markdown", "text/plain")
        if mime_type in display
    ]
    rich_types = [mime_type for mime_type in display if mime_type != "text/plain"]
    # A default repr, such as `<Figure size 640x480 with 1 Axes>`, is not informative.
    if texts and not (rich_types and re.fullmatch(r"<.*>", str(texts[0]))):
        return str(texts[0])
    if "application/json" in display:
        return json.dumps(display["application/json"].data, ensure_ascii=False)
    return f"[{rich_types[0]}]"


def _render_display_html(display: dict[str, Output]) -> str:
    for mime_type in IMAGE_SUFFIXES:
        if mime_type in display:
            encoded = base64.b64encode(display[mime_type].content).decode()
            return f'<img src="data:{mime_type};base64,{encoded}" style="max-width:100%">'
    if "text/html" in display:
        page = str(display["text/html"].data)
        height = min(2 * max(page.count("<tr"), 3) + 4, 40)
        return FRAME_TEMPLATE.format(html.escape(FRAME_HEAD + page), height)
    return _render_preformatted(_render_display_text(display))


def _summarize_error(error: CellError) -> str:
    """Returns the traceback's frames in cell code, followed by the error message."""
    frames = [entry for entry in error.traceback if entry.lstrip().startswith("Cell In")]
    matches = re.findall(r"^ *(Cell In.*)|^-*> *\d+ (.*)", "\n".join(frames), re.MULTILINE)
    lines = [location or f"    {line.strip()}" for location, line in matches]
    return _join_lines([*lines, str(error)])


def _render_footer(result: Renderable) -> str:
    files = [f"{file.path} ({file.change})" for file in result.files[:MAX_LISTED_FILES]]
    if len(result.files) > MAX_LISTED_FILES:
        files.append(f"and {len(result.files) - MAX_LISTED_FILES} more")
    notices = [f"[{notice.code}] {notice.message}" for notice in result.notices]
    return _join_lines([f"[files] {', '.join(files)}" if files else "", *notices])


def _join_lines(parts: list[str]) -> str:
    return "\n".join(part.rstrip("\n") for part in parts if part)


def _truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[:half]}\n[... {len(text) - max_length} characters left out ...]\n{text[-half:]}"


def _render_preformatted(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>" if text else ""
