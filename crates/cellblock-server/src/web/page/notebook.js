// The list of cells. It renders only the latest, and scrolls to new output unless the user scrolled
// up.

import { requestJson } from "./api.js";
import { Cell } from "./cell.js";
import { reportFailure } from "./dialogs.js";
import { Displays } from "./displays.js";
import { reconcileChildren, createButton, createElement } from "./dom.js";
import { formatCount } from "./format.js";
import { History } from "./history.js";
import { throttle } from "./scheduling.js";

const CELL_PAGE_SIZE = 50;
/** The maximum number of cells that are appended while the user is scrolled up. */
const MAX_UNREAD_CELLS = 500;
const FOLLOW_THRESHOLD_PX = 40;
const REFRESH_INTERVAL_MS = 80;
const RETRY_DELAY_MS = 2000;

export class Notebook {
  #session;
  #composer;
  #history;
  #displays = new Displays();
  #cells = new Map();
  /** State that events report and the history does not store, by execution ID. */
  #annotations = new Map();
  #lastQueued = null;
  #visibleCount = CELL_PAGE_SIZE;
  #isFollowing = true;

  #list = createElement("div.cells");
  #empty = createElement("p.empty", {}, "Loading…");
  #earlier = createButton("Show earlier cells", null, () => this.#showEarlier(), {
    variant: "outlined",
  });
  #scroller = createElement("div.scroller");

  constructor(session, composer) {
    this.#session = session;
    this.#composer = composer;
    this.#history = new History(session);
    this.refresh = throttle(() => this.#load(), REFRESH_INTERVAL_MS, session.signal);
    this.#earlier.hidden = true;
    const column = createElement("div.column", {}, this.#earlier, this.#list, this.#empty);
    this.#scroller.append(column);
    this.node = createElement(
      "section.notebook",
      { "aria-label": "Notebook" },
      this.#scroller,
      composer?.node,
    );
    this.#followEnd(column);
    if (composer) {
      composer.getHistory = () => this.#history.all.map(({ code }) => code);
      composer.onRun = () => this.#jumpToEnd();
    }
  }

  findLastExecution() {
    return this.#history.all.findLast((each) => each.started_at && each.kernel_id === "main");
  }

  /** Interrupts whichever of the session's kernels are running a cell. */
  async stop() {
    const running = this.#history.all.filter(({ status }) => status === "running");
    const kernels = running.length ? running.map(({ kernel_id }) => kernel_id) : ["main"];
    for (const kernel_id of kernels) {
      await requestJson(
        "POST",
        `${this.#session.path}/interrupt?${new URLSearchParams({ kernel_id })}`,
      );
    }
  }

  recordQueued(id) {
    this.#lastQueued = id;
  }

  recordDisplay(eventName, event) {
    for (const id of this.#displays.recordEvent(eventName, event)) this.#annotate(id, {});
  }

  recordUndone(id) {
    this.#annotate(id, { isUndone: true });
  }

  recordLifecycleEvent(lifecycleLabel) {
    this.#annotate(this.#lastQueued ?? this.#history.all.at(-1)?.id, { lifecycleLabel });
  }

  #annotate(id, annotation) {
    this.#annotations.set(id, { ...this.#annotations.get(id), ...annotation });
  }

  async #load() {
    try {
      await this.#history.refresh();
    } catch (error) {
      if (error.status === 500) reportFailure(error);
      setTimeout(this.refresh, RETRY_DELAY_MS);
      return;
    }
    this.#render();
  }

  #render() {
    const all = this.#history.all;
    const [firstShown] = this.#cells.keys();
    const anchorIndex = this.#isFollowing ? -1 : all.findIndex(({ id }) => id === firstShown);
    const unreadCount =
      anchorIndex < 0
        ? 0
        : Math.min(all.length - anchorIndex, this.#visibleCount + MAX_UNREAD_CELLS);
    const shown = all.slice(-Math.max(this.#visibleCount, unreadCount));

    const getCell = (execution) =>
      this.#cells.get(execution.id) ?? new Cell(this.#session, execution, this.#composer);
    this.#cells = new Map(shown.map((execution) => [execution.id, getCell(execution)]));
    for (const execution of shown) {
      this.#cells
        .get(execution.id)
        .show(execution, this.#annotations.get(execution.id), this.#displays);
    }
    reconcileChildren(
      this.#list,
      [...this.#cells.values()].map((cell) => cell.node),
    );

    this.#earlier.hidden = shown.length === all.length;
    this.#earlier.lastChild.textContent = formatCount(all.length - shown.length, "earlier cell");
    this.#empty.hidden = all.length > 0;
    this.#empty.textContent = "No cells yet. Each one that is run in this session appears here.";
  }

  #showEarlier() {
    const anchor = this.#list.firstElementChild;
    const before = anchor.getBoundingClientRect().top;
    this.#visibleCount = this.#cells.size + CELL_PAGE_SIZE;
    this.#isFollowing = false;
    this.#render();
    this.#scroller.scrollTop += anchor.getBoundingClientRect().top - before;
  }

  #jumpToEnd() {
    this.#isFollowing = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #followEnd(column) {
    const scroller = this.#scroller;
    let previous = { top: 0, height: 0 };
    scroller.onscroll = () => {
      const { scrollTop: top, scrollHeight: height, clientHeight } = scroller;
      // The position also moves when output shrinks, which is not the user scrolling up.
      if (height - top - clientHeight < FOLLOW_THRESHOLD_PX) this.#isFollowing = true;
      else if (top < previous.top && height === previous.height) this.#isFollowing = false;
      previous = { top, height };
    };
    const observer = new ResizeObserver(() => this.#isFollowing && this.#jumpToEnd());
    observer.observe(column);
    observer.observe(scroller);
    this.#session.signal.addEventListener("abort", () => observer.disconnect());
  }
}
