// One bar for each step, model call, tool call and wait, on the task's own time scale.

import { h } from "./dom.js";
import { count, duration, timeLeft, tokens, unmasked } from "./format.js";

export function kindOf({ kind, variant, attempt }) {
  if (kind === "assignment") return attempt ? "fallback" : "agent";
  if (kind === "step" || kind === "tool") return variant;
  return kind === "wait" && ["poll", "outage", "signal"].includes(variant) ? `${variant} wait` : kind;
}

/** An item's number is its index in the map's list. In nested maps it has one for each. */
export const itemLabel = (items) => items.map((number) => `item ${number}`).join(", ");

export function waterfall({ rows, rows_cut, now }, view) {
  const { start, end } = rows[0];
  const span = Math.max((end ?? now) - start, 0.001);
  const percent = (seconds) => `${Math.min(Math.max(seconds / span, 0), 1) * 100}%`;
  const line = (row) => {
    const place = { "data-key": row.id, "--depth": Math.min(row.depth, 8) };
    if (row.pager) return pager(row.pager, place, view);
    const seconds = (row.end ?? end ?? now) - row.start;
    const marks = [
      row.name !== kindOf(row) && kindOf(row),
      row.attempt > 0 && row.kind !== "assignment" && "retry",
      row.handed_by && `handed on by ${row.handed_by}`,
      row.kept && "kept",
      row.takeovers > 0 && "taken over",
      row.degraded && "degraded",
      row.status !== "completed" && row.status,
      row.until && row.end === null && `${timeLeft(row.until, now)} left`,
    ];
    const props = {
      ...place,
      "data-state": row.status,
      "data-degraded": row.degraded,
      "data-kind": row.kind,
      "aria-pressed": String(row.id === view.selected),
      onclick: () => view.select(row.id),
    };
    return h("button.span", props,
      h("span.name", null, Number.isInteger(row.item) && [h("span.item", null, itemLabel([row.item])), " "],
        h("bdi", null, unmasked(row.name)), " ", h("small", null, marks.filter(Boolean).join(" · "))),
      h("span.track", null, h("i", { "--from": percent(row.start - start), "--length": percent(seconds) })),
      h("span.num.wide.muted", null, tokens(row.total) > 0 && `${count(tokens(row.total))} tok`),
      h("span.num", null, duration(seconds)));
  };
  return [
    h("div.waterfall", null, rows.map(line)),
    rows_cut && h("p.muted", null, "The rest is too long to list. The record has all of it."),
  ];
}

function pager({ of, first, size, count: all, is_map: isMap }, place, { turnTo, select }) {
  const last = Math.min(first + size, all) - 1;
  const goToItem = (event) => {
    event.preventDefault();
    const number = event.currentTarget.elements.number.valueAsNumber;
    turnTo(of, number);
    select(`${of}-${number}`);
  };
  const turn = (label, to, isPossible) =>
    h("button", { type: "button", "aria-disabled": String(!isPossible), onclick: () => isPossible && turnTo(of, to) }, label);
  return h("form.row.pager", { ...place, onsubmit: goToItem },
    h("span.muted", null, isMap ? `Items ${first} to ${last}` : `Rows ${first + 1} to ${last + 1}`, ` of ${count(all)}`),
    turn("Previous", first - size, first > 0),
    turn("Next", first + size, last < all - 1),
    isMap && h("span.row", null,
      h("input", { name: "number", type: "number", min: 0, max: all - 1, required: true, "aria-label": "Item's number", placeholder: "Item" }),
      h("button", null, "Go to item")));
}
