// One question's card. It is built once, and a refresh never rebuilds it.

import { get, post, segment } from "./api.js";
import { badge, block, facts, field, h } from "./dom.js";
import { valueEditor } from "./editor.js";
import { member, stringify } from "./exact.js";
import { files } from "./files.js";
import { asText, moment, taskLink, timeLeft, unmasked } from "./format.js";
import { explain, prose } from "./messages.js";

const KINDS = {
  tool: { title: "approval", edit: "Arguments", yes: "Approve", proposes: "arguments" },
  gate: { title: "gate", edit: "Value to pass on", yes: "Approve", proposes: "input" },
  question: {
    title: "question", edit: "Answer", yes: "Send answer", done: "Answered.", deed: "answered",
    ifEmpty: "Nothing was sent. Type an answer first.",
  },
  unknown_outcome: {
    title: "unknown outcome", edit: "Result, if it took effect", yes: "It took effect", done: "Recorded.", deed: "recorded as done",
    ifEmpty: "Nothing was sent. Type the call's result first, since the task goes on with it.",
  },
};
const DONE = { approve: "Approved.", reject: "Rejected.", retry: "It will run again." };
const DEEDS = { approve: "approved", reject: "rejected", retry: "recorded as not done" };
const HEADING_CHARACTERS = 200;
const REASON_CHARACTERS = 60;

/** How each of these questions was closed, or null for one that is open. */
export const closingsOf = (ids, signal) => getEach("closings", ids, signal);

export const getEach = async (what, ids, signal) =>
  ids.length ? get(`console/api/inbox/${what}?${new URLSearchParams(ids.map((id) => ["id", id]))}`, {}, signal) : [];

export function questionCard(question, { taskInput, isRemote, identity }) {
  const kind = KINDS[question.kind];
  const editor = valueEditor(kind.edit, kind.proposes && (member(question, kind.proposes) ?? null), question.schema);
  const reason = h("input", { placeholder: "optional; kept in the task's record" });
  const outcome = h("div.outcome", { role: "status", tabindex: -1 });
  const left = question.expires_at && h("span.muted");
  let [sending, sent, isLate] = [false, null, false];

  // The second click of a double one may land on a card that has only just moved there.
  const choice = (classes, decision, label) =>
    h(`button${classes}`, { onclick: (event) => event.detail < 2 && decide(decision) }, label);
  const precedesUndo = question.step === `undo ${question.tool}`;
  const [retry, giveUp] = precedesUndo ? ["It did not", "Leave it as it is"] : ["It did not: run it again", "Fail the step"];
  const isUnknown = question.kind === "unknown_outcome";
  const [yes, no] = [choice(".primary", "approve", kind.yes), choice(".danger", "reject", isUnknown ? giveUp : "Reject")];
  const controls = h("fieldset.controls", null,
    question.approved_by?.length > 0 && h("p.muted", null,
      `Approved as they are by ${question.approved_by.join(", ")}, so these arguments cannot be changed.`),
    editor.element,
    h("div.reason", null, field("Reason", reason)),
    h("div.row.verdicts", null, yes, isUnknown && choice("", "retry", retry), no));

  function say(content, isProblem = false) {
    outcome.classList.toggle("problem", isProblem);
    outcome.replaceChildren(...[content].flat().filter(Boolean));
  }

  /** Shows how the question was closed. With null it is open, as after the router has refused a decision. */
  function update(closing) {
    if (sending || !(closing || card.closed)) return;
    const isOwn = closing?.by === identity && closing.decision === sent;
    Object.assign(card, { closed: Boolean(closing), settled: Boolean(closing) && !closing.is_pending });
    // The cards below must not move.
    element.style.minHeight = `${element.getBoundingClientRect().height}px`;
    element.dataset.state = closing ? "skipped" : "waiting";
    element.classList.toggle("lost", card.closed && !isOwn);
    if (closing && controls.contains(document.activeElement)) outcome.focus({ preventScroll: true });
    controls.disabled = card.closed;
    if (!closing) return say("The router refused that decision, so this is still open.", true);
    if (!isOwn) return say([isLate && "Yours came too late. ", othersClosing(question, closing)].flat());
    const done = precedesUndo ? "Recorded." : (sent === "approve" && kind.done) || DONE[sent];
    say(closing.is_pending ? `${done} It takes effect once the team's router reads it.` : done);
  }

  async function decide(decision) {
    if (sending) return;
    sending = true;
    const closing = await send(decision).catch((error) => say(explain(error), true));
    sending = false;
    if (closing === undefined) return;
    update(closing);
    dispatchEvent(new Event("questions"));
  }

  /** Returns what became of the question, since the gateway's yes only means that the decision is stored. */
  async function send(decision) {
    const value = decision === "approve" ? editor.value() : undefined;
    if (decision === "approve" && value === undefined && kind.ifEmpty) {
      editor.focus();
      throw new Error(kind.ifEmpty);
    }
    const closing = async () => (await closingsOf([question.id]))[0];
    try {
      await post(`v1/approvals/${segment(question.id)}`, { decision, value, reason: reason.value });
    } catch (error) {
      isLate = error.code === "already_decided";
      const theirs = isLate && (await closing());
      if (!theirs) throw error;
      return theirs;
    }
    [sent, card.closed] = [decision, true];
    return closing().catch(() => ({ decision, by: identity, is_pending: true }));
  }

  const link = h("a.mono", { href: taskLink(question.task) }, unmasked(question.task));
  const element = h("article.panel.question", { "data-state": "waiting", "aria-label": headingOf(question), tabindex: -1 },
    h("div.row", null,
      badge(isUnknown ? "unknown" : "waiting", kind.title),
      isRemote && badge("skipped", "remote agent"),
      question.advisory && badge("skipped", "advisory: the task does not wait"),
      left,
      link),
    wording(question),
    h("div.sides", null, h("div.evidence", null, evidence(question, taskInput)), h("div.deciding", null, controls, outcome)));
  const tick = () => {
    if (left) left.textContent = card.closed ? "" : `Time left: ${timeLeft(question.expires_at, Date.now() / 1000)}`;
  };
  const card = { element, closed: false, settled: false, update, tick, parts: { editor, reason, yes, no, link } };
  return card;
}

