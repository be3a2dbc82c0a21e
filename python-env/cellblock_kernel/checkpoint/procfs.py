"""Reads entries in /proc."""

import contextlib
import os
from typing import NamedTuple

# Indexes into the result of `read_status_fields`; see proc_pid_stat(5).
STATE, START_TIME, EXIT_STATUS = 0, 19, 49


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    path: str


def read_file(path: str) -> bytes:
    """A short file's content. Empty if its process has exited, or Linux does not offer it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 8192)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def read_status_fields(pid: int) -> list[bytes]:
    """The fields that follow the name in a process's `stat`. Empty if it has been reaped."""
    return read_file(f"/proc/{pid}/task/{pid}/stat").rpartition(b")")[2].split()


def list_numbers(directory: str) -> set[int]:
    return set(map(int, os.listdir(directory)))


def list_descriptor_paths() -> dict[int, str]:
    paths = {}
    for descriptor in list_numbers("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # Closed since the listing.
            paths[descriptor] = os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(
                " (deleted)"
            )
    return paths


def list_mappings(containing: bytes) -> list[Mapping]:
    """This process's mappings whose line in `maps` contains the given text."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [os.fsdecode(line) for line in maps if containing in line]
    mappings = []
    for line in lines:
        addresses, permissions, _, _, _, *path = line.rstrip("\n").split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        mappings.append(Mapping(start, end, permissions, "".join(path)))
    return mappings


def list_shared_mappings() -> list[Mapping]:
    return [mapping for mapping in list_mappings(b"-s ") if mapping.permissions.endswith("s")]
