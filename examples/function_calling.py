"""A function-calling loop: a model answers a question by running code in Cellblock.

It works with any Chat Completions API. Set CELLBLOCK_TOKEN, MODEL_URL (the part before
/chat/completions), MODEL and, if the API requires one, MODEL_KEY. Then:

    python function_calling.py "Which is larger, 2**100 or 3**63?"
"""

import os
import sys
from typing import Any
from urllib.parse import quote

import httpx

MAX_TURNS = 20

Json = dict[str, Any]


def create_client(url: str, token: str | None) -> httpx.Client:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(10, read=900))


def call_tool(cellblock: httpx.Client, function: Json) -> Json:
    """An error response is returned to the model too, so that it can correct its call."""
    route = f"/v1/tools/{quote(function['name'], safe='')}"
    response: Json = cellblock.post(route, content=function["arguments"]).json()
    if error := response.get("error"):
        return {"text": f"{error['message']}\n{error.get('hint', '')}".strip(), "images": []}
    return response


def build_image_part(image: Json) -> Json:
    url = f"data:{image['mime_type']};base64,{image['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def run_agent(question: str, model: httpx.Client, cellblock: httpx.Client) -> str:
    tools = cellblock.get("/v1/tools").raise_for_status().json()["tools"]
    messages: list[Json] = [{"role": "user", "content": question}]
    session_ids: set[str] = set()
    try:
        for _ in range(MAX_TURNS):
            request = {"model": os.environ["MODEL"], "messages": messages, "tools": tools}
            completion = model.post("/chat/completions", json=request).raise_for_status().json()
            message = completion["choices"][0]["message"]
            if not message.get("tool_calls"):
                return str(message["content"])
            messages.append(message)
            image_parts: list[Json] = []
            for call in message["tool_calls"]:
                response = call_tool(cellblock, call["function"])
                messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": response["text"]}
                )
                image_parts += map(build_image_part, response["images"])
                if "session_id" in response:
                    session_ids.add(response["session_id"])
            if image_parts:
                # A message with the role `tool` can contain only text.
                messages.append({"role": "user", "content": image_parts})
        raise SystemExit(f"The model gave no answer in {MAX_TURNS} turns.")
    finally:
        for session_id in session_ids:
            cellblock.delete(f"/v1/sessions/{session_id}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    cellblock_url = os.environ.get("CELLBLOCK_URL", "http://127.0.0.1:8700")
    with (
        create_client(os.environ["MODEL_URL"], os.environ.get("MODEL_KEY")) as model,
        create_client(cellblock_url, os.environ["CELLBLOCK_TOKEN"]) as cellblock,
    ):
        print(run_agent(sys.argv[1], model, cellblock))
