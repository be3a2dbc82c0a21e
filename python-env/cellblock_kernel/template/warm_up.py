"""Exercises the preloaded libraries in the template, so that sessions share their lazy state."""

import io
import sys
from typing import Any

from ..patches.matplotlib import fonts


def warm_up_libraries(shell: Any) -> None:
    frame = _warm_up_pandas(shell) if "pandas" in sys.modules else None
    if "matplotlib.pyplot" in sys.modules:
        _warm_up_matplotlib(shell, frame)
        fonts.close_font_files()


def _warm_up_pandas(shell: Any) -> Any:
    import pandas

    text = "day,kind,count,share\n2020-01-01,a,3,0.5\n2020-01-02,b,-1,\n"
    frame = pandas.read_csv(io.StringIO(text), parse_dates=["day"])
    for result in (frame, frame.describe(), frame.groupby("kind")["count"].sum()):
        shell.display_formatter.format(result)
    return frame


def _warm_up_matplotlib(shell: Any, frame: Any) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots()
    if frame is None:
        axes.plot([3, -1])
    else:
        frame[["count"]].plot(ax=axes)
    axes.set_title("月 $10^2$")
    shell.display_formatter.format(figure)
    pyplot.close(figure)
    # Empties the inline backend's queue. No figure is open, so nothing is displayed.
    sys.modules["matplotlib_inline.backend_inline"].flush_figures()
