// Toasts, confirmation prompts and modal dialogs.

import { createButton, createElement, createIconButton } from "./dom.js";

const TOAST_DURATION_MS = 8000;
const MAX_TOASTS = 3;

export function showToast(message, variant = "plain") {
  const toasts = document.getElementById("toasts");
  const node = createElement(`p.toast.${variant}`, { onclick: () => node.remove() }, message);
  toasts.append(node);
  if (toasts.children.length > MAX_TOASTS) toasts.firstChild.remove();
  setTimeout(() => node.remove(), TOAST_DURATION_MS);
}

export function reportFailure(error) {
  // The sign-in form explains a 401.
  if (error.name !== "AbortError" && error.status !== 401) showToast(error.message, "failure");
}

/** Returns a handler that runs `task`, reports its failure, and ignores clicks while it runs. */
export function createClickHandler(task) {
  let isRunning = false;
  return async (event) => {
    if (isRunning) return;
    const control = event?.currentTarget;
    isRunning = true;
    control?.setAttribute("aria-busy", "true");
    await task().catch(reportFailure);
    control?.removeAttribute("aria-busy");
    isRunning = false;
  };
}

export function openDialog(title, ...content) {
  const close = createIconButton("Close", "close", () => dialog.close());
  const heading = createElement("header", {}, createElement("h2", {}, title), close);
  const dialog = createElement(
    "dialog",
    { "aria-label": title, closedby: "any" },
    heading,
    ...content,
  );
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Resolves to true if the user accepted. */
export function requestConfirmation(question, description, acceptLabel) {
  const cancel = createButton("Cancel", null, () => dialog.close(), { variant: "outlined" });
  const accept = createButton(acceptLabel, null, () => dialog.close("yes"), { variant: "danger" });
  const footer = createElement("footer", {}, cancel, accept);
  const dialog = openDialog(question, createElement("p.description", {}, description), footer);
  cancel.focus();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"));
  });
}
