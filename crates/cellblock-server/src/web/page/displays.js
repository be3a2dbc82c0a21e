// Applies updates to an earlier cell's display. The history stores a cell's outputs as they were
// when it ended.

const MAX_DISPLAYS = 1000;

export class Displays {
  /** Maps display ID to execution ID to the original data, as JSON, and its latest update. */
  #displays = new Map();

  /** Returns the ids of the executions whose outputs have changed. */
  recordEvent(eventName, { execution_id, display_id, data, metadata }) {
    if (!display_id) return [];
    const occurrences = this.#displays.get(display_id) ?? new Map();
    if (eventName === "display" || occurrences.has(execution_id)) {
      occurrences.set(execution_id, { original: JSON.stringify(data) });
      this.#displays.set(display_id, occurrences);
    }
    if (this.#displays.size > MAX_DISPLAYS)
      this.#displays.delete(this.#displays.keys().next().value);
    const earlier = [...occurrences.keys()].filter((id) => id !== execution_id);
    for (const id of earlier) occurrences.get(id).update = { data, metadata };
    return earlier;
  }

  getOutputs({ id, outputs }) {
    const updated = [...this.#displays.values()]
      .map((occurrences) => occurrences.get(id))
      .filter((occurrence) => occurrence?.update);
    if (!updated.length) return outputs;
    return outputs.map((output) => {
      const json = JSON.stringify(output.data);
      const index = updated.findIndex(({ original }) => original === json);
      return index < 0 ? output : { ...output, ...updated.splice(index, 1)[0].update };
    });
  }
}
