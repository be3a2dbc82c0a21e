// The list of sessions.

import { requestJson, fetchPages, getSessionPath } from "./api.js";
import { createClickHandler, requestConfirmation } from "./dialogs.js";
import {
  reconcileChildren,
  createButton,
  createElement,
  createIconButton,
  createLogo,
} from "./dom.js";
import { formatAge, formatCount, formatMetadata, formatSessionName } from "./format.js";
import { throttle, startPolling } from "./scheduling.js";
import { createSignOutButton } from "./sign-in.js";
import { Usage } from "./usage.js";

const MAX_ROWS = 200;
const REFRESH_INTERVAL_MS = 2000;

export function createSessionsView(signal) {
  let sessions = [];
  let rows = new Map();
  const body = createElement("tbody");
  const headings = ["Session", "Status", "Memory", "CPU", "Last active", ""];
  const head = createElement(
    "tr",
    {},
    headings.map((heading) => createElement("th", {}, heading)),
  );
  const table = createElement(
    "table.sessions",
    { hidden: true },
    createElement("thead", {}, head),
    body,
  );
  const summary = createElement("p.muted", {}, "Loading…");
  const note = createElement("p.empty", { hidden: true });
  const filter = createElement("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter sessions",
    oninput: render,
  });

  function render() {
    const query = filter.value.trim().toLowerCase();
    const found = sessions.filter(({ id, status, metadata }) =>
      `${id} ${status} ${formatMetadata(metadata)}`.toLowerCase().includes(query),
    );
    const shown = found.slice(-MAX_ROWS).reverse();
    rows = new Map(shown.map(({ id }) => [id, rows.get(id) ?? createSessionRow(id, refresh)]));
    for (const session of shown) rows.get(session.id).show(session);
    reconcileChildren(
      body,
      [...rows.values()].map((row) => row.node),
    );

    const busyCount = sessions.filter(({ status }) => status === "busy").length;
    summary.textContent = `${formatCount(sessions.length, "session")}, ${busyCount} busy`;
    table.hidden = !shown.length;
    note.textContent = describeList(sessions.length, found.length);
    note.hidden = !note.textContent;
  }

  async function loadSessions() {
    try {
      const found = await Array.fromAsync(fetchPages("/v1/sessions", { limit: 1000 }, signal));
      sessions = found.flatMap((page) => page.sessions);
      render();
    } catch (error) {
      summary.textContent = error.message;
    }
  }

  const refresh = throttle(loadSessions, 200, signal);
  startPolling(refresh, REFRESH_INTERVAL_MS, signal);

  const create = createClickHandler(async () => {
    location.hash = `#/sessions/${(await requestJson("POST", "/v1/sessions")).id}`;
  });
  const heading = createElement(
    "div.heading",
    {},
    createElement("div", {}, createElement("h1", {}, "Sessions"), summary),
    filter,
    createButton("New session", "plus", create, { variant: "primary" }),
  );
  const brand = createElement("span.brand", {}, createLogo(), "Cellblock");
  return [
    createElement("header.bar", {}, brand, createElement("span.spacer"), createSignOutButton()),
    createElement("main.overview", {}, createElement("div.column", {}, heading, table, note)),
  ];
}

function describeList(totalCount, matchCount) {
  if (!totalCount) return "No sessions yet. Those that your agents and programs start appear here.";
  if (!matchCount) return "No session matches the filter.";
  return matchCount > MAX_ROWS
    ? `These are the newest ${MAX_ROWS}. Use the filter to find others.`
    : "";
}

function createSessionRow(id, refresh) {
  const usage = new Usage();
  const link = createElement("a", { href: `#/sessions/${id}` });
  const [details, active] = [createElement("small"), createElement("span.muted")];
  const remove = createClickHandler(async () => {
    const description = "Its variables, files and history are deleted for good.";
    if (!(await requestConfirmation(`Delete ${link.textContent}?`, description, "Delete"))) return;
    await requestJson("DELETE", getSessionPath(id));
    refresh();
  });
  const cells = [
    [link, details],
    usage.status,
    usage.memory.node,
    usage.cpu.node,
    active,
    createIconButton("Delete session", "trash", remove),
  ];
  return {
    node: createElement(
      "tr",
      {},
      cells.map((cell) => createElement("td", {}, cell)),
    ),
    show(session) {
      link.textContent = formatSessionName(session);
      details.textContent = [id, formatMetadata(session.metadata, "name")]
        .filter(Boolean)
        .join(" · ");
      active.textContent = formatAge(session.last_active_at);
      usage.show(session);
    },
  };
}
