// Throttling and polling, which limit the load on the page and the server.

const MAX_DELAY_MS = 3000;

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Returns a function that schedules `task`. Calls during a run are coalesced into one more run,
 * after a delay of twice the run's duration, from `minDelayMs` to `MAX_DELAY_MS`.
 */
export function throttle(task, minDelayMs, signal) {
  let [isRunning, isRequested] = [false, false];
  return async () => {
    isRequested = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isRequested && !signal.aborted) {
        isRequested = false;
        const start = performance.now();
        await task();
        await sleep(Math.max(minDelayMs, Math.min(2 * (performance.now() - start), MAX_DELAY_MS)));
      }
    } finally {
      isRunning = false;
    }
  };
}

/** Calls `task` now, and then at intervals while the tab is visible. */
export function startPolling(task, intervalMs, signal) {
  const timer = setInterval(() => document.hidden || task(), intervalMs);
  signal.addEventListener("abort", () => clearInterval(timer));
  task();
}
