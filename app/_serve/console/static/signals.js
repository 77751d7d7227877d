// The signals that a task waits for, each with a form that sends it.

import { parse, post, taskPath } from "./api.js";
import { h } from "./dom.js";
import { until } from "./format.js";

export function signalNotices(id, { signals = [], about, now }, me, onSent) {
  const maySend = me.roles.includes("approve") || (me.roles.includes("submit") && about?.submitter === me.identity);
  return signals.map(({ name, expires_at: expiry }) =>
    h("div.notice", { "data-key": `signal ${name}`, "data-state": "waiting" },
      h("p", null, h("b", null, "Waiting for the signal "), h("code", null, name), expiry && ` ${until(expiry, now)}`, "."),
      maySend && h("form.row", { onsubmit: (event) => send(event, id, name, onSent), "aria-label": `Signal ${name}` },
        h("input.mono", { name: "json", "aria-label": `Value of ${name}, as JSON`, placeholder: "JSON value, optional" }),
        h("button.primary", null, "Send signal"))));
}

/** Signals are kept, so a second click must not send one that the next wait would take. */
const sending = new WeakSet();

async function send(event, id, name, onSent) {
  event.preventDefault();
  const form = event.currentTarget;
  if (sending.has(form)) return;
  sending.add(form);
  try {
    const typed = form.elements.json.value.trim();
    await post(`${taskPath(id)}/signals/${encodeURIComponent(name)}`, { value: typed ? parse(typed) : null });
    form.reset();
    onSent("");
    setTimeout(() => sending.delete(form), 1000);
  } catch (error) {
    sending.delete(form);
    onSent(error instanceof SyntaxError ? `This is not JSON: ${error.message}` : error.message);
  }
}
