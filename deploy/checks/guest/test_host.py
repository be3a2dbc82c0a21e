"""Behaviour that depends on the host's configuration."""

from conftest import run_command
from harness import ROOT


def test_cpu_and_pids_controllers_are_used_without_the_memory_controller():
    script = """
        cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
        mkdir -p given shell && echo 0 > shell/cgroup.procs
        echo +cpu +pids > cgroup.subtree_control
        echo 0 > given/cgroup.procs && exec cellblock doctor --config /etc/cellblock/cellblock.toml
    """
    unit = ["--uid=cellblock", "-p", "Delegate=yes", "-p", "StateDirectory=cellblock"]
    flags = ["--quiet", "--pipe", "--wait", "--expand-environment=no"]
    report = run_command("systemd-run", *flags, *unit, "sh", "-c", script, check=False)
    print(report)
    assert "Cellblock can run here" in report
    assert "killed (polled)" in report and "0.25 (cgroup_v2)" in report


def test_apparmor_parses_the_profile():
    profile = ROOT / "deploy/apparmor/cellblock"
    assert not run_command("apparmor_parser", "--skip-kernel-load", "--skip-cache", profile)


def test_systemd_verifies_the_unit():
    assert not run_command("systemd-analyze", "verify", "cellblock.service")
    print(run_command("systemd-analyze", "security", "cellblock.service").splitlines()[-1])
