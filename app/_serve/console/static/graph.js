// The flow as boxes: a sequence runs along, and branches lie side by side in a frame.

import { h } from "./dom.js";

const STATES = { pending: "not reached", skipped: "not run" };

export function graph(root, summary, view) {
  const whole = root.kind === "flow" && root.children.length === 1 ? root.children[0] : root;
  const flow = whole.kind === "do" ? sequence(whole, view) : draw(whole, view);
  return h("div.graph", null, flow, summary && button("box", summary, view));
}

function draw(box, view) {
  if (box.kind === "do" && !box.name) return sequence(box, view);
  if (!box.children.length) return button("box", box, view);
  const lanes = box.children.map((child) =>
    h("div.lane", null, child.edge && h("span.edge", null, child.edge), draw(child, view)));
  return h("div.frame", { "data-state": box.state },
    button("title", box, view),
    box.kind === "do" ? sequence(box, view) : [h("div.lanes", null, lanes), cut(box)]);
}

const sequence = (box, view) =>
  h("ol.sequence", null,
    box.children.map((child) => h("li", null, draw(child, view))),
    box.cut && h("li", null, cut(box)));

const cut = (box) => box.cut && h("span.muted", null, "more steps than can be drawn");

function button(shape, box, { selected, select }) {
  const runs = Object.entries(box.runs);
  const several = runs.length > 1 || runs[0]?.[1] > 1;
  const state = several ? runs.map(([name, n]) => `${n} ${name}`).join(", ") : (STATES[box.state] ?? box.state);
  const kind = box.name && box.kind !== "agent" && box.kind;
  const props = {
    "data-state": box.state,
    "aria-pressed": String(box.node !== null && box.node === selected),
    "data-degraded": box.degraded,
    disabled: box.node === null,
    onclick: () => select(box.node),
  };
  const handed = box.holders.length > 0 && h("span", null, box.holders.map((name) => `→ ${name}`).join(" "));
  const said = [kind, box.note, state, box.degraded && "degraded"].filter(Boolean).join(" · ");
  return h(`button.${shape}`, props, h("b", null, box.name || box.kind), handed, h("small", null, said));
}
