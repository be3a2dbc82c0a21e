"""Encodes names and file paths as URL path segments."""

from urllib.parse import quote


def quote_segment(name: str) -> str:
    """Percent-encodes `name`, and rejects the values that URL normalization would remove.

    For example, `DELETE .../files/..` would otherwise delete the session.
    """
    if name in ("", ".", ".."):
        raise ValueError(f"{name!r} is not a valid name, ID or path component")
    return quote(name, safe="")


def build_file_route(path: str) -> str:
    """Returns a file's route. A leading slash is sent as `%2F`, for the server to resolve."""
    names = [name for name in path.split("/") if name not in ("", ".")] or [path]
    return "/files/" + "%2F" * path.startswith("/") + "/".join(map(quote_segment, names))
