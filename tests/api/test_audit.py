import hashlib


def test_the_audit_log_records_the_caller_code_and_status(server):
    with server.session() as session:
        session.upload("a.txt", b"a")
        session_client = server.client(session.token)
        execution = session_client.post(
            f"{session.path}/execute", json={"code": '1/0\n# "}\n'}
        ).json()["id"]
    entries = [entry for entry in server.read_audit_log() if entry.get("session") == session.id]
    assert [(entry["event"], entry["caller"]) for entry in entries] == [
        ("created", "operator"),
        ("file_uploaded", "operator"),
        ("execution_queued", "session token"),
        ("execution_finished", "session token"),
        ("deleted", "operator"),
    ]
    queued, finished = entries[2:4]
    assert queued["code"] == '1/0\n# "}\n'
    assert queued["code_sha256"] == hashlib.sha256(queued["code"].encode()).hexdigest()
    assert (finished["execution"], finished["status"], finished["error"]) == (
        execution,
        "error",
        "ZeroDivisionError",
    )
    for log in (server.log, (server.data_dir / "audit.jsonl").read_text()):
        assert server.token not in log and session.token not in log
