"""Jupyter's REST routes, and the export of a notebook."""

from datetime import datetime

import httpx
import nbformat
from harness import Session, wait_until


def get_ids(response):
    return [model["id"] for model in response.json()]


def test_a_kernel_is_a_session(server):
    body = {"name": "python3", "path": "a.ipynb", "env": {"KERNEL_USERNAME": "数"}}
    created = server.http.post("/api/kernels", json=body)
    assert created.status_code == 201
    model, route = created.json(), created.headers["location"]
    datetime.strptime(model["last_activity"], "%Y-%m-%dT%H:%M:%S.%fZ")
    assert (model["name"], model["execution_state"], model["connections"]) == ("python3", "idle", 0)
    session = Session(server, {"id": model["id"], "token": None})
    assert session.value("import os; os.environ['KERNEL_USERNAME']") == "'数'"
    assert model["id"] in get_ids(server.http.get("/api/kernels?1700000000000"))
    assert server.http.get("/api/status").json()["kernels"] >= 1
    assert server.http.delete(route).status_code == 204
    assert session.call("GET").status_code == server.http.get(route).status_code == 404


def test_kernelspecs(server):
    specs = server.http.get("/api/kernelspecs").json()
    python = specs["kernelspecs"][specs["default"]]
    assert python["spec"]["language"] == "python"
    assert server.http.get("/api/kernelspecs/python3").json() == python
    assert server.http.get("/api/kernelspecs/cobol").status_code == 404
    assert "cobol" in server.http.post("/api/kernels", json={"name": "cobol"}).json()["message"]
    assert "env" in server.http.post("/api/kernels", json={"env": 1}).json()["message"]


def test_tokens(server, session, kernel):
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        for route in ("kernels", f"kernels/{kernel}", "kernelspecs", "sessions", "status"):
            assert anonymous.get(f"/api/{route}").status_code == 401
            assert anonymous.get(f"/api/{route}", params={"token": server.token}).status_code == 200
        own = anonymous.get("/api/kernels", headers={"Authorization": f"token {session.token}"})
    assert get_ids(own) == [session.id]
    assert server.client(session.token).post("/api/kernels").status_code == 403


def test_a_session_created_by_another_api_cannot_be_shut_down(server, session):
    assert session.id in get_ids(server.http.get("/api/kernels"))
    response = server.http.delete(f"/api/kernels/{session.id}")
    assert response.status_code == 409
    assert session.path in response.json()["message"]
    association = server.http.post(
        "/api/sessions", json={"path": "b.ipynb", "kernel": {"id": session.id}}
    )
    assert server.http.delete(association.headers["location"]).status_code == 204
    assert server.http.get(association.headers["location"]).status_code == 404
    assert session.value("1") == "1"


def test_an_abandoned_kernel_is_reaped_however_often_it_is_listed(server, connect_client):
    with server.session(idle_timeout_s=1, retention_s=0) as session:
        connect_client(session.id)
        wait_until(lambda: session.id not in get_ids(server.http.get("/api/kernels")))
        assert server.http.get(f"/api/kernels/{session.id}").status_code == 404


def test_jupyter_sessions_associate_paths_with_kernels(server):
    def kernel_exists(kernel):
        return server.http.get(f"/api/kernels/{kernel['id']}").status_code == 200

    body = {"path": "销售.ipynb", "type": "notebook", "name": "", "kernel": {"name": "python3"}}
    created = server.http.post("/api/sessions", json=body)
    assert created.status_code == 201
    first, route = created.json(), created.headers["location"]
    assert server.http.post("/api/sessions", json=body).json()["id"] == first["id"]
    (fork,) = server.http.post(f"/v1/sessions/{first['kernel']['id']}/fork").json()["sessions"]
    assert get_ids(server.http.get("/api/sessions")) == [first["id"]]
    server.http.delete(f"/v1/sessions/{fork['id']}")

    renamed = server.http.patch(route, json={"path": "b.ipynb"}).json()
    assert (renamed["path"], renamed["kernel"]["id"]) == ("b.ipynb", first["kernel"]["id"])
    second = server.http.patch(route, json={"kernel": {"name": "python3"}}).json()
    assert (second["id"], second["path"]) == (first["id"], "b.ipynb")
    assert not kernel_exists(first["kernel"])

    console = server.http.post("/api/sessions", json={"path": "c", "kernel": second["kernel"]})
    assert server.http.delete(console.headers["location"]).status_code == 204
    assert kernel_exists(second["kernel"])
    assert server.http.delete(route).status_code == 204
    assert not kernel_exists(second["kernel"])
    assert "path" in server.http.post("/api/sessions").json()["message"]


def test_a_session_token_cannot_hijack_another_callers_notebook_path(server, session):
    body = {"path": "shared.ipynb"}
    own = server.client(session.token)
    association = own.post("/api/sessions", json={**body, "kernel": {"id": session.id}})
    assert association.status_code == 201
    assert session.id not in server.http.get("/api/sessions").text

    first, again = (server.http.post("/api/sessions", json=body).json() for _ in range(2))
    assert first["kernel"]["id"] == again["kernel"]["id"] != session.id
    assert server.http.delete(f"/api/sessions/{first['id']}").status_code == 204


def test_the_history_exports_as_a_valid_notebook(session, client):
    def export_cells():
        notebook = nbformat.reads(session.call("GET", "/notebook").text, nbformat.NO_CONVERT)
        nbformat.validate(notebook)
        return notebook.cells

    assert export_cells() == []
    session.run("import pandas as pd\nprint('数')\npd.Series([3, 1]).plot()")
    client.run("'for a variable inspector'", silent=True)
    client.run("display({'application/json': [1], 'text/html': ['<b>', 3]}, raw=True)\n1 / 0")
    session.execute("import os; os.abort()")
    session.start("print('so far')\nwhile True: pass")
    chart, failed, crashed, running = export_cells()
    assert [cell.execution_count for cell in (chart, failed, crashed, running)] == [1, 2, 3, 4]
    assert [output.output_type for output in chart.outputs] == [
        "stream",
        "execute_result",
        "display_data",
    ]
    assert "image/png" in chart.outputs[2].data
    assert failed.outputs[-1].ename == "ZeroDivisionError"
    assert failed.metadata.tags == ["raises-exception"]
    assert crashed.metadata.cellblock.variables == "rolled_back"
    assert running.outputs[0].text.startswith("so far")
