// A session's status, memory and CPU.

import { createElement } from "./dom.js";
import { formatBytes } from "./format.js";

/** CPU utilization over a shorter interval is mostly noise. */
const MIN_SAMPLE_INTERVAL_MS = 900;

class Meter {
  #value = createElement("span.value");
  #bar = createElement("span");

  constructor(name) {
    const track = createElement("span.track", {}, this.#bar);
    this.node = createElement(
      "span.meter",
      {},
      createElement("span.name", {}, name),
      track,
      this.#value,
    );
  }

  show(text, fraction = 0, title = "") {
    this.#value.textContent = text;
    this.#bar.style.width = `${Math.min(fraction, 1) * 100}%`;
    this.node.classList.toggle("high", fraction > 0.85);
    this.node.title = title;
  }
}

export class Usage {
  status = createElement("span.status");
  memory = new Meter("Memory");
  cpu = new Meter("CPU");
  #sample = null;

  showStatus(status) {
    this.status.dataset.status = status;
    this.status.textContent = status[0].toUpperCase() + status.slice(1);
  }

  show({ status, usage, limits }) {
    this.showStatus(status);
    if (!usage) {
      this.#sample = null;
      this.memory.show("–");
      this.cpu.show("–");
      return;
    }
    const [used, limit] = [usage.memory_mb, limits.memory_mb].map((size) =>
      formatBytes(size * 2 ** 20),
    );
    this.memory.show(used, usage.memory_mb / limits.memory_mb, `${used} of ${limit}`);

    const [before, now] = [this.#sample, { at: performance.now(), seconds: usage.cpu_s }];
    if (before && now.at - before.at < MIN_SAMPLE_INTERVAL_MS) return;
    this.#sample = now;
    if (!before) return this.cpu.show("–");
    const cpus = (Math.max(now.seconds - before.seconds, 0) * 1000) / (now.at - before.at);
    const title = `${cpus.toFixed(2)} of ${limits.cpus} CPUs`;
    this.cpu.show(`${Math.round(cpus * 100)}%`, cpus / limits.cpus, title);
  }
}
