// Builds elements. Strings only ever become text nodes or attribute values, never markup.

const HANDLERS = ["onclick", "onchange", "onsubmit", "oninput"];

/** `h("a.quiet", {href}, "text", child)`. Null and false children are left out. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(props ?? {})) {
    if (value === null || value === undefined || value === false) continue;
    if (HANDLERS.includes(name)) element[name] = value;
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of nodes(children)) element.append(child);
  return element;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child !== null && child !== undefined && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/** Changes only what differs, so that focus, selection and scrolling survive a refresh. */
export function render(parent, ...children) {
  const wanted = nodes(children);
  const keys = new Set(wanted.map(keyOf));
  const kept = new Map();
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
    else if (keyOf(old)) kept.set(keyOf(old), old);
  }
  let at = parent.firstChild;
  for (const fresh of wanted) {
    const inPlace = at && !keyOf(at) && at.nodeName === fresh.nodeName ? at : null;
    const old = keyOf(fresh) ? kept.get(keyOf(fresh)) : inPlace;
    if (old) update(old, fresh);
    if (old && old === at) at = at.nextSibling;
    else parent.insertBefore(old ?? fresh, at);
  }
  while (at) {
    const next = at.nextSibling;
    at.remove();
    at = next;
  }
}

const keyOf = (node) => node.dataset?.key;

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The Content-Security-Policy forbids the attribute, and allows the property.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  render(old, [...fresh.childNodes]);
}

export const badge = (state, label = state) => h("span.badge", { "data-state": state }, label);

export const empty = (text) => h("p.empty", null, text);

export const field = (label, control) => h("label.field", null, h("span", null, label), control);

export const panel = (title, ...body) =>
  h("section.panel", { "data-key": title, "aria-label": title }, h("h2", null, title), body);

export const block = (text, label, kind = "json") =>
  h(`pre.${kind}`, { tabindex: 0, role: "group", "aria-label": label }, text);

/** Focusable, so that the keyboard can scroll it. */
export const scrolling = (label, content) => h("div.scrolls", { tabindex: 0, role: "group", "aria-label": label }, content);

export const facts = (pairs) =>
  h("dl.facts", null,
    pairs
      .filter(([, value]) => value !== null && value !== undefined && value !== "")
      .map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));

/** A column is `[heading, cell(row), classes]`: `.num` aligns right, `.wide` hides on a phone. */
export function table(columns, rows, key = () => null) {
  const head = columns.map(([name, , classes = ""]) => h(`th${classes}`, { scope: "col" }, name));
  const cells = (row) => columns.map(([, cell, classes = ""]) => h(`td${classes}`, null, cell(row)));
  return h("table", null,
    h("thead", null, h("tr", null, head)),
    h("tbody", null, rows.map((row) => h("tr", { "data-key": key(row) }, cells(row)))));
}
