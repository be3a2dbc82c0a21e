// The sandboxed frame in which a cell's HTML, SVG and scripts run.
//
// It has an opaque origin and no network. The page accepts one value from it: its height.

import { request } from "./api.js";
import { createElement } from "./dom.js";

const MAX_HEIGHT_PX = 1200;

let plotly = null;

function fetchPlotly() {
  plotly ??= request("GET", "/page/plotly.js").then((response) => response.blob());
  plotly.catch(() => (plotly = null));
  return plotly;
}

export function createFrameView({ kind }) {
  const node = createElement(`iframe.${kind}`, {
    sandbox: "allow-scripts",
    allow: "focus-without-user-activation 'none'",
    loading: "lazy",
    title: "Output",
    src: "/page/frame",
  });
  let [port, latest] = [null, null];

  async function sendContent() {
    if (!port) return;
    try {
      const library = kind === "plotly" ? await fetchPlotly() : null;
      port.postMessage({ ...latest, library });
    } catch (error) {
      node.replaceWith(
        createElement("p.notice", {}, `This chart cannot be drawn. ${error.message}`),
      );
    }
  }

  function connect() {
    const channel = new MessageChannel();
    port = channel.port1;
    port.onmessage = ({ data }) => {
      if (Number.isFinite(data)) node.style.height = `${Math.min(data, MAX_HEIGHT_PX)}px`;
    };
    // An opaque origin cannot be named in `targetOrigin`.
    node.contentWindow.postMessage(null, "*", [channel.port2]);
    sendContent();
  }

  node.addEventListener("load", connect, { once: true });
  function show(content) {
    latest = content;
    node.classList.toggle("white-background", content.hasWhiteBackground);
    sendContent();
  }
  return { node, show };
}
