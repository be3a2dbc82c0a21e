// Renders a subset of Markdown as elements. Embedded HTML stays text, and no resource is loaded.

import { createElement } from "./dom.js";

/** Longer text is shown unformatted. */
const MAX_MARKDOWN_LENGTH = 50_000;
const BLOCK_PATTERN = /^```.*\n([^]*?)^```|^(#{1,6}) (.*)|((?:^(?!```|#{1,6} ).+\n?)+)|^.+/gm;
const LIST_ITEM_PATTERN = /^ {0,8}(?:[-*+]|\d+\.) /m;
const INLINE_PATTERN = /`([^`\n]+)`|\*\*([^*\n]+)\*\*|\*([^*\s][^*\n]*)\*/g;

export function renderMarkdown(text) {
  if (text.length > MAX_MARKDOWN_LENGTH) return createElement("pre.text", {}, text);
  return [...text.matchAll(BLOCK_PATTERN)].flatMap(([block, code, hashes, heading]) => {
    if (code !== undefined) return createElement("pre.text", {}, code);
    if (hashes)
      return createElement(`h${Math.min(hashes.length + 1, 6)}`, {}, renderInline(heading));
    if (block.startsWith("|")) return createElement("pre.text", {}, block);
    const [lead, ...items] = block.split(LIST_ITEM_PATTERN);
    const first = block.match(LIST_ITEM_PATTERN)?.[0].match(/\d+/)?.[0];
    const entries = items.map((item) => createElement("li", {}, renderInline(item)));
    return [
      lead !== "" && createElement("p", {}, renderInline(lead)),
      items.length > 0 && createElement(first ? "ol" : "ul", { start: first }, entries),
    ];
  });
}

function renderInline(text) {
  // `split` gives plain text, then the pattern's three groups, and so on.
  const tags = [null, "code", "strong", "em"];
  return text.split(INLINE_PATTERN).map((part, index) => {
    const tag = tags[index % tags.length];
    return tag && part ? createElement(tag, {}, part) : part;
  });
}
