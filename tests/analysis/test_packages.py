"""Installs through the relay, from indexes that these tests start."""

import pytest
from analysis.package_index import BACKEND, PackageIndex, build_sdist, build_wheel
from harness import Server, get_error_message, get_notices, read_events

# uv rejects this `.data` directory only after it has replaced the old version.
BROKEN_FILES = {"{}-3.0.data/nowhere/file": "", "{}/new.py": ""}
VIRTUALENV_DIGEST_CODE = (
    "import hashlib, pathlib, sys\n"
    "paths = [p for p in pathlib.Path(sys.prefix).glob('*/**/*') if '__pycache__' not in p.parts]\n"
    "hashlib.sha256(repr(sorted((str(p), p.is_file() and p.stat().st_size) for p in paths))"
    ".encode()).hexdigest()"
)


def build_broken_wheel(name):
    return build_wheel(
        name, "3.0", {path.format(name): "" for path in BROKEN_FILES}, requires=["leaf"]
    )


@pytest.fixture(scope="module")
def indexes():
    main = [
        *(build_wheel("small", version) for version in ("1.0", "2.0")),
        *(build_wheel(name, "1.0") for name in ("cached", "forbidden")),
        *(build_broken_wheel(name) for name in ("small", "tabulate")),
        build_wheel("branch", "1.0", requires=["leaf"]),
        build_wheel("needy", "1.0", requires=["forbidden"]),
        build_wheel("hooked", "1.0", {"hooked.pth": "hooked\n", "hooked/inner.py": ""}),
        build_wheel(
            "pandas", "99.0", {"pandas/__init__.py": "__version__ = '99.0'; set_option = slice"}
        ),
        build_wheel("backend", "1.0", {"backend/__init__.py": BACKEND}),
        build_sdist("built", "1.0", "import socket; assert socket.gethostname() == 'cellblock'"),
        build_sdist("failing", "1.0", "raise SystemExit('no compiler here')"),
        build_sdist("endless", "1.0", "import time; time.sleep(500)"),
    ]
    with (
        PackageIndex("html", main) as html,
        PackageIndex("json", [build_wheel("leaf", "1.0")]) as json,
    ):
        yield html, json


def create_server(indexes, rules):
    urls = [index.url for index in indexes]
    return Server("--pool", "0", config=f"[packages]\nindexes = {urls}\n{rules}")


@pytest.fixture(scope="module")
def server(indexes):
    with create_server(indexes, "deny = ['forbid*']") as server:
        yield server


def request_install(session, *packages, **options):
    return session.json("POST", "/packages", packages=packages, **options)


def install_packages(session, *packages):
    result = request_install(session, *packages)
    assert result["status"] == "ok", result["log"]
    return {package["name"]: package["version"] for package in result["installed"]}


def test_an_install_is_importable_at_once_and_only_in_this_session(server, session):
    assert session.execute("import branch")["error"]["name"] == "ModuleNotFoundError"
    assert install_packages(session, "branch") == {"branch": "1.0", "leaf": "1.0"}
    session.run("import branch, leaf")
    assert install_packages(session, "branch") == {}
    with server.session() as other:
        assert other.execute("import branch")["error"]["name"] == "ModuleNotFoundError"
    session.json("POST", "/restart")
    session.run("import branch")


@pytest.mark.parametrize("tool", ["%pip", "!pip", "!python -m pip", "!uv pip", "%uv pip"])
def test_every_tool_uses_the_same_virtualenv(session, tool):
    result = session.run(f"{tool} install -q branch\nimport branch, leaf")
    assert (result["stderr"], result["notices"], result["files"]) == ("", [], [])
    assert install_packages(session, "branch") == {}


def test_a_source_package_is_built_in_the_jail(session):
    assert install_packages(session, "built") == {"built": "1.0"}
    session.run("import built")


def test_an_uploaded_wheel_installs_and_a_pth_file_takes_effect(session):
    name, content = build_wheel("mine", "1.0")
    session.upload(name, content)
    assert install_packages(session, f"./{name}", "hooked") == {"mine": "1.0", "hooked": "1.0"}
    session.run("import mine, inner")


