// The session view: its header, notebook and panels, updated by the session's events.

import { requestJson, parseJson, request, getSessionPath } from "./api.js";
import { Composer } from "./composer.js";
import { createClickHandler, requestConfirmation, showToast } from "./dialogs.js";
import { createButton, downloadUrl, createElement, setChildren, createLogo } from "./dom.js";
import { followEvents } from "./events.js";
import { createFilesPanel } from "./files.js";
import { formatSessionName } from "./format.js";
import { Notebook } from "./notebook.js";
import { throttle, startPolling } from "./scheduling.js";
import { createSignOutButton } from "./sign-in.js";
import { acceptDrops } from "./uploads.js";
import { Usage } from "./usage.js";
import { createVariablesPanel } from "./variables.js";

const REFRESH_INTERVAL_MS = 2000;
const OUTPUT_EVENTS = new Set(["stdout", "stderr", "display", "update", "clear", "error"]);
const LIFECYCLE_LABELS = {
  restarted: "Kernel restarted",
  hibernated: "Hibernated",
  kernel_added: "Kernel added",
  packages_installed: "Packages installed",
};

export function createSessionView(id, permissions, viewSignal) {
  const ended = new AbortController();
  const signal = AbortSignal.any([viewSignal, ended.signal]);
  const session = {
    id,
    path: getSessionPath(id),
    canWrite: !permissions.read_only,
    signal,
    info: null,
  };

  const composer = session.canWrite ? new Composer(session) : null;
  const notebook = new Notebook(session, composer);
  const [files, variables] = [createFilesPanel(session), createVariablesPanel(session)];
  const [title, usage] = [createElement("h1"), new Usage()];
  const actions = createToolbar(session, permissions, notebook);

  function showInfo(info) {
    session.info = info;
    title.textContent = formatSessionName(info);
    title.title = id;
    document.title = `${formatSessionName(info)} · Cellblock`;
    usage.show(info);
    actions.stop.disabled = info.status !== "busy";
    variables.refreshIfStale();
  }

  // The event stream reports connection failures, so they are ignored here.
  const loadInfo = () => requestJson("GET", session.path, { signal }).then(showInfo, () => {});
  const refreshInfo = throttle(loadInfo, 200, signal);
  startPolling(refreshInfo, REFRESH_INTERVAL_MS, signal);

  function showEnded(reason) {
    ended.abort();
    usage.show({ status: "ended" });
    setChildren(actions.node);
    const back = !permissions.session && createElement("a", { href: "#/" }, "All sessions");
    setChildren(
      workspace,
      createElement("div.empty", { role: "alert" }, createElement("p", {}, reason), back),
    );
    workspace.className = "ended";
  }

  function onEvent(name, json) {
    notebook.refresh();
    if (name === "display" || name === "update") notebook.recordDisplay(name, parseJson(json));
    if (OUTPUT_EVENTS.has(name)) return;
    if (name === "deleted") return showEnded("This session was deleted.");
    if (name === "expired") return showEnded("This session has expired.");
    if (name === "queued") notebook.recordQueued(parseJson(json).id);
    if (name === "undone") notebook.recordUndone(parseJson(json).execution_id);
    if (name in LIFECYCLE_LABELS) notebook.recordLifecycleEvent(LIFECYCLE_LABELS[name]);
    if (name !== "queued" && name !== "started") {
      files.refresh();
      variables.markStale();
    }
    refreshInfo();
  }

  function onDisconnect(error) {
    if (error?.status === 404 || error?.status === 410) showEnded(error.message);
    else usage.showStatus("reconnecting");
  }

  const panels = createElement("aside", {}, variables.node, files.node);
  const workspace = createElement(
    "main.workspace",
    { "data-pane": "Notebook" },
    notebook.node,
    panels,
  );
  workspace.prepend(createPaneSwitcher(workspace));
  if (session.canWrite) acceptDrops(workspace, files.upload);
  followEvents(id, { onEvent, onDisconnect }, signal);

  const home = permissions.session
    ? createElement("span.brand", {}, createLogo())
    : createElement(
        "a.brand",
        { href: "#/", "aria-label": "Sessions" },
        createLogo(),
        createElement("span", {}, "Sessions"),
      );
  const bar = createElement(
    "header.bar",
    {},
    home,
    title,
    usage.status,
    permissions.read_only && createElement("span.badge", {}, "Read-only"),
    createElement("span.spacer"),
    createElement("span.meters", {}, usage.memory.node, usage.cpu.node),
    actions.node,
    createSignOutButton(),
  );
  return [bar, workspace];
}

function createToolbar(session, permissions, notebook) {
  const post = (route, body) => requestJson("POST", `${session.path}/${route}`, { body });
  const createTool = (label, icon, title, task) =>
    createButton(label, icon, createClickHandler(task), { title });

  const stop = createTool("Stop", "stop", "Interrupt the running cell", () => notebook.stop());
  const undo = createTool(
    "Undo",
    "undo",
    "Take the variables back to before the last cell",
    async () => {
      // `execution_id` prevents undoing a cell that another client has run since.
      const { notices } = await post("undo", { execution_id: notebook.findLastExecution()?.id });
      for (const { message } of notices) showToast(message);
    },
  );
  const fork = createTool("Fork", "fork", "Continue in a copy of this session", async () => {
    const { sessions, skipped } = await post("fork");
    const skippedNames = skipped.map(({ name }) => name).join(", ");
    showToast(
      `You are in a fork of ${formatSessionName(session.info)}.${skippedNames && ` Not copied: ${skippedNames}.`}`,
    );
    location.hash = `#/sessions/${sessions[0].id}`;
  });
  const restart = createTool("Restart", "restart", "Restart the kernel", async () => {
    const description =
      "Running cells are cancelled and variables are cleared. Files and packages stay.";
    if (await requestConfirmation("Restart the kernel?", description, "Restart"))
      await post("restart");
  });
  const save = createTool("Export", "download", "Download the history as a notebook", async () => {
    const url = URL.createObjectURL(
      await (await request("GET", `${session.path}/notebook`)).blob(),
    );
    downloadUrl(url, `${formatSessionName(session.info)}.ipynb`);
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  });
  const tools = session.canWrite
    ? [stop, undo, !permissions.session && fork, restart, save]
    : [save];
  return { stop, node: createElement("span.tools", {}, tools) };
}

/** A narrow window shows one pane at a time. */
function createPaneSwitcher(workspace) {
  const tabs = ["Notebook", "Variables", "Files"].map((pane) => {
    const onclick = () => {
      workspace.dataset.pane = pane;
      for (const tab of tabs) tab.ariaPressed = tab.textContent === pane;
    };
    return createElement("button", { onclick, "aria-pressed": String(pane === "Notebook") }, pane);
  });
  return createElement("nav.panes", {}, tabs);
}
