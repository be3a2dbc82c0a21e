"""The SDK's public names are stable, and its modules have no import cycle."""

import ast
import graphlib
import inspect
from pathlib import Path

import cellblock

PUBLIC_NAMES = """
    APIError AsyncClient AsyncSession AtCapacityError CellError CellOptions CellblockError Client
    Command CommandOptions ConflictError ConnectionOptions Event ExecutionError ExpiredError
    FileChange FileInfo ForbiddenError Forks Installation InvalidRequestError KernelInfo Limits
    Link LocalServerError Loss NotFoundError Notice Output Package QuotaExceededError Result
    Session SessionInfo Settings Snapshot Token TooLargeError ToolAnswer ToolImage TransportError
    UnauthorizedError UnavailableError Undone Usage Variable execute
"""
SESSION_MEMBERS = """
    add_kernel cancel close connect create_link create_token delete delete_file detach download
    download_workspace events execute follow follow_command fork get_command get_variable
    hibernate id info install interrupt kill_command list_commands list_executions list_files
    list_kernels list_variables notebook read_file remove_kernel resize_terminal restart result
    run_command signal_command snapshot start_command stream submit undo update upload
    upload_folder url write_file write_files write_stdin
"""
CLIENT_MEMBERS = """
    call_tool close connect create_session delete_session delete_snapshot execute get_snapshot
    health list_sessions list_snapshots list_tools metrics request url
"""


def list_public_names(value):
    return sorted(name for name in dir(value) if not name.startswith("_"))


def find_package_imports(path):
    """Returns the sibling modules that `path` imports, in any scope or under `TYPE_CHECKING`."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            modules |= {node.module} if node.module else {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom | ast.Import):
            assert "cellblock" not in ast.unparse(node), f"{path.name}: expected a relative import"
    return modules


def test_public_names_are_stable():
    assert sorted(cellblock.__all__) == list_public_names(cellblock) == PUBLIC_NAMES.split()
    for session_class in (cellblock.Session, cellblock.AsyncSession):
        assert list_public_names(session_class) == SESSION_MEMBERS.split()
    for client_class in (cellblock.Client, cellblock.AsyncClient):
        assert list_public_names(client_class) == CLIENT_MEMBERS.split()
    for method in (cellblock.Session.list_files, cellblock.Result.save_images):
        assert list(inspect.signature(method).parameters) == ["self", "folder"]


def test_modules_have_no_import_cycle():
    paths = Path(cellblock.__file__).parent.glob("*.py")
    graph = {path.stem: find_package_imports(path) for path in paths}
    # `_handle` imports `_local` inside a function.
    assert "_local" in graph["_handle"]
    # `static_order` raises `CycleError`, which lists the modules in the cycle.
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)
