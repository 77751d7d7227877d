// The controls that narrow the list of tasks. Their values are those in the page's address.

import { field, h } from "./dom.js";

const STATES = { running: "running or queued", waiting: "waiting", completed: "completed", failed: "failed", cancelled: "cancelled" };
const AGES = { "1h": "In the last hour", "24h": "In the last day", "7d": "In the last 7 days", "30d": "In the last 30 days" };
const RANGE = "range";
export const FILTERS = ["status", "flow", "session", "tenant", "code", "since", "updated_from", "updated_to", "before"];

/** An address has seconds since 1970, so that it means the same in every time zone. The control has local time. */
function localTime(seconds) {
  const time = new Date(seconds * 1000);
  return seconds && !isNaN(time) ? new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 16) : "";
}

export function filterControls(me, filter, change) {
  const choice = (chosen, all, options, onchange) =>
    h("select", { onchange: ({ target }) => onchange(target.value) },
      h("option", { value: "" }, all),
      // An address may name what is not offered, such as a flow that the team no longer has.
      Object.entries(chosen ? { ...options, [chosen]: options[chosen] ?? chosen } : options)
        .map(([value, text]) => h("option", { value, selected: value === chosen }, text)));
  const oneOf = (name, options) => choice(filter[name], "Any", options, (value) => change({ [name]: value }));
  // Spaces can be part of a session's name. Around a tenant or a code, they came with the paste.
  const typed = (name, label) =>
    field(label, h("input", {
      type: "search", "aria-label": `Filter by ${label.toLowerCase()}`, value: filter[name],
      onchange: ({ target }) => change({ [name]: name === "session" ? target.value : target.value.trim() }),
    }));
  const minute = (name, label, extraSeconds) =>
    field(label, h("input", {
      type: "datetime-local", value: localTime(filter[name]),
      onchange: ({ target }) => change({ [name]: target.value && new Date(target.value) / 1000 + extraSeconds }),
    }));

  const ends = [minute("updated_from", "From", 0), minute("updated_to", "To", 59.999)];
  const hasRange = Boolean(filter.updated_from || filter.updated_to);
  for (const end of ends) end.hidden = !hasRange;
  function onAge(age) {
    for (const end of ends) [end.hidden, end.control.value] = [age !== RANGE, ""];
    change({ since: age === RANGE ? null : age, updated_from: null, updated_to: null });
  }

  const controls = h("div.filters", { role: "search", "aria-label": "Filters" },
    field("Status", oneOf("status", STATES)),
    field("Flow", oneOf("flow", Object.fromEntries(me.flows.map((flow) => [flow, flow])))),
    typed("session", "Session"),
    !me.tenant && typed("tenant", "Tenant"),
    typed("code", "Error code"),
    field("Changed", choice(hasRange ? RANGE : filter.since, "At any time", { ...AGES, [RANGE]: "Between…" }, onAge)),
    ends);
  // On a phone they would push the list off the screen.
  const isOpen = !matchMedia("(max-width: 720px)").matches || Object.values(filter).some(Boolean);
  return h("details", { open: isOpen }, h("summary", null, "Filters"), controls);
}
