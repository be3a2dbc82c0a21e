// Renders one execution: its code, outputs and status.

import { requestJson } from "./api.js";
import { createClickHandler } from "./dialogs.js";
import { createElement, setChildren, createIcon, createIconButton } from "./dom.js";
import { openFile } from "./files.js";
import { formatCount, formatDuration, formatMetadata } from "./format.js";
import { highlightCode } from "./highlight.js";
import { hasEnded } from "./history.js";
import { Outputs } from "./outputs.js";

const MAX_FILES = 8;
const STATUS_LABELS = {
  queued: "Queued",
  running: "Running",
  error: "Failed",
  timeout: "Timed out",
  interrupted: "Interrupted",
  out_of_memory: "Out of memory",
  crashed: "Crashed",
};
const VARIABLE_LABELS = {
  rolled_back: "Variables rolled back",
  restored: "Variables restored",
  lost: "Variables lost",
};

export class Cell {
  #session;
  #rendered = {};
  #number = createElement("span.number");
  #badges = createElement("span.badges");
  #outputs = new Outputs();
  #footer = createElement("div.cell-footer");
  #lifecycleLabel = createElement("p.lifecycle-event");
  #cancel;

  constructor(session, { id, code }, composer) {
    this.#session = session;
    const cancel = createClickHandler(() =>
      requestJson("POST", `${session.path}/executions/${id}/cancel`),
    );
    this.#cancel = createIconButton("Cancel this cell", "stop", cancel);
    const edit = createIconButton("Edit and run again", "edit", () => composer.insert(code));
    const controls = composer && createElement("span.controls", {}, edit, this.#cancel);
    const source = createElement(
      "div.source",
      {},
      createElement("pre.code", {}, highlightCode(code)),
      this.#badges,
      controls,
    );
    const body = createElement("div.body", {}, source, this.#outputs.node, this.#footer);
    this.node = createElement("article.cell", {}, this.#number, body, this.#lifecycleLabel);
  }

  show(execution, annotations, displays) {
    if (execution === this.#rendered.execution && annotations === this.#rendered.annotations)
      return;
    this.#rendered = { execution, annotations };
    const { status, execution_count: number } = execution;
    this.node.dataset.status = status;
    this.node.ariaLabel = `Cell ${number ?? status}`;
    this.node.classList.toggle("undone", Boolean(annotations?.isUndone));
    this.#number.textContent = number ?? "·";
    this.#cancel.hidden = hasEnded(execution);
    this.#lifecycleLabel.textContent = annotations?.lifecycleLabel ?? "";
    setChildren(this.#badges, createBadges(execution, annotations));
    this.#outputs.show(displays.getOutputs(execution));
    setChildren(
      this.#footer,
      execution.notices.map(({ message }) => createElement("p.notice", {}, message)),
      createFileChips(this.#session, execution.files),
    );
  }
}

function createBadges(execution, annotations) {
  const { status, variables, metadata, kernel_id, started_at, duration_ms } = execution;
  const createBadge = (text, variant) =>
    text && createElement(`span.badge.${variant}`, { title: text }, text);
  const time = hasEnded(execution) && started_at && formatDuration(duration_ms);
  return [
    createBadge(formatMetadata(metadata) || null, "label"),
    createBadge(kernel_id !== "main" && `kernel ${kernel_id}`, "label"),
    createBadge(STATUS_LABELS[status], { queued: "label", running: "active" }[status] ?? "failure"),
    createBadge(VARIABLE_LABELS[variables], "warning"),
    createBadge(annotations?.isUndone && "Undone", "warning"),
    time && createElement("time", { title: new Date(started_at).toLocaleString() }, time),
  ];
}

function createFileChips(session, files) {
  const written = files.filter(({ change }) => change !== "deleted");
  const chips = written.slice(0, MAX_FILES).map(({ path, change }) => {
    const attributes = {
      onclick: createClickHandler(() => openFile(session, path)),
      title: `${path}, ${change}`,
    };
    return createElement(
      "button.chip",
      attributes,
      createIcon("file"),
      createElement("span", {}, path),
    );
  });
  const hiddenCount = written.length - chips.length;
  return [
    ...chips,
    hiddenCount > 0 &&
      createElement("span.muted", {}, `and ${formatCount(hiddenCount, "more file")}`),
  ];
}
