"""Compares the relay with the real uv and pip, given the same settings and loopback indexes."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from analysis.package_index import PackageIndex, build_wheel
from harness import BINARY, Server

# The public index has 9.0 of each project. The private ones have `demo` 1.0, and `second` has
# `demo` 2.0 and `other` 2.0. Results list the installed version of each, or `-` for a failure.
PROJECTS = ["demo", "other", "common"]
USER_UV_TOML, SYSTEM_UV_TOML = ".config/uv/uv.toml", "xdg/uv/uv.toml"
NETRC = {".netrc": "machine 127.0.0.1\n  login user\n  password p@ss\n"}


@dataclass
class Case:
    tool: str
    variables: str
    expected: str
    files: dict = field(default_factory=dict)
    # Set where the tool lets the public index replace a private project, and the relay does not.
    tool_result: str = ""


CASES = {
    "uv-index": Case("uv", "UV_DEFAULT_INDEX={public} UV_INDEX={private}", "1.0 9.0 9.0"),
    "uv-variable-and-file": Case(
        "uv",
        "UV_INDEX_URL={public} UV_EXTRA_INDEX_URL={local_index}",
        "1.0 2.0 9.0",
        {USER_UV_TOML: "[[index]]\nurl = '{second}'"},
    ),
    "uv-user-and-system-files": Case(
        "uv",
        "UV_INDEX_IN_HOUSE_USERNAME=user UV_INDEX_IN_HOUSE_PASSWORD=p@ss",
        "1.0 2.0 9.0",
        {
            USER_UV_TOML: "[pip]\nextra-index-url = ['{second}']\nindex-url = '{public}'",
            SYSTEM_UV_TOML: "index-url = '{down}'\n"
            "[[index]]\nname = 'in-house'\nurl = '{protected}'\nignore-error-codes = [403]",
        },
    ),
    "uv-no-index": Case(
        "uv",
        "UV_DEFAULT_INDEX={public} UV_FIND_LINKS={second_links}",
        "2.0 2.0 -",
        {USER_UV_TOML: "no-index = true\nfind-links = ['../../../wheels']"},
    ),
    "uv-flat-index": Case(
        "uv",
        "UV_DEFAULT_INDEX={public}",
        "1.0 9.0 9.0",
        {USER_UV_TOML: "[[index]]\nurl = '{wheels}'\nformat = 'flat'"},
    ),
    "uv-stops-at-403": Case("uv", "UV_DEFAULT_INDEX={public} UV_INDEX={bucket}", "1.0 - -"),
    "uv-index-down": Case("uv", "UV_DEFAULT_INDEX={public} UV_INDEX={down}", "- - -"),
    "pip-no-index": Case(
        "pip", "PIP_INDEX_URL={public} PIP_NO_INDEX=1 PIP_FIND_LINKS={wheels}", "1.0 - -"
    ),
    "pip-find-links": Case(
        "pip",
        "PIP_INDEX_URL={public} PIP_FIND_LINKS={wheels}",
        "1.0 9.0 9.0",
        tool_result="9.0 9.0 9.0",
    ),
    "pip-403-for-unknown-names": Case(
        "pip",
        "PIP_INDEX_URL={public} PIP_EXTRA_INDEX_URL={bucket}",
        "1.0 9.0 9.0",
        tool_result="9.0 9.0 9.0",
    ),
    "pip-netrc": Case("pip", "PIP_INDEX_URL={protected}", "1.0 - -", NETRC),
    "pip-missing-credentials": Case(
        "pip",
        "PIP_INDEX_URL={public} PIP_EXTRA_INDEX_URL={protected}",
        "- - -",
        tool_result="9.0 9.0 9.0",
    ),
    "pip-file-precedence": Case(
        "pip",
        "PIP_CONFIG_FILE=",
        "1.0 - -",
        {
            "xdg/pip/pip.conf": "[install]\nindex-url = {local_index}\n"
            "[global]\nextra-index-url = {public}",
            ".pip/pip.conf": "[global]\nextra-index-url = {second}",
            ".config/pip/pip.conf": "[global]\nindex_url: {public}\nextra-index-url =",
        },
    ),
}


@pytest.fixture(scope="module")
def indexes():
    private_files = [build_wheel("demo", "1.0")]
    indexes = {
        "public": PackageIndex("json", [build_wheel(name, "9.0") for name in PROJECTS]),
        "private": PackageIndex("html", private_files),
        "second": PackageIndex("html", [build_wheel(name, "2.0") for name in PROJECTS[:2]]),
        "bucket": PackageIndex("html", private_files, missing_status=403),
        "protected": PackageIndex("html", private_files, 403, credentials="user:p@ss"),
    }
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(index) for name, index in indexes.items()}


@pytest.fixture
def locations(indexes, tmp_path):
    filename, content = build_wheel("demo", "1.0")
    write_files(tmp_path, {"simple/demo/index.html": f'<a href="../../wheels/{filename}">a</a>'})
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels" / filename).write_bytes(content)
    # A socket that is bound but not listening refuses connections.
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        yield {name: index.url for name, index in indexes.items()} | {
            "down": f"http://127.0.0.1:{unused_socket.getsockname()[1]}/simple/",
            "local_index": (tmp_path / "simple").as_uri(),
            "wheels": tmp_path / "wheels",
            "second_links": indexes["second"].url.replace("simple", "links"),
        }


def write_files(directory, files):
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)


def resolve_with_tool(tool, project):
    arguments = {
        "uv": ["uv", "pip", "install", "--no-cache", "--python", sys.executable],
        "pip": ["pip", "install", "--no-cache-dir", "--no-input", "--disable-pip-version-check"],
    }[tool]
    command = [sys.executable, "-m", *arguments, "--dry-run", project]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    match = re.search(
        rf"(?:\+ |Would install ){project}(?:==|-)(\S+)", process.stdout + process.stderr
    )
    assert bool(match) == (process.returncode == 0), process
    return match[1] if match else "-"


def install_in_session(session, project):
    result = session.json("POST", "/packages", packages=[project])
    return result["installed"][0]["version"] if result["status"] == "ok" else "-"


# The `server` fixture builds the environment first, which the loopback indexes could not do.
@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_relay_selects_the_same_version_as_the_tool(
    case, indexes, locations, tmp_path, monkeypatch
):
    home = tmp_path / "home"
    files = {SYSTEM_UV_TOML: ""} | case.files
    write_files(home, {path: text.format(**locations) for path, text in files.items()})
    cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    for name in list(os.environ):
        if re.match("UV_|PIP_|XDG_CONFIG|NETRC$", name):
            monkeypatch.delenv(name)
    variables = {
        "HOME": home,
        "XDG_CACHE_HOME": cache_directory,
        "XDG_CONFIG_DIRS": home / "xdg",
        "PIP_CONFIG_FILE": os.devnull,
        "UV_HTTP_RETRIES": 0,
        **dict(item.format(**locations).split("=", 1) for item in case.variables.split()),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    tool_versions = [resolve_with_tool(case.tool, project) for project in PROJECTS]
    indexes["public"].requests.clear()

    with (
        Server("--pool", "0", config="[environment]\npreload = []") as server,
        server.session(env={"UV_HTTP_RETRIES": "0"}) as session,
    ):
        versions = [install_in_session(session, project) for project in PROJECTS]

    assert " ".join(tool_versions) == (case.tool_result or case.expected)
    assert " ".join(versions) == case.expected
    assert "/simple/demo/" not in indexes["public"].requests


# Skips the slow steps. For the extra packages, it runs the real uv without installing, and fails.
UV_WRAPPER = """#!/bin/sh
case "$*" in
--version) exec {python} -m uv --version ;;
*first-index*)
    {python} -m uv pip install --no-cache --dry-run --python {python} demo 2>{log}
    exit 1 ;;
esac
"""


def test_environment_packages_are_resolved_from_the_configured_indexes(indexes, tmp_path):
    log = tmp_path / "uv.log"
    config = f"""
        environment = {{ cache_dir = "{tmp_path}/cache", packages = ["demo"] }}
        packages.indexes = ["{indexes["private"].url}"]
    """
    wrapper = UV_WRAPPER.format(python=sys.executable, log=log)
    write_files(tmp_path, {"bin/uv": wrapper, "config.toml": config, SYSTEM_UV_TOML: ""})
    (tmp_path / "bin/uv").chmod(0o755)
    env = {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "HOME": tmp_path,
        "XDG_CONFIG_DIRS": tmp_path / "xdg",
        "PIP_CONFIG_FILE": os.devnull,
        "UV_DEFAULT_INDEX": indexes["public"].url,
    }
    command = [BINARY, "prepare", "--config", tmp_path / "config.toml"]
    process = subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    assert "install the extra packages" in process.stderr
    assert "+ demo==1.0" in log.read_text()
