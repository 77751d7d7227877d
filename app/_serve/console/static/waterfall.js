// One bar for each step, model call, tool call and wait, on the task's own time scale.

import { h } from "./dom.js";
import { count, duration, timeLeft, tokens } from "./format.js";

export function kindOf({ kind, variant, attempt }) {
  if (kind === "assignment") return attempt ? "fallback" : "agent";
  if (kind === "step" || kind === "tool") return variant;
  return kind === "wait" && ["poll", "outage", "signal"].includes(variant) ? `${variant} wait` : kind;
}

export function waterfall({ rows, rows_cut, now }, view) {
  const { start, end } = rows[0];
  const span = Math.max((end ?? now) - start, 0.001);
  const percent = (seconds) => `${Math.min(Math.max(seconds / span, 0), 1) * 100}%`;
  const line = (row) => {
    const place = { "data-key": row.id, "--depth": Math.min(row.depth, 8) };
    if (row.more) {
      const label = h("span.name.muted", null, `${count(row.more)} more`);
      return h("button.span", { ...place, onclick: view.widen, disabled: !view.widen }, label);
    }
    const seconds = (row.end ?? end ?? now) - row.start;
    const marks = [
      row.name !== kindOf(row) && kindOf(row),
      row.attempt > 0 && row.kind !== "assignment" && "retry",
      row.handed_by && `handed on by ${row.handed_by}`,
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
      h("span.name", null, h("bdi", null, row.name), " ", h("small", null, marks.filter(Boolean).join(" · "))),
      h("span.track", null, h("i", { "--from": percent(row.start - start), "--length": percent(seconds) })),
      h("span.num.wide.muted", null, tokens(row.total) > 0 && `${count(tokens(row.total))} tok`),
      h("span.num", null, duration(seconds)));
  };
  return [
    h("div.waterfall", null, rows.map(line)),
    rows_cut && h("p.muted", null, "The rest is too long to list. `callboard export` has all of it."),
  ];
}
