// Selects the view from the token's permissions and the URL fragment.

import { requestJson, token } from "./api.js";
import { setChildren } from "./dom.js";
import { createSessionView } from "./session.js";
import { createSessionsView } from "./sessions.js";
import { redeemLink, createSignInView } from "./sign-in.js";

let permissions = null;
let viewController = new AbortController();

/** Shows the view that `build` returns. Its signal aborts when the view is replaced. */
function showView(build) {
  viewController.abort();
  viewController = new AbortController();
  document.title = "Cellblock";
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  setChildren(document.getElementById("view"), build(viewController.signal));
  document.querySelector("[autofocus]")?.focus();
}

function showSignIn(errorMessage) {
  permissions = null;
  showView(() => createSignInView(errorMessage, routeToView));
}

async function routeToView() {
  try {
    if (await redeemLink()) permissions = null;
    if (!token.get()) return showSignIn();
    permissions ??= await requestJson("GET", "/page/rights");
  } catch (error) {
    return showSignIn(error.message);
  }
  const id = permissions.session ?? location.hash.match(/^#\/sessions\/([\w-]+)$/)?.[1];
  showView((signal) =>
    id ? createSessionView(id, permissions, signal) : createSessionsView(signal),
  );
}

addEventListener("hashchange", routeToView);
addEventListener("signedout", ({ detail }) => showSignIn(detail));
// By default, the browser navigates to a file that is dropped outside a drop zone.
for (const name of ["dragenter", "dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
routeToView();
