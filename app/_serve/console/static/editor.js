// Edits one value, in a form or as JSON.

import { h } from "./dom.js";
import { stringify } from "./exact.js";
import { jsonField, valueForm } from "./form.js";

/** With no `start` it is for an answer, which is text unless a schema says otherwise. */
export function valueEditor(label, start, schema) {
  const [body, problem] = [h("div"), h("small.problem", { role: "alert" })];
  const toggle = h("button.link", { onclick: switchView });
  const undo = h("button.link", { onclick: () => (show(start), focus()) }, "Undo edits");
  const edited = h("span.edited", null, h("b", null, "Edited."), " ", undo);
  let [shown, isJson] = [null, false];

  function show(value) {
    const wanted = schema ?? (value === undefined ? { type: "string" } : {});
    shown = isJson ? jsonField({ label, path: [] }, {}, value) : valueForm(label, value, wanted);
    body.replaceChildren(shown.element);
    toggle.textContent = isJson ? "Edit in a form" : "Edit as JSON";
    noteEdits();
  }

  const isUntouched = (value) => (start === undefined ? value === "" && !isJson : stringify(value) === stringify(start));
  const draft = () => shown.read(() => {});
  const focus = () => body.querySelector("input, textarea, select")?.focus();

  function noteEdits() {
    edited.hidden = start === undefined || isUntouched(draft());
    problem.remove();
    for (const input of body.querySelectorAll("[aria-invalid]")) input.removeAttribute("aria-invalid");
  }

  function mark(input, message) {
    input.setAttribute("aria-invalid", "true");
    problem.textContent = message;
    input.after(problem);
    input.focus();
  }

  /** JSON is the way out of a form, so a form that is half filled in never stops it. */
  function switchView() {
    let isReadable = true;
    const value = isJson ? shown.read((...fault) => (mark(...fault), (isReadable = false))) : draft();
    if (!isReadable) return;
    const carried = isUntouched(value) ? start : value;
    isJson = !isJson;
    show(carried);
  }

  /** Undefined while nothing is changed, so that what was proposed passes on as it is. */
  function value() {
    if (isUntouched(draft())) return undefined;
    const read = shown.read((input, message) => {
      mark(input, message);
      throw new Error("Nothing was sent. Correct the marked field.");
    });
    if (read === undefined && start !== undefined) throw new Error("The value is empty. Type one, or undo the edits.");
    return read;
  }

  show(start);
  const element = h("div.editor", { oninput: noteEdits }, body, h("div.row", null, toggle, edited));
  return { element, focus, value };
}