function othersClosing(question, closing) {
  const { decision, by, at, reason } = closing;
  const hasExpired = question.expires_at && question.expires_at <= (at ?? Date.now() / 1000);
  if (hasExpired) return "Timed out: nobody decided in time.";
  if (!by) return "Withdrawn: the task no longer asks this.";
  const value = member(closing, "value");
  const isEdit = value !== undefined && KINDS[question.kind].proposes;
  const deed = (decision === "approve" && KINDS[question.kind].deed) || DEEDS[decision];
  const what = deed ? `Already ${deed}${isEdit ? " with edits" : ""} by ${by}` : `Withdrawn: ${by} cancelled the task`;
  const isCut = reason?.length > REASON_CHARACTERS;
  return [
    h("span", null, what, reason ? `: ${unmasked(reason).slice(0, REASON_CHARACTERS)}${isCut ? "…" : ""}` : "."),
    (value !== undefined || isCut) && h("details", null,
      h("summary", null, `What ${by} gave`),
      value !== undefined && shown(value, "Their value"),
      isCut && shown(reason, "Their reason")),
  ];
}

/** A model or a remote agent may ask at length, and that reads badly as a heading. */
const isLong = ({ question: text }) => text.length > HEADING_CHARACTERS || text.trim().includes("\n");

const headingOf = (question) =>
  isLong(question) ? (question.agent ? `${question.agent} asks` : "The flow asks") : unmasked(question.question);

const wording = (question) => [
  h("h2", { dir: "auto" }, headingOf(question)),
  isLong(question) && h("p.asked", { dir: "auto" }, unmasked(question.question)),
  question.reason && h("p.muted", null, prose(unmasked(question.reason))),
  facts([
    ["step", question.step === question.agent ? null : question.step],
    ["agent", question.agent],
    ["tool", question.tool && unmasked(question.tool)],
    ["confidence", question.confidence],
    ["asked", moment(question.asked_at)],
    ["expires", question.expires_at ? moment(question.expires_at) : null],
  ]),
];

const shown = (value, title) => block(asText(value), title, typeof value === "string" ? "prose" : "json");

function evidence(question, taskInput) {
  const part = (title, value, open = true) =>
    value !== null && value !== undefined && h("details", { open }, h("summary", null, title), shown(value, title));
  const [whole, given] = [member(taskInput, "value"), member(question, "input")];
  return [
    part(taskInput.is_cut ? "The start of the task's input" : "The task's input", whole),
    question.kind !== "gate" && stringify(given) !== stringify(whole) && part("What it is about", given),
    question.kind !== "tool" && part("Arguments", question.arguments),
    part("Alternatives", member(question, "alternatives")),
    files(question.task, [question.arguments, question.input, question.alternatives, whole]),
    part("Schema", question.schema, false),
  ];
}
