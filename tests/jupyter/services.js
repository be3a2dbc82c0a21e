// Drives a server with @jupyterlab/services, the library beneath JupyterLab and thebe.
import assert from "node:assert/strict";
import { KernelManager, KernelSpecManager, ServerConnection, SessionManager } from "@jupyterlab/services";
import WebSocket from "ws";

const { CELLBLOCK_URL: baseUrl, CELLBLOCK_TOKEN: token } = process.env;
const serverSettings = ServerConnection.makeSettings({
  baseUrl,
  wsUrl: baseUrl.replace("http", "ws"),
  token,
  appendToken: true,
  WebSocket,
});

async function run(kernel, code, onStdin) {
  const future = kernel.requestExecute({ code, allow_stdin: Boolean(onStdin) });
  const shown = [];
  future.onIOPub = ({ content }) => shown.push(content.text ?? content.data?.["text/plain"] ?? "");
  future.onStdin = onStdin;
  return { ...(await future.done).content, shown: shown.join("") };
}

const specs = new KernelSpecManager({ serverSettings });
await specs.ready;
const kernelManager = new KernelManager({ serverSettings });
const sessions = new SessionManager({ serverSettings, kernelManager });
const session = await sessions.startNew({
  path: "services.ipynb",
  name: "services",
  type: "notebook",
  kernel: { name: specs.specs.default },
});
const { kernel } = session;
assert.equal((await kernel.info).language_info.name, "python");
assert.equal((await run(kernel, "total = 6\nprint('a')\ntotal * 7")).shown, "a\n42");
const completed = await kernel.requestComplete({ code: "tota", cursor_pos: 4 });
assert.deepEqual(completed.content.matches, ["total"]);
const reply = ({ header }) => kernel.sendInputReply({ status: "ok", value: "typed" }, header);
assert.equal((await run(kernel, "input()", reply)).shown, "'typed'");

const received = new Promise((resolve) =>
  kernel.registerCommTarget("bytes", (_, { buffers }) => resolve(buffers[0])),
);
await run(kernel, "import comm\nc = comm.create_comm('bytes', buffers=[bytes([0, 255])])");
const buffer = await received;
assert.deepEqual([...new Uint8Array(buffer.buffer ?? buffer, buffer.byteOffset, 2)], [0, 255]);

// A second connection, made in the middle of a cell, is ready at once.
const spinning = kernel.requestExecute({ code: "print('on')\nwhile True: pass" });
await new Promise((resolve) => (spinning.onIOPub = ({ content }) => content.text && resolve()));
const second = kernel.clone();
await second.info;
await second.interrupt();
assert.equal((await spinning.done).content.ename, "KeyboardInterrupt");

assert.match((await run(kernel, "import os; os.abort()")).shown, /as they were/);
await kernel.reconnect();
assert.equal((await run(kernel, "total")).shown, "6");
await kernel.restart();
assert.equal((await run(kernel, "total")).ename, "NameError");

await session.setPath("renamed.ipynb");
await sessions.refreshRunning();
assert.equal((await sessions.findByPath("renamed.ipynb")).kernel.id, kernel.id);
const ended = new Promise((resolve) => second.disposed.connect(resolve));
await session.shutdown();
await ended;
console.log("every step passed");
process.exit(0);
