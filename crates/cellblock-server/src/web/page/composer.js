// The cell editor: a transparent textarea over a syntax-highlighted copy of its text.

import { requestJson } from "./api.js";
import { reportFailure } from "./dialogs.js";
import { createButton, createElement, setChildren } from "./dom.js";
import { highlightCode } from "./highlight.js";

const INDENT = "    ";
const MAX_DRAFT_LENGTH = 100_000;

export class Composer {
  /** Returns the code of the earlier cells. */
  getHistory = () => [];
  onRun = () => {};

  #session;
  #draftKey;
  #highlightLayer = createElement("pre.code", { "aria-hidden": "true" });
  #textarea = createElement("textarea.code", {
    "aria-label": "Code",
    "aria-description": "Shift-Enter runs it. Escape and then Tab leaves the editor.",
    placeholder: "Write code…",
    rows: 1,
    autofocus: true,
    autocapitalize: "off",
    spellcheck: "false",
  });
  /** Cells are sent one at a time, so that they run in the order they were typed. */
  #sendQueue = Promise.resolve();
  #historyOffset = 0;
  #tabMovesFocus = false;

  constructor(session) {
    this.#session = session;
    this.#draftKey = `cellblock.draft.${session.id}`;
    this.#textarea.onkeydown = (event) => this.#onKey(event);
    this.#textarea.oninput = () => {
      this.#historyOffset = 0;
      this.#handleChange();
    };
    this.#setCode(sessionStorage.getItem(this.#draftKey) ?? "");
    const editor = createElement(
      "div.editor",
      {},
      createElement("div", {}, this.#highlightLayer, this.#textarea),
    );
    const run = createButton("Run", "run", () => this.#runCell(), { variant: "primary" });
    const hint = createElement("kbd", { "aria-hidden": "true" }, "Shift + Enter");
    this.node = createElement("div.composer", {}, createElement("div.box", {}, editor, hint, run));
  }

  /** Appends `code` to the editor's text. */
  insert(code) {
    this.#setCode([this.#textarea.value, code].filter(Boolean).join("\n"));
    this.#textarea.focus();
  }

  #setCode(code) {
    this.#textarea.value = code;
    this.#handleChange();
  }

  #handleChange() {
    const code = this.#textarea.value;
    // A trailing empty line in a `pre` has no height without an extra line break.
    setChildren(this.#highlightLayer, highlightCode(code), "\n");
    if (code && code.length <= MAX_DRAFT_LENGTH) sessionStorage.setItem(this.#draftKey, code);
    else sessionStorage.removeItem(this.#draftKey);
  }

  #runCell() {
    const code = this.#textarea.value;
    this.#textarea.focus();
    if (!code.trim()) return;
    this.#historyOffset = 0;
    this.#setCode("");
    this.onRun();
    const send = () =>
      requestJson("POST", `${this.#session.path}/execute`, { body: { code, wait: false } });
    this.#sendQueue = this.#sendQueue.then(send).catch((error) => {
      this.insert(code);
      reportFailure(error);
    });
  }

  #onKey(event) {
    const { key, shiftKey, ctrlKey, metaKey, isComposing } = event;
    const { value, selectionStart } = this.#textarea;
    const tabMovesFocus = this.#tabMovesFocus || shiftKey || !value;
    this.#tabMovesFocus = key === "Escape";
    if (isComposing) return;
    const isBrowsing = !value || this.#historyOffset > 0;
    const [before, after] = [value.slice(0, selectionStart), value.slice(selectionStart)];
    if (key === "Enter" && (shiftKey || ctrlKey || metaKey)) this.#runCell();
    else if (key === "Enter") this.#insertText(`\n${computeIndent(before)}`);
    else if (key === "Tab" && !tabMovesFocus) this.#indent();
    else if (key === "ArrowUp" && isBrowsing && !before.includes("\n")) this.#navigateHistory(1);
    else if (key === "ArrowDown" && isBrowsing && !after.includes("\n")) this.#navigateHistory(-1);
    else return;
    event.preventDefault();
  }

  #indent() {
    const { value, selectionStart, selectionEnd } = this.#textarea;
    if (selectionStart === selectionEnd) return this.#insertText(INDENT);
    const start = value.slice(0, selectionStart).lastIndexOf("\n") + 1;
    const indented = value.slice(start, selectionEnd).replace(/^(?=.)/gm, INDENT);
    this.#textarea.selectionStart = start;
    this.#insertText(indented);
    this.#textarea.selectionStart = start;
  }

  /** Unlike setting the value, this keeps the browser's undo history. */
  #insertText(text) {
    document.execCommand("insertText", false, text);
  }

  #navigateHistory(steps) {
    const history = this.getHistory();
    this.#historyOffset = Math.max(0, Math.min(this.#historyOffset + steps, history.length));
    this.#setCode(history[history.length - this.#historyOffset] ?? "");
  }
}

function computeIndent(before) {
  const line = before.slice(before.lastIndexOf("\n") + 1);
  return line.match(/^[ \t]*/)[0] + (line.trimEnd().endsWith(":") ? INDENT : "");
}
