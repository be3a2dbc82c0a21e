"""Docker, with cgroups that the container cannot write to."""

from conftest import Compose, run_command


def test_compose_runs_it_without_cgroups(tmp_path):
    server = Compose()
    print(run_command("docker", "--version"), run_command("docker", "compose", "version"))
    report = server.run_doctor()
    print(report)
    assert "Cellblock can run here" in report
    try:
        server.start()
        server.run_walkthrough(tmp_path)
        with server.session(limits={"memory_mb": 128}) as session:
            session.run("kept = 7")
            result = session.execute("import time; held = b'x' * (256 << 20); time.sleep(30)")
            assert (result["status"], result["variables"]) == ("out_of_memory", "rolled_back")
            server.stop()
            server.start()
            assert session.value("kept") == "7"
    finally:
        print(server.log)
        server.stop()
        run_command("systemctl", "stop", "docker.socket", "docker")
