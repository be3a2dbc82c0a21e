"""Reseeds OpenSSL's generators, whose state every copy of a process would otherwise share.

OpenSSL detects a fork by a change of PID, and a thawed process keeps its PID.
"""

import contextlib
import ctypes
import os
import sys

from ..losses import Loss
from . import procfs

_SEED_BYTES = 48
# This package links its own copy of OpenSSL statically.
_CRYPTOGRAPHY_BINDINGS = "cryptography.hazmat.bindings._rust"


def reseed() -> list[Loss]:
    paths = {mapping.path for mapping in procfs.list_mappings(b"/libcrypto")}
    # This module's handle also finds the symbols of a library whose file has been replaced.
    paths.add(getattr(sys.modules.get("_hashlib"), "__file__", sys.executable))
    for path in paths:
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(None if path == sys.executable else path, mode=os.RTLD_NOLOAD)
            library.RAND_add(os.urandom(_SEED_BYTES), _SEED_BYTES, ctypes.c_double(_SEED_BYTES))
    if bindings := sys.modules.get(_CRYPTOGRAPHY_BINDINGS):
        bindings._openssl.lib.RAND_add(os.urandom(_SEED_BYTES), _SEED_BYTES, _SEED_BYTES)
    return []
