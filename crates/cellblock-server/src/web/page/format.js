// Formats numbers, times and metadata for display.

export const formatCount = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function formatBytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), units.length - 1);
  const scaled = size / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${units[power]}`;
}

export function formatDuration(milliseconds) {
  if (milliseconds < 999.5) return `${Math.max(1, Math.round(milliseconds))} ms`;
  if (milliseconds < 60_000) return `${(milliseconds / 1000).toFixed(1)} s`;
  const seconds = Math.round(milliseconds / 1000);
  return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

export function formatAge(timestamp) {
  const minutes = Math.floor((Date.now() - Date.parse(timestamp)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 1440) return `${formatCount(Math.floor(minutes / 60), "hour")} ago`;
  return `${formatCount(Math.floor(minutes / 1440), "day")} ago`;
}

export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export const formatSessionName = ({ id, metadata }) =>
  formatValue(metadata?.name || id.slice(0, 8));

/** Formats `metadata` as one line, without the key `except`. */
export const formatMetadata = (metadata, except) =>
  Object.entries(metadata ?? {})
    .filter(([key]) => key !== except)
    .map(([key, value]) => `${key}: ${formatValue(value)}`)
    .join(" · ");
