"""Saves in-memory SQLite databases."""

import contextlib
import pickle
import sys
from typing import Any

from . import rebuild

_ATTRIBUTES = ("isolation_level", "row_factory", "text_factory")
_EXTENSION_QUERIES = ("PRAGMA function_list", "PRAGMA collation_list")


def reduce_connection(connection: Any, caveats: list[str]) -> Any:
    sqlite3 = sys.modules["sqlite3"]
    databases = _run_query(connection, "PRAGMA database_list")
    if any(path for _, _, path in databases):
        raise pickle.PicklingError("it is a connection to a database file; connect again")
    if type(connection) is not sqlite3.Connection:
        raise pickle.PicklingError("it is an instance of a subclass of sqlite3.Connection")
    if any(index > 1 for index, _, _ in databases) or (
        len(databases) > 1 and _run_query(connection, "SELECT 1 FROM sqlite_temp_master")
    ):
        caveats.append("its temporary tables and attached databases were not saved")
    if connection.in_transaction:
        caveats.append("the changes of its open transaction were saved as committed")
    with contextlib.closing(sqlite3.connect(":memory:")) as reference:
        reference.text_factory = connection.text_factory
        if any(
            set(_run_query(connection, query)) - set(_run_query(reference, query))
            for query in _EXTENSION_QUERIES
        ):
            caveats.append("the SQL functions and collations added to it were not saved")

    content = connection.serialize() if _run_query(connection, "PRAGMA page_count")[0][0] else b""
    foreign_keys = _run_query(connection, "PRAGMA foreign_keys")[0][0]
    attributes = {name: getattr(connection, name) for name in _ATTRIBUTES}
    return rebuild.memory_database, (content, foreign_keys, attributes)


def _run_query(connection: Any, statement: str) -> list[Any]:
    # A cursor that is constructed directly ignores the connection's row factory.
    return list(sys.modules["sqlite3"].Cursor(connection).execute(statement))
