// The signals that a task waits for or holds, and forms that send one.

import { parse, post, segment, taskPath } from "./api.js";
import { field, h } from "./dom.js";
import { until } from "./format.js";
import { explain } from "./messages.js";
import { Sender } from "./sender.js";

const sender = new Sender();
const valueInput = (label) => h("input.mono", { name: "json", "aria-label": label, placeholder: "JSON value, optional" });

/** `report` is given `{ said }` or `{ problem }`. */
export function signalNotices(id, { signals = [], kept_signals: kept = [], may_steer: maySend, now }, isOver, report) {
  return [
    signals.map(({ name, expires_at: expiry }) =>
      h("div.notice", { "data-key": `signal ${name}`, "data-state": "waiting" },
        h("p", null, h("b", null, "Waiting for the signal "), h("code", null, name), expiry && ` ${until(expiry, now)}`, "."),
        maySend && h("form.row", { onsubmit: (event) => send(event, id, name, report), "aria-label": `Signal ${name}` },
          valueInput(`Value of ${name}, as JSON`),
          h("button.primary", null, "Send signal")))),
    kept.length > 0 && !isOver && h("div.notice", { "data-key": "kept signals", "data-state": "queued" },
      h("p", null, h("b", null, "Signals kept for a later wait: "), h("code", null, kept.join(", ")))),
  ];
}

export const earlySignalForm = (id, report) =>
  h("details", { "data-key": "early signal" },
    h("summary", null, "Send a signal early"),
    h("form.row.early", { onsubmit: (event) => send(event, id, event.currentTarget.elements.signal.value.trim(), report) },
      field("Signal's name", h("input.mono", { name: "signal", required: true, pattern: "\\s*\\S+\\s*" })),
      field("Its value", valueInput(null)),
      h("button", null, "Send early")));

async function send(event, id, name, report) {
  event.preventDefault();
  const form = event.currentTarget;
  try {
    const typed = form.elements.json.value.trim();
    const value = typed ? parse(typed) : null;
    const path = `${taskPath(id)}/signals/${segment(name)}`;
    // Signals are kept, so a second click must not send one that the next wait would take.
    await sender.once([path, value], (key) => post(path, { value, key }));
    report({ said: `Sent the signal ${name}.` });
  } catch (error) {
    report({ problem: explain(error) });
  }
}
