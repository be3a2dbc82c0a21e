"""Kernels that the operator registers."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import pytest
from harness import Server, get_displays, get_error_message

R_SPEC = Path("/usr/lib/R/site-library/IRkernel/kernelspec")
needs_r = pytest.mark.skipif(not R_SPEC.exists(), reason="r-cran-irkernel is not installed")


def write_bash_spec(directory):
    """The spec's directory is mounted in jails, so it can hold the kernel's own packages."""
    for name in ("bash_kernel", "filetype"):
        shutil.copytree(importlib.metadata.distribution(name).locate_file(name), directory / name)
    spec = {
        "argv": ["python", "-m", "bash_kernel", "-f", "{connection_file}"],
        "display_name": "Bash",
        "language": "bash",
        "env": {"PYTHONPATH": "{resource_dir}"},
    }
    (directory / "kernel.json").write_text(json.dumps(spec))
    directory.chmod(0o755)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bash")
    write_bash_spec(directory)
    config = f"kernels.bash = '{directory}'\n"
    if R_SPEC.exists():
        config += f"kernels.ir = '{R_SPEC}'\nmounts = ['/etc/R']\n"
    with Server("--pool", "0", config=config) as server:
        yield server


def test_bash(server):
    with server.session(kernel="bash") as session:
        session.run("x=数")
        result = session.run("echo $x | tee out.txt")
        assert (result["stdout"], result["files"][0]["path"]) == ("数\n", "out.txt")
        assert session.execute("false")["status"] == "error"
        result = session.execute("sleep 500", timeout_s=1)
        assert (result["status"], result["variables"]) == ("timeout", "kept")
        assert session.run("echo $x")["stdout"] == "数\n"
        session.json("POST", "/restart")
        assert session.run("echo [$x]")["stdout"] == "[]\n"


@needs_r
def test_r(server):
    with server.session(kernel="ir") as session:
        session.upload("t.csv", b"a\n1\n2\n")
        assert session.value("t <- read.csv('t.csv'); sum(t$a)") == "[1] 3"
        assert len(get_displays(session.run("plot(t$a)"), "image/png")) == 1
        assert "no good" in session.execute("stop('no good')")["error"]["value"]
        assert session.execute("Sys.sleep(500)", timeout_s=1)["status"] == "timeout"
        result = session.execute("tools::pskill(Sys.getpid(), 9)")
        assert (result["status"], result["variables"]) == ("crashed", "lost")
        assert session.value("1 + 1") == "[1] 2"


def test_an_unknown_kernel_is_rejected_with_the_known_ones(server):
    response = server.http.post("/v1/sessions", json={"kernel": "julia"})
    assert "julia" in get_error_message(response, 400) and "bash" in response.text
