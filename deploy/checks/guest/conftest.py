"""The deployment methods for a host with cgroup v2. Only for qemu.sh's guest."""

import os
import pwd
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from harness import ROOT, TOKEN, Server, wait_until

# Emulation is slow, and only the unit and the containers draw charts.
MINIMAL_CONFIG = 'pool = 0\n[environment]\ncache_dir = "{}"\npreload = []\n'


def run_command(*command, check=True):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0 or not check, result.stdout
    return result.stdout.strip()


class Deployment(Server):
    url, token = "http://127.0.0.1:8700", TOKEN

    def __init__(self):
        self.http = self.client(TOKEN)

    def wait_until_ready(self):
        def is_ready():
            try:
                return self.http.get("/health").is_success
            except httpx.TransportError:
                return False

        wait_until(is_ready, 240, "the server's start")

    def run_walkthrough(self, directory):
        command = [sys.executable, ROOT / "examples/walkthrough.py", directory]
        subprocess.run(command, env={"CELLBLOCK_TOKEN": TOKEN}, check=True)
        assert (directory / "chart.png").read_bytes().startswith(b"\x89PNG")

    @property
    def cgroup(self):
        """The delegated cgroup, which is the parent of the server's leaf cgroup."""
        leaf = Path(f"/proc/{self.pid}/cgroup").read_text().strip().removeprefix("0::/")
        return Path("/sys/fs/cgroup", leaf).parent


class Unit(Deployment):
    def __init__(self):
        super().__init__()
        Path("/etc/cellblock/environment").write_text(f"CELLBLOCK_TOKEN={TOKEN}\n")

    def run_doctor(self):
        unit = Path("/etc/systemd/system/cellblock.service").read_text()
        unit = unit.replace("cellblock serve", "cellblock doctor").replace("=exec", "=oneshot")
        unit = re.sub("Restart=.*", "StandardOutput=file:/run/doctor.log", unit)
        Path("/run/systemd/system/doctor.service").write_text(unit)
        run_command("systemctl", "start", "doctor", check=False)
        return Path("/run/doctor.log").read_text()

    def start(self):
        run_command("systemctl", "start", "cellblock")
        self.wait_until_ready()

    def stop(self):
        run_command("systemctl", "stop", "cellblock")

    @property
    def pid(self):
        return int(run_command("systemctl", "show", "--value", "-p", "MainPID", "cellblock"))

    @property
    def log(self):
        return run_command("journalctl", "--no-pager", "-u", "cellblock")


class Scope(Deployment):
    """From a shell, under `systemd-run --scope`."""

    def __init__(self, user, cache, delegate="yes"):
        super().__init__()
        uid = pwd.getpwnam(user).pw_uid
        self.prefix = ["systemd-run"]
        if uid:
            run_command("systemctl", "start", f"user@{uid}")
            identity = [f"--reuid={user}", f"--regid={user}", "--clear-groups"]
            runtime = f"XDG_RUNTIME_DIR=/run/user/{uid}"
            self.prefix = ["setpriv", *identity, "env", runtime, "systemd-run", "--user"]
        self.prefix += ["--quiet", "--scope", "-p", f"Delegate={delegate}", "cellblock"]
        config = Path(f"/run/{user}.toml")
        config.write_text(MINIMAL_CONFIG.format(cache))
        self.flags = ["--config", config, "--data-dir", f"/var/tmp/{user}"]
        self.log_path = Path(f"/run/{user}.log")

    def run_doctor(self):
        return run_command(*self.prefix, "doctor", *self.flags, check=False)

    def start(self):
        with self.log_path.open("a") as log:
            env = {**os.environ, "CELLBLOCK_TOKEN": TOKEN}
            command = [*self.prefix, "serve", *self.flags]
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.pid = self.process.pid
        self.wait_until_ready()


class Podman(Deployment):
    """With runc, which gives the container's cgroup to the container's user."""

    def __init__(self):
        super().__init__()
        self.flags = [
            "--read-only",
            "--cap-drop=all",
            "--pids-limit=-1",
            "--security-opt=no-new-privileges",
            "--security-opt=apparmor=unconfined",
            "--security-opt=unmask=/proc/*",
            f"--security-opt=seccomp={ROOT}/deploy/container/seccomp.json",
            "--security-opt=unmask=/sys/fs/cgroup",
            "--runtime=runc",
            "--network=host",
            "--volume=data:/var/lib/cellblock",
            f"--env=CELLBLOCK_TOKEN={TOKEN}",
            "localhost/cellblock",
        ]

    def run_doctor(self):
        return run_command("podman", "run", "--rm", *self.flags, "doctor", check=False)

    def start(self):
        run_command("podman", "run", "--detach", "--replace", "--name=cellblock", *self.flags)
        self.wait_until_ready()

    def stop(self):
        run_command("podman", "stop", "--time=300", "cellblock")

    @property
    def pid(self):
        return int(run_command("podman", "inspect", "--format={{.State.Pid}}", "cellblock"))

    @property
    def log(self):
        return run_command("podman", "logs", "cellblock")


class Compose(Deployment):
    """Without `writable-cgroups`, which Debian's Docker does not support."""

    def __init__(self):
        super().__init__()
        original = ROOT / "deploy/container/compose.yaml"
        file = original.with_stem("without-cgroups")
        file.write_text(original.read_text().replace("- writable-cgroups=true", ""))
        self.command = ["docker", "compose", "--file", file]
        # The guest loads no AppArmor profile.
        os.environ.update(CELLBLOCK_TOKEN=TOKEN, CELLBLOCK_APPARMOR_PROFILE="unconfined")
        run_command("systemctl", "start", "docker")
        run_command("docker", "load", "--input", "/srv/image.tar")
        run_command("docker", "tag", "localhost/cellblock", "cellblock")

    def run_doctor(self):
        return run_command(*self.command, "run", "--rm", "-T", "cellblock", "doctor", check=False)

    def start(self):
        run_command(*self.command, "up", "--detach", "--wait")

    def stop(self):
        run_command(*self.command, "stop")

    @property
    def log(self):
        return run_command(*self.command, "logs")


DEPLOYMENTS = {
    "unit": Unit,
    "user": lambda: Scope("cellblock", "/var/cache/cellblock"),
    "root": lambda: Scope("root", "/root/.cache/cellblock"),
    "podman": Podman,
}


@pytest.fixture(scope="module", params=DEPLOYMENTS)
def deployment(request):
    return DEPLOYMENTS[request.param]()


@pytest.fixture(scope="module")
def server(deployment):
    try:
        deployment.start()
        yield deployment
    finally:
        print(deployment.log)
        deployment.stop()


def pytest_runtest_logreport(report):
    """Prints each failure immediately, because the emulated run is slow."""
    if report.failed:
        print(report.longreprtext)
