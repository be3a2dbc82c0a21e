// A cache of a session's executions.
//
// An event only triggers a refetch of the unfinished executions. Only the server therefore applies
// `\r`, clears, updates and output limits, and a reconnection needs no special handling.

import { fetchPages } from "./api.js";

/** The server's limit on history length. */
const MAX_EXECUTIONS = 20_000;

export const hasEnded = ({ status }) => status !== "queued" && status !== "running";

export class History {
  #session;
  #executions = new Map();
  /** The ID of the last execution that has ended, along with all before it. These are immutable. */
  #finishedCursor = null;

  constructor(session) {
    this.#session = session;
  }

  get all() {
    return [...this.#executions.values()];
  }

  async refresh() {
    try {
      await this.#fetch();
    } catch (error) {
      if (error.status !== 404 || !this.#finishedCursor) throw error;
      // The cursor's execution was evicted from the server's history.
      this.#finishedCursor = null;
      this.#executions.clear();
      await this.#fetch();
    }
  }

  async #fetch() {
    const { path, signal } = this.#session;
    const query = { format: "notebook", limit: 1000 };
    const unfinished = new Set();
    for await (const page of fetchPages(
      `${path}/executions`,
      query,
      signal,
      this.#finishedCursor,
    )) {
      for (const execution of page.executions) {
        const cached = this.#executions.get(execution.id);
        if (!cached || !hasEnded(cached)) this.#executions.set(execution.id, execution);
        if (!hasEnded(execution)) unfinished.add(execution.id);
        else if (!unfinished.size) this.#finishedCursor = execution.id;
      }
    }
    for (const [id, execution] of this.#executions) {
      // A server that was killed has no record of the cells that it was running.
      const isLost = !hasEnded(execution) && !unfinished.has(id);
      if (isLost || this.#executions.size > MAX_EXECUTIONS) this.#executions.delete(id);
    }
  }
}
