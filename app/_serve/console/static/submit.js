// The forms that submit a task. However often one is sent, it starts one task.

import { parse, send, Unanswered } from "./api.js";
import { field, h, render } from "./dom.js";
import { taskLink } from "./format.js";
import { linkToTask } from "./listing.js";
import { explain } from "./messages.js";
import { newKey } from "./sender.js";

const IF_BUSY = { queue: "Wait its turn", overtake: "Overtake what waits", interrupt: "Interrupt", reject: "Do not send" };
const forms = new Map();

/** A form outlives its page, so that what was typed survives a visit to another, or signing in again. */
function kept(key, make) {
  const name = JSON.stringify(key);
  if (!forms.has(name)) forms.set(name, make());
  return forms.get(name);
}

/** `options()` gives the fields beside input and flow. `onStored(task, isRepeat)` may return a note to show. */
function taskForm({ label, input, flows, fields, action, options, onStored }) {
  const flow = h("select", { name: "flow" }, flows.map((name) => h("option", { value: name, selected: name === "main" }, name)));
  const format = h("select", null, h("option", null, "Text"), h("option", null, "JSON"));
  const problem = h("p.problem", { role: "alert" });
  const note = h("p", { role: "status" });
  // The id is chosen here and kept until an answer comes, since a submission may be stored though its answer is lost.
  const unanswered = new Map();
  let isSending = false;

  async function submit() {
    const { id: given, ...rest } = options();
    const content = JSON.stringify([input.value, format.value, flow.value, rest.session]);
    if (!unanswered.has(content)) unanswered.set(content, newKey());
    const value = format.value === "JSON" ? parse(input.value) : input.value;
    const typed = input.value;
    const answer = await send("v1/tasks", { ...rest, input: value, flow: flow.value, id: given ?? unanswered.get(content) });
    unanswered.delete(content);
    const isRepeat = given !== undefined && answer.status === 200;
    if (!isRepeat && input.value === typed) input.value = "";
    render(note, onStored(answer.value, isRepeat));
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    render(problem);
    render(note);
    try {
      await submit();
    } catch (error) {
      const isInDoubt = error instanceof Unanswered || error.status >= 500;
      render(problem, explain(error), isInDoubt && ` Press ${action} again: the task will not be started twice.`);
      input.focus();
    }
    isSending = false;
  }

  return h("form.panel.submit", { onsubmit, "aria-label": label },
    input,
    h("div.row", null, field("Run flow", flow), field("Read as", format), fields, h("button.primary", null, action)),
    problem,
    note);
}

export const newTaskForm = (me) =>
  kept([me.identity], () => {
    const [id, session] = [1, 2].map(() => h("input", { placeholder: "optional" }));
    return taskForm({
      label: "New task",
      input: h("textarea", { rows: 2, required: true, "aria-label": "Input", placeholder: "Give the team a task" }),
      flows: me.flows,
      fields: [field("Id", id), field("Session", session)],
      action: "Submit",
      options: () => ({ id: id.value || undefined, session: session.value || undefined }),
      onStored(task, isRepeat) {
        if (isRepeat) return ["Nothing new ran: task ", linkToTask(task.id), ` exists, and is ${task.status}. Use a new id to run it again.`];
        id.value = "";
        location.hash = taskLink(task.id);
      },
    });
  });

/** The form dispatches `stored` on itself for each message. */
export const messageForm = (me, session, tenant, flow) =>
  kept([me.identity, session, tenant], () => {
    const ifBusy = h("select", null, Object.entries(IF_BUSY).map(([value, text]) => h("option", { value }, text)));
    const input = h("textarea", { rows: 2, required: true, "aria-label": "Message", placeholder: "Write a message. Ctrl+Enter sends it" });
    const form = taskForm({
      label: "New message",
      input,
      flows: me.flows,
      fields: field("If busy", ifBusy),
      action: "Send",
      options: () => ({ session, tenant, if_busy: ifBusy.value }),
      onStored() {
        ifBusy.value = "queue"; // Or the next message would interrupt this one unasked.
        form.dispatchEvent(new Event("stored"));
      },
    });
    if (me.flows.includes(flow)) form.elements.flow.value = flow;
    input.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    });
    return form;
  });
