"""Closes the SQLite connections whose view of a database can no longer be trusted.

A connection whose files are unchanged simply continues. So does one between transactions, which
checks the file before each use. One in WAL mode or in a transaction relied on its locks to keep the
files from changing: writing through it now could undo rows that were committed since. It must also
be closed, because SQLite shares lock state between all of a process's connections to one file.
"""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..losses import Loss
from . import procfs
from .holders import Holders
from .memory import MAP_FIXED, map_pages
from .native import Difference

_HEADER = b"SQLite format 3\0"
_SIDE_FILES = ("-journal", "-wal", "-shm")
_IN_WAL_MODE = "its SQLite database is in WAL mode; committed rows are safe, connect again"
_IN_TRANSACTION = "its open SQLite transaction was lost; committed rows are safe, connect again"

# Connections that only their own thread may close. Freeing one would close it unguarded.
_foreign_connections: dict[int, Any] = {}


def is_database(descriptor: int) -> bool:
    try:
        with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as file:
            return file.read(len(_HEADER)) == _HEADER
    except OSError:
        return False


def find_untrusted(differences: list[Difference]) -> dict[str, str]:
    """The path of each database that changed while a connection had it locked, with the reason."""
    databases: dict[str, str] = {}
    for kind, descriptor, path in differences:
        if not kind.endswith(("file_changed", "file_missing")):
            continue
        if path.endswith(("-wal", "-shm")):
            databases[path.rpartition("-")[0]] = _IN_WAL_MODE
        elif path.endswith("-journal"):
            databases[path.removesuffix("-journal")] = _IN_TRANSACTION
        elif kind == "locked_file_changed" and is_database(descriptor):
            databases.setdefault(path, _IN_TRANSACTION)
    return databases


def list_files(databases: dict[str, str]) -> set[str]:
    return {path + suffix for path in databases for suffix in ("", *_SIDE_FILES)}


def close_connections(databases: dict[str, str], holders: Holders) -> list[Loss]:
    if not databases:
        return []
    # Closing a connection writes to its files, so it must not reach them.
    detach_descriptors(list_files(databases))
    _detach_indexes(list_files(databases))
    held: dict[str, list[Any]] = {path: [] for path in databases}
    losses = []
    with _preserve_journals(databases):
        for connection in holders.find_instances("sqlite3", "Connection"):
            sqlite3 = sys.modules["sqlite3"]
            try:
                listing = sqlite3.Cursor(connection).execute("PRAGMA database_list").fetchall()
            except sqlite3.ProgrammingError:  # Closed already, or another thread's.
                _foreign_connections[id(connection)] = connection
                continue
            except sqlite3.Error:  # It read a placeholder.
                listing = [(0, "", path) for path in databases]
            if affected := databases.keys() & {os.fsdecode(row[2]) for row in listing}:
                for path in affected:
                    held[path].append(connection)
                _close_connection(connection, holders)
        holders.forget_instances()  # It refers to the connections' statements.
    for path, reason in databases.items():
        losses += holders.create_losses(held[path], path, reason)
    return losses


def detach_descriptors(paths: set[str]) -> None:
    """Replaces each descriptor of these files with a placeholder, which also releases its locks."""
    placeholder = os.open(os.devnull, os.O_PATH)
    for descriptor, path in procfs.list_descriptor_paths().items():
        if path in paths:
            os.dup2(placeholder, descriptor, inheritable=False)
    os.close(placeholder)


def _close_connection(connection: Any, holders: Holders) -> None:
    # SQLite defers closing a connection until its last statement is finished.
    for cursor in holders.find_instances("sqlite3", "Cursor"):
        if cursor.connection is connection:
            cursor.close()
    connection.close()


def _detach_indexes(paths: set[str]) -> None:
    """Gives this process a private copy of each WAL index, which other processes may be using."""
    for mapping in procfs.list_shared_mappings():
        if mapping.path in paths:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
            size = mapping.end - mapping.start
            map_pages(mapping.start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags)


@contextlib.contextmanager
def _preserve_journals(databases: dict[str, str]) -> Iterator[None]:
    """Closing deletes the journal by name, but it is needed to undo a half-done write."""
    journals = [f"{path}-journal" for path in databases if os.path.exists(f"{path}-journal")]
    for journal in journals:
        os.link(journal, f"{journal}.{os.getpid()}")
    try:
        yield
    finally:
        for journal in journals:
            with contextlib.suppress(FileExistsError):
                os.link(f"{journal}.{os.getpid()}", journal)
            os.unlink(f"{journal}.{os.getpid()}")
