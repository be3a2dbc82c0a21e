// Signing in, by the server's link or with a pasted token.

import { requestJson, signOut, token } from "./api.js";
import { createElement, createIconButton, createLogo } from "./dom.js";

/** Exchanges the code in the URL fragment for a token. Returns true if it did. */
export async function redeemLink() {
  const code = location.hash.match(/^#code=(.*)/)?.[1];
  if (!code) return false;
  history.replaceState(null, "", location.pathname);
  try {
    token.set((await requestJson("POST", "/page/sign-in", { body: { code } })).token);
    return true;
  } catch (error) {
    // An invalid code is harmless if the tab already has a token.
    if (token.get()) return false;
    throw error;
  }
}

export function createSignInView(errorMessage, onToken) {
  const field = createElement("input", {
    id: "token",
    type: "password",
    autocomplete: "off",
    autofocus: true,
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    title: "A token is printable ASCII with no spaces",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(field.value.trim());
    onToken();
  };
  const form = createElement(
    "form",
    { onsubmit },
    createLogo(),
    createElement("h1", {}, "Sign in to Cellblock"),
    createElement("p.muted", {}, "Paste the server’s token, or the token of one session."),
    createElement("label", { for: "token" }, "Token"),
    field,
    errorMessage && createElement("p.form-error", { role: "alert" }, errorMessage),
    createElement("button.primary", {}, "Sign in"),
  );
  return createElement("main.sign-in", {}, form);
}

export function createSignOutButton() {
  return createIconButton("Sign out", "signOut", () => {
    signOut();
    // Drafts are kept when a token expires, but are cleared on an explicit sign-out.
    sessionStorage.clear();
  });
}
