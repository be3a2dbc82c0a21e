// Builds elements. A string among the children is always text.

/**
 * Example: `createElement("p.note", {title: "…", onclick}, "text", child)`. Attributes and children
 * that are false, null or undefined are omitted.
 */
export function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (isPresent(value)) node.setAttribute(name, value === true ? "" : value);
  }
  setChildren(node, ...children);
  return node;
}

export function setChildren(node, ...children) {
  node.replaceChildren(...children.flat().filter(isPresent));
}

const isPresent = (value) => value !== false && value !== null && value !== undefined;

/**
 * Like `setChildren`, but does not move a retained child, which would reload its iframes and lose
 * focus.
 */
export function reconcileChildren(parent, children) {
  const retained = new Set(children);
  for (const child of [...parent.children]) if (!retained.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Returns a function that renders a list in `parent`, and rebuilds only the changed items. */
export function createKeyedList(parent, build) {
  let nodes = new Map();
  return (items) => {
    const keyed = items.map((item) => [JSON.stringify(item), item]);
    nodes = new Map(keyed.map(([key, item]) => [key, nodes.get(key) ?? build(item)]));
    reconcileChildren(parent, [...nodes.values()]);
  };
}

const ICONS = {
  close: "M4 4l8 8M12 4l-8 8",
  download: "M8 2.5v8M4.8 7.5L8 10.7l3.2-3.2M3 13.5h10",
  edit: "M3 13l.6-2.9L10.7 3 13 5.3l-7.1 7.1z",
  file: "M4 2h5l3 3v9H4zM9 2v3h3",
  fork: "M8 14V9L3.5 5V2M8 9l4.5-4V2M2 3.5L3.5 2 5 3.5M11 3.5L12.5 2 14 3.5",
  signOut: "M6.5 3H3v10h3.5M7 8h7M11.5 5.5L14 8l-2.5 2.5",
  plus: "M8 3v10M3 8h10",
  restart: "M13 8a5 5 0 1 1-1.7-3.8L13 5.8M13 2.5v3.3H9.7",
  run: "M5 3.2v9.6L12.5 8z",
  stop: "M4 4h8v8H4z",
  trash: "M3 4.5h10M6.5 4.5v-2h3v2M4.3 4.5l.6 9h6.2l.6-9",
  undo: "M5.5 3L2.5 6l3 3M2.5 6h7a3.5 3.5 0 0 1 0 7H7",
  upload: "M8 10.7v-8M4.8 5.7L8 2.5l3.2 3.2M3 13.5h10",
};

export function createIcon(name) {
  const createSvgElement = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, path] = [createSvgElement("svg"), createSvgElement("path")];
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.dataset.icon = name;
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

export function createButton(label, iconName, onclick, { variant = "quiet", title } = {}) {
  const attributes = { type: "button", onclick, title, "aria-label": label };
  const text = createElement("span", {}, label);
  return createElement(`button.${variant}`, attributes, iconName && createIcon(iconName), text);
}

export function createIconButton(label, iconName, onclick) {
  const attributes = { type: "button", onclick, title: label, "aria-label": label };
  return createElement("button.quiet.square", attributes, createIcon(iconName));
}

export const createLogo = () => createElement("img.logo", { src: "/page/icon.svg", alt: "" });

export function downloadUrl(url, name = "") {
  createElement("a", { href: url, download: name }).click();
}
