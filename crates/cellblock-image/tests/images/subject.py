"""A process under test: runs each line of JSON from the test as a cell, and takes checkpoints."""

import ctypes
import json
import os
import socket
import sys
import traceback
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import native

if sys.argv[2] == "loader":
    native.load_image(0)

os.closerange(3, 1024)
control = socket.socket(fileno=os.dup(0))
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
namespace = {"ctypes": ctypes, "os": os, "Path": Path, "libc": ctypes.CDLL(None)}
while True:
    line, descriptors, _, _ = socket.recv_fds(control, 1 << 16, 1)
    if not line:
        os._exit(0)
    try:
        if descriptors:
            result = native.take_checkpoint(
                descriptors[0], -1, (control.fileno(), 1, 2), [], [], []
            )
            result = [each.kind for each in result or () if each.kind != "shared_memory"]
        else:
            *statements, expression = json.loads(line).strip().splitlines()
            exec("\n".join(statements), namespace)
            result = eval(expression, namespace)
    except BaseException:
        result = traceback.format_exc()
    control.sendall(json.dumps(repr(result)).encode() + b"\n")
