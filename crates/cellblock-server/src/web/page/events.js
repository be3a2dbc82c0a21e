// A session's event stream. EventSource cannot send a token, so this reads it with fetch.

import { request, getSessionPath } from "./api.js";
import { sleep } from "./scheduling.js";

/** The server sends a keep-alive every 10 seconds. */
const READ_TIMEOUT_MS = 30_000;
const RETRY_DELAYS_MS = [200, 500, 1000, 2000, 5000];

/** Calls `onEvent(name, json)`, first for `session`, and reconnects until `signal` aborts. */
export async function followEvents(id, { onEvent, onDisconnect }, signal) {
  let failureCount = 0;
  while (!signal.aborted) {
    // Browsers allow six HTTP/1.1 connections per host, so a hidden tab closes its stream.
    while (document.hidden) {
      await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
    }
    const attempt = new AbortController();
    const options = { signal: AbortSignal.any([signal, attempt.signal]) };
    addEventListener("visibilitychange", () => attempt.abort(), options);
    let failure = null;
    try {
      const response = await request("GET", `${getSessionPath(id)}/events`, options);
      failureCount = 0;
      await readEvents(response.body, onEvent, attempt);
    } catch (error) {
      failure = error;
    }
    attempt.abort();
    if (signal.aborted || document.hidden) continue;
    onDisconnect(failure);
    await sleep(RETRY_DELAYS_MS[failureCount++] ?? RETRY_DELAYS_MS.at(-1));
  }
}

async function readEvents(body, onEvent, attempt) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let [partial, name] = ["", ""];
  for (;;) {
    const watchdog = setTimeout(() => attempt.abort(), READ_TIMEOUT_MS);
    const { done, value } = await reader.read().finally(() => clearTimeout(watchdog));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event:")) name = line.slice("event:".length).trim();
      else if (line.startsWith("data:")) onEvent(name, line.slice("data:".length));
    }
    // Yield to rendering and input under heavy output. The server drops events for a slow reader.
    await sleep(0);
  }
}
