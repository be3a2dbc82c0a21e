"""Runs the command of a `!` line."""

import codecs
import os
import selectors
import subprocess
import sys
from typing import Any

from . import streams

_READ_BYTES = 2**16
_EXIT_POLL_SECONDS = 0.05


def run_shell_command(command: str) -> int:
    """Returns the exit code. The command has no terminal, and its standard input is empty."""
    argv = ["bash", "-c", command]
    if sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__:
        streams.flush()
        return subprocess.run(argv, stdin=subprocess.DEVNULL).returncode
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as process:
        try:
            _forward_output(process)
        except BaseException:
            process.kill()
            raise
    return process.returncode


def _forward_output(process: Any) -> None:
    """Copies output to the replaced `sys.stdout` and `sys.stderr` as it arrives."""
    with selectors.PollSelector() as selector:
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            selector.register(pipe, selectors.EVENT_READ, (stream, decoder))
        while selector.get_map():
            has_exited = process.poll() is not None
            events = selector.select(0 if has_exited else _EXIT_POLL_SECONDS)
            if has_exited and not events:
                return  # A background process still has the pipes open.
            for key, _ in events:
                stream, decoder = key.data
                data = os.read(key.fd, _READ_BYTES)
                if not data:
                    selector.unregister(key.fileobj)
                if stream is not None and (text := decoder.decode(data, final=not data)):
                    stream.write(text)
                    stream.flush()
