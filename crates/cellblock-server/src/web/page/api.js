// The native API's client. The token is stored per tab, and is sent only in a header.

const TOKEN_STORAGE_KEY = "cellblock.token";

export const token = {
  get: () => sessionStorage.getItem(TOKEN_STORAGE_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_STORAGE_KEY, value),
  clear: () => sessionStorage.removeItem(TOKEN_STORAGE_KEY),
};

export const getAuthorization = () => `Bearer ${token.get()}`;

export class ApiError extends Error {
  constructor(status, body) {
    let error = { message: `the server returned status ${status}` };
    try {
      error = JSON.parse(body).error ?? error;
    } catch {
      // The body is not JSON, such as a proxy's error page.
    }
    const text = error.hint ? `${error.message}; ${error.hint}` : error.message;
    super(text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()));
    this.status = status;
  }
}

export async function request(method, path, { body, signal } = {}) {
  const headers = { Authorization: getAuthorization(), "Content-Type": "application/json" };
  const options = { method, headers, body: body && JSON.stringify(body), signal };
  const response = await fetch(path, options).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached");
  });
  if (response.ok) return response;
  const apiError = new ApiError(response.status, await response.text());
  if (apiError.status === 401) signOut(apiError.message);
  throw apiError;
}

export async function requestJson(method, path, options) {
  const text = await (await request(method, path, options)).text();
  return text ? parseJson(text) : null;
}

/** Parses JSON. An integer above 2^53 becomes raw JSON, so `JSON.stringify` keeps its digits. */
export function parseJson(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context) =>
    Math.abs(typeof value === "number" && value) > Number.MAX_SAFE_INTEGER && context?.source
      ? JSON.rawJSON(context.source)
      : value,
  );
}

/** Yields each page of a list, starting at the cursor `after`. */
export async function* fetchPages(path, query, signal, after = null) {
  do {
    const search = new URLSearchParams({ ...query, ...(after && { after }) });
    const page = await requestJson("GET", `${path}?${search}`, { signal });
    yield page;
    after = page.next;
  } while (after);
}

export const getSessionPath = (id) => `/v1/sessions/${encodeURIComponent(id)}`;

export const getFilePath = (id, path) =>
  `${getSessionPath(id)}/files/${path.split("/").map(encodeURIComponent).join("/")}`;

export function signOut(reason) {
  if (token.get() === null) return;
  token.clear();
  dispatchEvent(new CustomEvent("signedout", { detail: reason }));
}
