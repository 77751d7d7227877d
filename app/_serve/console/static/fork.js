// A form that starts a new task from one step: it runs the step again, or takes a corrected output.

import { parse, post, url } from "./api.js";
import { field, h } from "./dom.js";
import { taskLink } from "./format.js";
import { explain } from "./messages.js";
import { Sender } from "./sender.js";

const sender = new Sender();

export function forkForm(task, node) {
  const { output } = node.values;
  const key = `${task} ${node.id} fork`;
  const send = async (event) => {
    event.preventDefault();
    const { text, json } = event.currentTarget.elements;
    const problem = event.currentTarget.querySelector(".problem");
    try {
      const body = { step: node.id };
      if (event.submitter?.name === "correct") body.output = json.checked ? parse(text.value) : text.value;
      const forked = await sender.once([task, body], (id) => post(url("console/api/fork", { task }), { ...body, id: `fork-${id}` }));
      location.hash = taskLink(forked.id);
    } catch (error) {
      problem.textContent = explain(error);
    }
  };
  return h("details", { "data-key": key },
    h("summary", null, "Fork from this step"),
    h("form.stack", { onsubmit: send, "aria-label": "Fork" },
      h("p.muted", null, "A new task keeps the steps before this one, and runs those after it again. This task stays as it is. ",
        "A person is asked before a ", h("code", null, "once"), " tool that has run is run again."),
      node.is_correctable && [
        field("Corrected output", h("textarea.mono", { name: "text", required: true, spellcheck: "false" }, output && !output.cut && output.text)),
        h("label.check", null, h("input", { type: "checkbox", name: "json", checked: output?.json }), "It is JSON"),
      ],
      h("div.row", null,
        node.is_correctable && h("button.primary", { name: "correct" }, "Fork with this output"),
        h("button", { formnovalidate: true }, "Fork and run it again")),
      h("p.problem", { role: "alert" })));
}
