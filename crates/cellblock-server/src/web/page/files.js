// The workspace's files. They are shown and downloaded through signed links.

import { requestJson, getFilePath } from "./api.js";
import { createClickHandler, requestConfirmation, openDialog } from "./dialogs.js";
import {
  createButton,
  downloadUrl,
  createElement,
  createIconButton,
  createKeyedList,
} from "./dom.js";
import { formatBytes } from "./format.js";
import { throttle } from "./scheduling.js";
import { Uploads } from "./uploads.js";

const MAX_FILES = 1000;
const LINK_LIFETIME_S = 300;
const IMAGE_PATTERN = /\.(avif|gif|jpe?g|png|svg|webp)$/i;

async function createLink(session, path) {
  const body = { path, expires_in_s: LINK_LIFETIME_S };
  return (await requestJson("POST", `${session.path}/links`, { body })).url;
}

/** Shows an image, and downloads anything else. */
export async function openFile(session, path) {
  if (!IMAGE_PATTERN.test(path)) return downloadUrl(await createLink(session, path));
  const image = createElement("img.white-background", {
    src: await createLink(session, path),
    alt: path,
  });
  const save = createClickHandler(async () => downloadUrl(await createLink(session, path)));
  openDialog(
    path,
    image,
    createElement(
      "footer",
      {},
      createButton("Download", "download", save, { variant: "outlined" }),
    ),
  );
}

export function createFilesPanel(session) {
  const [list, note] = [createElement("ul.files"), createElement("p.note")];
  const showFiles = createKeyedList(list, (file) => createFileRow(session, file));
  const uploads = new Uploads(session);

  async function loadFiles() {
    try {
      const route = `${session.path}/files?limit=${MAX_FILES}`;
      const { files, next } = await requestJson("GET", route, { signal: session.signal });
      showFiles(files.map(({ path, size }) => ({ path, size })));
      if (next) note.textContent = `These are the first ${MAX_FILES} files.`;
      else if (session.canWrite) note.textContent = "Drop files or directories here to upload them.";
      else note.textContent = files.length ? "" : "No files.";
    } catch (error) {
      note.textContent = error.message;
    }
  }

  const picker = createElement("input", { type: "file", multiple: true, hidden: true });
  picker.onchange = () => {
    uploads.add([...picker.files].map((file) => ({ path: file.name, file })));
    picker.value = "";
  };
  const uploadControls = session.canWrite && [
    createIconButton("Upload files", "upload", () => picker.click()),
    picker,
  ];
  const heading = createElement("header", {}, createElement("h2", {}, "Files"), uploadControls);
  return {
    node: createElement(
      "section.panel",
      { "aria-label": "Files" },
      heading,
      uploads.node,
      list,
      note,
    ),
    refresh: throttle(loadFiles, 500, session.signal),
    upload: (files) => uploads.add(files),
  };
}

function createFileRow(session, { path, size }) {
  const remove = createClickHandler(async () => {
    if (await requestConfirmation(`Delete ${path}?`, "This cannot be undone.", "Delete")) {
      await requestJson("DELETE", getFilePath(session.id, path));
    }
  });
  const nameStart = path.lastIndexOf("/") + 1;
  const directory = createElement("span.muted", {}, path.slice(0, nameStart));
  const open = createElement(
    "button.row",
    { onclick: createClickHandler(() => openFile(session, path)), title: path },
    createElement("span.name", {}, directory, path.slice(nameStart)),
    createElement("span.size", {}, formatBytes(size)),
  );
  return createElement(
    "li",
    {},
    open,
    session.canWrite && createIconButton(`Delete ${path}`, "trash", remove),
  );
}
