"""Pickle snapshots: a session's variables and interpreter state in one file.

They are the fallback for a process image that cannot be resumed.

Format, version 1. Integers are little-endian, and every later release reads this version.

| part | content |
|---|---|
| header | the 16 bytes `CELLBLOCK-STATE\\n`, then the version in 4 bytes |
| records | pickles of protocol 5, each of a list `[name, value]` |
| buffers | the pickles' out-of-band buffers, each at a multiple of 4,096 bytes |
| index | a JSON object |
| footer | the index's offset in 8 bytes, then the header's first 16 bytes again |

| key of the index | value |
|---|---|
| `records` | `[kind, name, offset]` for each record; bytes outside every record are ignored |
| `buffers` | `[offset, length]` for each buffer, in the order in which the records use them |
| `losses` | `[name, reason, outcome]` for each object that was omitted or altered |
| `process` | `path` (front, back), `folder`, `home`, `environment` (null unsets), `submodules` |
| `shell` | `execution_count`, and `sources` as `[file name, cell number, text]` |

The records share one pickle memo, which makes them one object graph, so they are loaded in order.
Their kinds are `namespace` (first: it puts the user namespace in the memo), `variable` and
`setting` (`random`, `numpy.random`, `matplotlib` or `pandas`). Readers ignore other kinds and keys.

Besides the libraries' own reducers and cloudpickle's for classes, the pickles call functions in
the module `cellblock_kernel.snapshot.rebuild`. That name and those signatures are part of the
format, wherever the code may move.

Imported modules are saved by name, without their state. Functions are saved as bytecode, so under
another minor version of Python they and the objects that refer to them are reported as lost.
"""

from ..losses import Loss
from .layout import SnapshotError
from .reading import read
from .writing import write

__all__ = ["Loss", "SnapshotError", "read", "write"]
