// The kernel's variables, and a table's rows.

import { requestJson } from "./api.js";
import { createClickHandler, openDialog } from "./dialogs.js";
import { createButton, createElement, setChildren, createKeyedList } from "./dom.js";
import { formatBytes, formatCount, formatValue } from "./format.js";
import { throttle } from "./scheduling.js";

const MAX_VARIABLES = 500;
const ROW_PAGE_SIZE = 50;
const MAX_COLUMNS = 200;

export function createVariablesPanel(session) {
  const [list, note] = [createElement("ul.variables"), createElement("p.note")];
  const showVariables = createKeyedList(list, (variable) => createVariableRow(session, variable));
  let isStale = true;

  async function loadVariables() {
    isStale = false;
    try {
      const { variables } = await requestJson("GET", `${session.path}/variables`, {
        signal: session.signal,
      });
      showVariables(variables.slice(0, MAX_VARIABLES));
      const hiddenCount = variables.length - MAX_VARIABLES;
      setChildren(
        note,
        !variables.length && "None yet.",
        hiddenCount > 0 && `And ${formatCount(hiddenCount, "other")}.`,
      );
    } catch (error) {
      // The kernel has become busy, so this is tried again when it is idle.
      if (error.status === 409) isStale = true;
      else setChildren(note, error.message);
    }
  }

  const resumeButton = createButton("Wake it", null, createClickHandler(loadVariables), {
    variant: "outlined",
  });
  const refresh = throttle(
    async () => session.info.status === "idle" && isStale && loadVariables(),
    500,
    session.signal,
  );
  const heading = createElement("header", {}, createElement("h2", {}, "Variables"));
  return {
    node: createElement("section.panel", { "aria-label": "Variables" }, heading, list, note),
    markStale: () => (isStale = true),
    /** Listing variables resumes a hibernated session, which viewing the page must not do. */
    refreshIfStale() {
      if (session.info.status !== "hibernated") return refresh();
      showVariables([]);
      if (!note.contains(resumeButton))
        setChildren(note, "The session is hibernated.", session.canWrite && resumeButton);
    },
  };
}

function createVariableRow(session, { name, type, summary }) {
  const onclick = createClickHandler(() => openVariable(session, name));
  const shortSummary = summary.replace(/^(\d+) rows x (\d+) columns .*/s, (_, rows, columns) =>
    [formatCount(Number(rows), "row"), formatCount(Number(columns), "column")].join(" × "),
  );
  const row = createElement(
    "button.row",
    { onclick, title: type },
    createElement("span.name", {}, name),
    createElement("span.size", {}, type.split(".").at(-1)),
    summary !== `<${type}>` && createElement("span.summary", {}, shortSummary),
  );
  return createElement("li", {}, row);
}

async function openVariable(session, name) {
  const route = `${session.path}/variables/${encodeURIComponent(name)}`;
  const fetchPage = (offset) =>
    requestJson("GET", `${route}?offset=${offset}&limit=${ROW_PAGE_SIZE}`);
  let page = await fetchPage(0);
  const details = createElement("p.muted", {}, `${page.type} · ${formatBytes(page.bytes)}`);
  if (!page.schema) return openDialog(name, details, createElement("pre.text", {}, page.summary));

  // Pages of wide rows have fewer rows, so earlier offsets are stored, not computed.
  const offsets = [];
  const [rows, rangeLabel] = [
    createElement("div.rows", { tabindex: 0 }),
    createElement("span.muted.spacer"),
  ];
  const createPageButton = (label, task) =>
    createButton(label, null, createClickHandler(task), { variant: "outlined" });
  const previous = createPageButton("Previous", async () => {
    page = await fetchPage(offsets.at(-1));
    offsets.pop();
    show();
  });
  const next = createPageButton("Next", async () => {
    const { offset } = page;
    page = await fetchPage(page.next_offset);
    offsets.push(offset);
    show();
  });
  function show() {
    setChildren(rows, createTable(page));
    rows.scrollTop = 0;
    const { offset, total_rows, total_columns } = page;
    const range = page.rows.length ? `${offset + 1}–${offset + page.rows.length} of ` : "";
    const columnNote =
      total_columns > MAX_COLUMNS ? `, first ${MAX_COLUMNS} of ${total_columns} columns` : "";
    rangeLabel.textContent = range + formatCount(total_rows, "row") + columnNote;
    previous.disabled = !offsets.length;
    next.disabled = page.next_offset === null;
  }
  show();
  openDialog(name, details, rows, createElement("footer", {}, rangeLabel, previous, next));
}

function createTable({ schema, rows }) {
  const columns = schema.slice(0, MAX_COLUMNS);
  const columnClasses = columns.map(({ type }) =>
    /^(u?int|float|double|decimal)/i.test(type) ? ".numeric" : "",
  );
  const headings = columns.map(({ name, type }, column) =>
    createElement(`th${columnClasses[column]}`, {}, name, createElement("small", {}, type)),
  );
  const createCell = (value, columnClass) =>
    value === null
      ? createElement(`td.muted${columnClass}`, {}, "null")
      : createElement(`td${columnClass}`, {}, formatValue(value));
  const body = rows.map((row) =>
    createElement(
      "tr",
      {},
      columnClasses.map((columnClass, column) => createCell(row[column], columnClass)),
    ),
  );
  return createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, headings)),
    createElement("tbody", {}, body),
  );
}
