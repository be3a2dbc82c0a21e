"""Makes plotly display a figure as JSON. It changes public settings only; tested with 7.3.

The replaced renderers send megabytes of JavaScript, or block until a browser connects.
"""

from typing import Any

from .import_hooks import patch_on_import


def register_patches() -> None:
    # `plotly.io` imports this module on the first access to `plotly.io.renderers`.
    patch_on_import("plotly.io._renderers", _use_json_renderer)


def _use_json_renderer(module: Any) -> None:
    renderers = module.renderers
    replaced_classes = {"ExternalRenderer", "HtmlRenderer", "IFrameRenderer"}
    for name, renderer in list(renderers.items()):
        if any(base.__name__ in replaced_classes for base in type(renderer).__mro__):
            renderers[name] = renderers["plotly_mimetype"]
    renderers.default = "plotly_mimetype"
