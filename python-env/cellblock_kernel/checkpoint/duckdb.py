"""Attaches a DuckDB database again if its files have changed since the checkpoint.

DuckDB assumes that nothing else writes to its files. A thawed instance would not see what a failed
cell committed, and would append conflicting entries to the write-ahead log.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..losses import Loss
from . import databases, procfs
from .holders import Holders
from .native import Difference

_LOG_SUFFIX = ".wal"
_TEMPORARY_DATABASE = "cellblock_temporary"
_REOPENED_REASON = "{path} was opened again; it has every committed change, and no other"


class ChangedDatabases:
    def __init__(self, differences: list[Difference], holders: Holders) -> None:
        self._differences = differences
        self._holders = holders
        self.reopened_paths: set[str] = set()

    def reattach(self) -> list[Loss]:
        if "duckdb" not in sys.modules or not (paths := self._list_changed_paths()):
            return []
        connections = self._holders.find_reachable_instances("duckdb", "DuckDBPyConnection")
        owners: dict[str, list[Any]] = {}
        for connection in [*connections, sys.modules["duckdb"].default_connection()]:
            for name, path, is_read_only in _list_databases(connection):
                if path in paths and not is_read_only:
                    if path not in owners:
                        _reattach_database(connection, name, path)
                        self.reopened_paths |= {path, path + _LOG_SUFFIX}
                    owners.setdefault(path, []).append(connection)
        losses = []
        for path, held in owners.items():
            reason = _REOPENED_REASON.format(path=path)
            losses += self._holders.create_losses(held, path, reason, "changed")
        return losses

    def _list_changed_paths(self) -> set[str]:
        """The files that have changed, or whose log has changed or exists without being open."""
        open_paths = set(procfs.list_descriptor_paths().values())
        paths = {
            each.path.removesuffix(_LOG_SUFFIX)
            for each in self._differences
            if each.kind.endswith(("file_changed", "file_missing"))
        }
        logs = {path + _LOG_SUFFIX for path in open_paths} - open_paths
        return paths | {log.removesuffix(_LOG_SUFFIX) for log in logs if os.path.exists(log)}


def _list_databases(connection: Any) -> list[tuple[str, str, bool]]:
    """The name, the path and the read-only flag of each database file. Empty if it is unusable."""
    query = "SELECT database_name, path, readonly FROM duckdb_databases() WHERE path IS NOT NULL"
    try:
        with connection.cursor() as cursor:
            rows = cursor.execute(query).fetchall()
    except sys.modules["duckdb"].Error:
        return []
    return [(name, os.path.realpath(path), is_read_only) for name, path, is_read_only in rows]


def _reattach_database(connection: Any, name: str, path: str) -> None:
    with contextlib.suppress(sys.modules["duckdb"].Error):  # No transaction is active.
        connection.rollback()
    identifier, literal = '"' + name.replace('"', '""') + '"', "'" + path.replace("'", "''") + "'"
    with connection.cursor() as cursor:
        # A connection cannot detach its default database.
        cursor.execute(f"ATTACH ':memory:' AS {_TEMPORARY_DATABASE}; USE {_TEMPORARY_DATABASE}")
        # Detaching writes the instance's state to its files, so it must not reach them.
        cursor.execute("PRAGMA disable_checkpoint_on_shutdown")
        databases.detach_descriptors({path, path + _LOG_SUFFIX})
        with _hide_file(path + _LOG_SUFFIX):
            cursor.execute(f"DETACH {identifier}")
        cursor.execute("PRAGMA enable_checkpoint_on_shutdown")
        cursor.execute(f"ATTACH {literal} AS {identifier}; USE {identifier}")
        cursor.execute(f"DETACH {_TEMPORARY_DATABASE}")


@contextlib.contextmanager
def _hide_file(path: str) -> Iterator[None]:
    """Renames the file for the duration of the block, and discards any that the block creates."""
    hidden_path = f"{path}.{os.getpid()}"
    with contextlib.suppress(FileNotFoundError):
        os.rename(path, hidden_path)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with contextlib.suppress(FileNotFoundError):
            os.rename(hidden_path, path)