def test_replacing_a_preloaded_package_needs_a_restart(server, session):
    version = "import pandas; pandas.__version__"
    original = session.value(version)
    assert not request_install(session, "leaf")["restart_required"]
    for _ in range(2):
        assert request_install(session, "pandas==99.0")["restart_required"]
    session.json("POST", "/restart")
    assert session.value(version) == "'99.0'"
    assert not request_install(session, "pandas==99.0")["restart_required"]
    with server.session() as other:
        assert other.value(version) == original


def test_a_cell_that_replaces_an_imported_package_gets_a_notice(session):
    install_packages(session, "small==1.0")
    assert get_notices(session.run("!uv pip install small==2.0\nimport small")) == {}
    session.run("!uv pip uninstall small")
    assert "small" in get_notices(session.run("!uv pip install small==1.0"))["restart_required"]
    assert get_notices(session.run("pass")) == {}
    session.json("POST", "/restart")
    assert session.value("import small; small.__version__") == "'1.0'"


@pytest.mark.parametrize(
    ("package", "cause"),
    [
        ("unknown", "unknown was not found"),
        ("small==9", "no version of small==9"),
        ("two words", "Failed to parse"),
        ("failing", "no compiler here"),
        ("forbidden", "deny list"),
        ("needy", "deny list"),
    ],
)
def test_a_failure_reports_its_cause(session, package, cause):
    result = request_install(session, package)
    assert (result["status"], result["installed"]) == ("error", [])
    assert cause in " ".join(result["log"].split())


@pytest.mark.parametrize("packages", [["--index-url=x"], [" -e ."], [""], ["a\n-b"], []])
def test_an_option_is_not_a_package(session, packages):
    assert "packages" in get_error_message(
        session.call("POST", "/packages", json={"packages": packages}), 400
    )


def test_an_install_that_fails_midway_is_rolled_back(session):
    install_packages(session, "small==1.0")
    before = session.value(VIRTUALENV_DIGEST_CODE)
    result = request_install(session, "small==3.0", "tabulate==3.0")
    assert (result["status"], result["restart_required"]) == ("error", False)
    assert "Uninstalled 2 packages" in result["log"]
    assert session.value(VIRTUALENV_DIGEST_CODE) == before
    assert session.value("import small, tabulate; small.__version__") == "'1.0'"


def test_an_install_has_its_own_timeout(session):
    assert request_install(session, "endless", "leaf", timeout_s=2)["status"] == "timeout"
    assert install_packages(session, "leaf") == {"leaf": "1.0"}


def test_progress_is_streamed(session):
    with session.stream("POST", "/packages", json={"packages": ["leaf"]}) as response:
        *progress, (_, last, result) = read_events(response)
    assert (last, result["status"]) == ("result", "ok")
    assert "".join(data["text"] for _, _, data in progress) == result["log"] != ""


def test_a_second_session_installs_from_the_cache(server, session, indexes):
    install_packages(session, "cached")
    indexes[0].requests.clear()
    with server.session() as other:
        assert install_packages(other, "cached") == {"cached": "1.0"}
    assert indexes[0].requests == []


def test_the_relay_serves_only_pages_and_their_files(session):
    session.run(
        "import os, urllib.request as request\n"
        "def get_status(path, method='GET'):\n"
        "    url = os.environ['PIP_INDEX_URL'].removesuffix('/simple/') + path\n"
        "    try: return request.urlopen(request.Request(url, method=method)).status\n"
        "    except request.HTTPError as error: return error.code"
    )
    paths = ["/simple/leaf/", "/", "/files/leaf/small-1.0-py3-none-any.whl", "/simple/forbidden/"]
    assert session.value(f"[get_status(path) for path in {paths}]") == "[200, 404, 404, 403]"
    assert session.value("get_status('/simple/leaf/', 'POST')") == "405"


def test_an_allow_list_rejects_other_projects(indexes):
    with create_server(indexes, "allow = ['leaf']") as server, server.session() as session:
        assert install_packages(session, "leaf") == {"leaf": "1.0"}
        assert "allow list" in " ".join(request_install(session, "cached")["log"].split())
        assert "allow list" in session.run("%pip install cached")["stderr"]


def test_installs_can_be_disabled(indexes):
    with create_server(indexes, "enabled = false") as server, server.session() as session:
        response = session.call("POST", "/packages", json={"packages": ["leaf"]})
        assert "turned off" in get_error_message(response, 403)
        result = session.execute("!uv pip install leaf\nimport leaf")
        assert result["error"]["name"] == "ModuleNotFoundError"
