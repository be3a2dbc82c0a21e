"""Saves polars data a chunk at a time.

polars' own reducer copies all data, and concatenates chunks on a thread pool, whose threads do not
exist in a forked child.
"""

import sys
from typing import Any

from . import rebuild
from .arrays import MIN_BUFFER_BYTES


def reduce_frame(frame: Any) -> Any:
    polars = sys.modules["polars"]
    if type(frame) is not polars.DataFrame or frame.width == 0:
        return NotImplemented
    return polars.DataFrame, (frame.get_columns(),)


def reduce_series(series: Any) -> Any:
    if type(series) is not sys.modules["polars"].Series:
        return NotImplemented
    chunks = [_convert_to_arrow(chunk) for chunk in series.get_chunks()]
    if len(chunks) == 1 and type(chunks[0]) is type(series):
        return NotImplemented
    return rebuild.polars_series, (series.name, chunks)


def _convert_to_arrow(chunk: Any) -> Any:
    """Converts `chunk` to a zero-copy Arrow array if it is large and its dtype round-trips."""
    polars, dtype = sys.modules["polars"], chunk.dtype
    simple_dtypes = (polars.Float32, polars.Float64, polars.String, polars.Date, polars.Datetime)
    is_simple = dtype in simple_dtypes or (dtype.is_integer() and "128" not in str(dtype))
    size = chunk.estimated_size()
    if not is_simple or size < MIN_BUFFER_BYTES or "pyarrow" not in sys.modules:
        return chunk
    array = chunk.to_arrow(compat_level=polars.CompatLevel.newest())
    # A slice would include its parent's whole buffer. A string view has a 16-byte header.
    return array if array.get_total_buffer_size() <= 2 * size + 16 * len(chunk) else chunk
