// The team's schedules, with their next, last and skipped runs.

import { get } from "./api.js";
import { badge, h, render, scrolling, table } from "./dom.js";
import { moment, taskLink } from "./format.js";
import { poll } from "./live.js";

export function schedulesPage(page, { signal }) {
  const list = h("section.panel.flush", { "aria-label": "Schedules" });
  page.append(h("div.heading", null, h("h1", null, "Schedules"), h("span.muted", null, "Times are in your own zone.")), list);
  poll(async () => render(list, schedulesTable(await get("console/api/schedules", {}, signal))), 5, signal);
}

export function schedulesTable(schedules) {
  const columns = [
    ["Schedule", (each) => h("b", null, each.name)],
    ["Cron", (each) => h("code", null, each.cron)],
    ["Zone", (each) => each.timezone],
    ["Flow", (each) => each.flow],
    ["Next run", next],
    ["Last run", last],
    ["Skipped", skipped, ".text"],
  ];
  // On a phone each row is a card, and its cells carry their own headings.
  const labelled = columns.map(([name, cell, classes]) =>
    [name, (each) => h("span", { "data-label": name }, cell(each)), classes]);
  return h("div.schedules", null, scrolling("Runs", table(labelled, schedules, (each) => each.name)));
}

const next = ({ next_at: at, overdue_since: since }) =>
  since ? [badge("failed", "overdue"), ` since ${moment(since)}`] : at ? moment(at) : "never";

function last({ last: run }) {
  if (!run) return h("span.muted", null, "none yet");
  return [h("a", { href: taskLink(run.id), title: run.id }, moment(run.due_at)), run.status && [" ", badge(run.status)]];
}

const skipped = ({ skipped: runs }) => runs && [...new Set([runs.first_at, runs.last_at].map(moment))].join(" to ");
