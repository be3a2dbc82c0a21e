// Renders a cell's nbformat outputs. Markup and scripts go in a sandboxed iframe.

import { reconcileChildren, createButton, createElement, setChildren } from "./dom.js";
import { formatCount, formatValue } from "./format.js";
import { createFrameView } from "./frames.js";
import { renderMarkdown } from "./markdown.js";

const OUTPUT_PAGE_SIZE = 50;
const [HEAD_LENGTH, TAIL_LENGTH] = [2000, 10_000];

/** Each factory returns a view: a `node`, and a `show` function that renders content in it. */
const VIEW_FACTORIES = {
  text: createTextView,
  image: createImageView,
  markdown: createMarkdownView,
  frame: createFrameView,
};

export class Outputs {
  node = createElement("div.outputs");
  #outputs = [];
  #views = [];
  #limit = OUTPUT_PAGE_SIZE;
  #more = createButton("Show more outputs", null, () => this.#showMore(), { variant: "outlined" });

  show(outputs) {
    this.#outputs = outputs;
    // An error comes last, and must not be hidden behind many displays.
    const shown = outputs.filter(
      (each, index) => index < this.#limit || each.output_type === "error",
    );
    this.#views = shown.map((output, index) =>
      updateView(this.#views[index], describeOutput(output)),
    );
    const hiddenCount = outputs.length - shown.length;
    this.#more.lastChild.textContent = formatCount(hiddenCount, "more output");
    reconcileChildren(this.node, [
      ...this.#views.map(({ node }) => node),
      ...(hiddenCount ? [this.#more] : []),
    ]);
  }

  #showMore() {
    this.#limit += OUTPUT_PAGE_SIZE;
    this.show(this.#outputs);
  }
}

/** Reuses the `previous` view where possible, so that streaming output does not flicker. */
function updateView(previous, content) {
  const { view, kind, text } = content;
  const isSameKind = previous?.content.view === view && previous.content.kind === kind;
  if (isSameKind && previous.content.text === text) return previous;
  const needsFreshGlobals = kind === "script" || (kind === "html" && /<script/i.test(text));
  const current = isSameKind && !needsFreshGlobals ? previous : VIEW_FACTORIES[view](content);
  current.show(content);
  return { ...current, content };
}

function describeOutput(output) {
  if (output.output_type === "stream")
    return { view: "text", kind: output.name, text: output.text };
  if (output.output_type === "error") {
    const { ename, evalue, traceback } = output;
    const text = traceback.join("\n").replace(/^-{20,}\n.*Traceback.*\n/, "");
    return { view: "text", kind: "error", text: text || `${ename}: ${evalue}` };
  }
  return describeBundle(output.data, output.metadata);
}

function describeBundle(data, metadata) {
  const text = (type) =>
    Array.isArray(data[type]) ? data[type].join("") : formatValue(data[type] ?? "");
  const frame = (kind, text, hasWhiteBackground = false) => ({
    view: "frame",
    kind,
    text,
    hasWhiteBackground,
  });
  const result = (text) => ({ view: "text", kind: "result", text });

  const figure = data["application/vnd.plotly.v1+json"];
  if (figure) return frame("plotly", JSON.stringify(figure), true);
  if ("text/html" in data) return frame("html", text("text/html"));
  if ("image/svg+xml" in data) return frame("html", text("image/svg+xml"), true);
  const image = ["image/png", "image/jpeg", "image/gif", "image/webp"].find((type) => type in data);
  if (image) {
    const width = metadata?.[image]?.width;
    return { view: "image", kind: image, text: text(image), label: text("text/plain"), width };
  }
  if ("text/markdown" in data) return { view: "markdown", text: text("text/markdown") };
  if ("application/javascript" in data) return frame("script", text("application/javascript"));
  if ("application/json" in data) return result(JSON.stringify(data["application/json"], null, 2));
  // The `text/plain` of IPython's Math and Latex is only an object repr.
  if ("text/latex" in data && text("text/plain").startsWith("<IPython"))
    return result(text("text/latex"));
  return result("text/plain" in data ? text("text/plain") : `[${Object.keys(data).join(", ")}]`);
}

function createTextView({ kind }) {
  const node = createElement(`pre.text.${kind}`);
  let isExpanded = false;
  function show({ text }) {
    const wasAtEnd = node.isConnected && node.scrollHeight - node.scrollTop - node.clientHeight < 8;
    const hiddenCount = text.length - HEAD_LENGTH - TAIL_LENGTH;
    if (isExpanded || hiddenCount < HEAD_LENGTH) {
      setChildren(node, text);
    } else {
      const expand = () => {
        isExpanded = true;
        setChildren(node, text);
      };
      const more = createButton(
        `Show ${formatCount(hiddenCount, "more character")}`,
        null,
        expand,
        {
          variant: "outlined",
        },
      );
      setChildren(node, text.slice(0, HEAD_LENGTH), more, text.slice(-TAIL_LENGTH));
    }
    if (wasAtEnd) node.scrollTop = node.scrollHeight;
  }
  return { node, show };
}

function createImageView() {
  const node = createElement("img.white-background");
  function show({ kind, text, label, width }) {
    node.src = `data:${kind};base64,${text}`;
    node.alt = label;
    node.style.width = Number.isFinite(width) ? `${width}px` : "";
  }
  return { node, show };
}

function createMarkdownView() {
  const node = createElement("div.prose");
  return { node, show: ({ text }) => setChildren(node, renderMarkdown(text)) };
}
