"""Runs the cells in cells.json on a stock ipykernel, and writes their outputs to results.json.

It runs inside a session, so that the stock kernel has the same packages, paths and restrictions.
"""

import json
from pathlib import Path

from jupyter_client.manager import start_new_kernel

OUTPUT_TYPES = ("stream", "display_data", "execute_result", "error")


def run_cell(client, code):
    outputs = []

    def collect_output(message):
        message_type, content = message["msg_type"], message["content"]
        if message_type in OUTPUT_TYPES:
            outputs.append({"output_type": message_type, **content})
        elif message_type == "clear_output":
            outputs.clear()
        elif message_type == "update_display_data":
            for output in outputs:
                if output.get("transient") == content["transient"]:
                    output["data"] = content["data"]

    reply = client.execute_interactive(
        code, allow_stdin=False, stop_on_error=False, output_hook=collect_output, timeout=120
    )["content"]
    # Cellblock's API returns the pager's text as standard output.
    for payload in reply.get("payload", ()):
        if payload["source"] == "page":
            text = payload["data"]["text/plain"] + "\n"
            outputs.append({"output_type": "stream", "name": "stdout", "text": text})
    return {"status": reply["status"], "outputs": outputs}


if __name__ == "__main__":
    cells = json.loads(Path("cells.json").read_text())
    manager, client = start_new_kernel(startup_timeout=120)
    try:
        results = [run_cell(client, code) for code in cells]
    finally:
        manager.shutdown_kernel(now=True)
    Path("results.json").write_text(json.dumps(results))
