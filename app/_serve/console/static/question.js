// One question's card. It is built once, and a refresh never rebuilds it.

import { parse, post } from "./api.js";
import { badge, block, facts, field, h } from "./dom.js";
import { files } from "./files.js";
import { asText, json, moment, taskLink, timeLeft } from "./format.js";

const KINDS = {
  tool: { title: "approval", edit: "Arguments", yes: "Approve", start: (q) => q.arguments },
  gate: { title: "gate", edit: "Value to pass on", yes: "Approve", start: (q) => q.input },
  question: { title: "question", edit: "Answer", yes: "Send answer", done: "Answered." },
  unknown_outcome: { title: "unknown outcome", edit: "Result, if it took effect", yes: "It took effect", done: "Recorded." },
};
const DONE = { approve: "Approved.", reject: "Rejected.", retry: "It will run again." };

export function questionCard(question) {
  const kind = KINDS[question.kind];
  const editor = valueEditor(question, kind);
  const reason = h("input", { placeholder: "optional; kept in the task's record" });
  const outcome = h("p.outcome", { role: "status", tabindex: -1 });
  const left = question.expires_at && h("span.muted");
  let sending = false;

  const choice = (classes, decision, label) => h(`button${classes}`, { onclick: () => decide(decision) }, label);
  const precedesUndo = question.step === `undo ${question.tool}`;
  const [no, giveUp] = precedesUndo ? ["It did not", "Leave it as it is"] : ["It did not: run it again", "Fail the step"];
  const buttons = [
    choice(".primary", "approve", kind.yes),
    question.kind === "unknown_outcome" && choice("", "retry", no),
    choice(".danger", "reject", question.kind === "unknown_outcome" ? giveUp : "Reject"),
  ].filter(Boolean);

  function close(text) {
    card.closed = true;
    // A long refusal is about to be replaced, and the cards below must not move up.
    element.style.minHeight = `${element.getBoundingClientRect().height}px`;
    element.dataset.state = "skipped";
    outcome.className = "outcome";
    outcome.textContent = text;
    for (const button of buttons) button.disabled = true;
    for (const typed of element.querySelectorAll("input, textarea")) typed.readOnly = true;
  }

  async function decide(decision) {
    if (sending) return;
    sending = true;
    try {
      const value = decision === "approve" ? editor.value() : undefined;
      await post(`v1/approvals/${encodeURIComponent(question.id)}`, { decision, value, reason: reason.value });
      outcome.focus({ preventScroll: true });
      close(precedesUndo ? "Recorded." : (decision === "approve" && kind.done) || DONE[decision]);
      dispatchEvent(new Event("questions"));
    } catch (error) {
      outcome.className = "outcome problem";
      outcome.textContent = error instanceof SyntaxError ? `This is not JSON: ${error.message}` : error.message;
    }
    sending = false;
  }

  const element = h("article.panel.question", { "data-state": "waiting", "aria-label": question.question },
    h("div.row", null,
      badge(question.kind === "unknown_outcome" ? "unknown" : "waiting", kind.title),
      question.advisory && badge("skipped", "advisory: the task does not wait"),
      left,
      h("a.mono", { href: taskLink(question.task) }, question.task)),
    h("h2", null, asText(question.question)),
    question.reason && h("p", null, asText(question.reason)),
    context(question),
    files(question.task, [question.arguments, question.input, question.alternatives]),
    editor.element,
    field("Reason", reason),
    h("div.row", null, buttons),
    outcome);
  const closedElsewhere = () => {
    if (!card.closed && !sending) close(`Decided elsewhere, ${left ? "timed out, " : ""}or withdrawn.`);
  };
  const tick = () => {
    if (left) left.textContent = card.closed ? "" : `Time left: ${timeLeft(question.expires_at, Date.now() / 1000)}`;
  };
  const card = { element, closed: false, closedElsewhere, tick };
  return card;
}

function context(question) {
  const evidence = (title, value, open = true) =>
    value !== null && value !== undefined &&
    h("details", { open }, h("summary", null, title), block(asText(value), title, typeof value === "string" ? "prose" : "json"));
  return [
    facts([
      ["step", question.step],
      ["agent", question.agent],
      ["tool", question.tool],
      ["confidence", question.confidence],
      ["asked", moment(question.asked_at)],
      ["expires", question.expires_at ? moment(question.expires_at) : null],
    ]),
    question.kind !== "gate" && evidence("What the step was given", question.input),
    question.kind !== "tool" && evidence("Arguments", question.arguments),
    evidence("Alternatives", question.alternatives),
    evidence("Schema", question.schema, question.kind === "question"),
  ];
}

/** `value()` is undefined while a proposed value is untouched, so that it passes on exactly. */
function valueEditor(question, kind) {
  const start = kind.start?.(question) ?? null;
  const structured = kind.start ? typeof start !== "string" : question.schema && question.schema.type !== "string";
  const text = !kind.start ? "" : structured ? json(start) : asText(start);
  const rows = Math.min(Math.max(text.split("\n").length + Math.floor(text.length / 90), 2), 16);
  const area = h(structured ? "textarea.mono" : "textarea", { rows, spellcheck: "false" });
  const isJson = h("input", { type: "checkbox", checked: Boolean(structured) });
  area.value = text;
  const untouched = area.value;
  return {
    element: [
      field(kind.edit, area),
      question.kind !== "tool" && h("label.check", null, isJson, "Read as JSON"),
    ],
    value() {
      if (area.value === untouched && isJson.checked === Boolean(structured)) return undefined;
      return isJson.checked ? parse(area.value) : area.value;
    },
  };
}
