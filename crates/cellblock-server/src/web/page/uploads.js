// The upload queue, its progress display, and drag and drop.

import { ApiError, getAuthorization, requestJson, getFilePath } from "./api.js";
import { requestConfirmation, reportFailure } from "./dialogs.js";
import { createElement, setChildren, createIconButton } from "./dom.js";
import { formatCount } from "./format.js";

const MAX_FILES = 10_000;

export class Uploads {
  node = createElement("div.upload");
  #session;
  #queue = Promise.resolve();

  constructor(session) {
    this.#session = session;
  }

  /** Queues a list of `{path, file}`. The first failure cancels the rest of the list. */
  add(files) {
    const send = async () => {
      if (!(await this.#confirmOverwrite(files))) return;
      for (const [index, file] of files.entries()) await this.#send(file, files.length - index - 1);
    };
    this.#queue = this.#queue
      .then(send)
      .catch(reportFailure)
      .finally(() => setChildren(this.node));
  }

  async #confirmOverwrite(files) {
    const existingPaths = [];
    for (const { path } of files) if (await this.#exists(path)) existingPaths.push(path);
    if (!existingPaths.length) return true;
    const subject =
      existingPaths.length === 1 ? existingPaths[0] : formatCount(existingPaths.length, "file");
    return requestConfirmation(
      `Replace ${subject}?`,
      "The session’s own copy is overwritten.",
      "Replace",
    );
  }

  #exists(path) {
    const handleNotFound = (error) => (error.status === 404 ? false : Promise.reject(error));
    return requestJson("HEAD", getFilePath(this.#session.id, path)).then(
      () => true,
      handleNotFound,
    );
  }

  /** Unlike fetch, XMLHttpRequest reports progress. */
  #send({ path, file }, remainingCount) {
    const transfer = new XMLHttpRequest();
    const progress = createElement("progress", {
      max: file.size || 1,
      value: 0,
      "aria-label": path,
    });
    const label = createElement(
      "span.name",
      {},
      remainingCount ? `${path} and ${remainingCount} more` : path,
    );
    setChildren(
      this.node,
      label,
      createIconButton("Cancel the upload", "close", () => transfer.abort()),
      progress,
    );
    return new Promise((resolve, reject) => {
      const fail = (cause) => reject(new Error(`${path} was not uploaded. ${cause}`));
      transfer.upload.onprogress = ({ loaded }) => (progress.value = loaded);
      transfer.onload = () => {
        if (transfer.status === 201) resolve();
        else fail(new ApiError(transfer.status, transfer.responseText).message);
      };
      transfer.onerror = () => fail("The connection broke.");
      transfer.onabort = () => reject(new DOMException("cancelled", "AbortError"));
      transfer.open("PUT", getFilePath(this.#session.id, path));
      transfer.setRequestHeader("Authorization", getAuthorization());
      transfer.send(file);
    });
  }
}

export function acceptDrops(zone, upload) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  zone.ondragover = (event) => zone.classList.toggle("dropping", hasFiles(event));
  zone.ondragleave = ({ relatedTarget }) => {
    if (!zone.contains(relatedTarget)) zone.classList.remove("dropping");
  };
  zone.ondrop = (event) => {
    zone.classList.remove("dropping");
    if (hasFiles(event)) listDroppedFiles(event.dataTransfer).then(upload, reportFailure);
  };
}

async function listDroppedFiles({ items }) {
  // The DataTransfer items are invalidated at the first `await`.
  const dropped = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  const files = [];
  for (const { entry, file } of dropped) {
    if (entry?.isDirectory) await collectFiles(entry, files);
    else files.push({ path: file.name, file });
  }
  return files;
}

async function collectFiles(directory, files) {
  const reader = directory.createReader();
  const readBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let batch = await readBatch(); batch.length; batch = await readBatch()) {
    for (const entry of batch) {
      if (files.length >= MAX_FILES)
        throw new Error(`A drop may hold ${formatCount(MAX_FILES, "file")}`);
      if (entry.isDirectory) {
        await collectFiles(entry, files);
      } else {
        const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
        files.push({ path: entry.fullPath.slice(1), file });
      }
    }
  }
}
