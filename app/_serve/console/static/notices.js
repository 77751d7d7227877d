// What an operator must know first about a task: why it failed, and what it waits for.

import { url } from "./api.js";
import { h } from "./dom.js";
import { plural, timeLeft, unmasked, until } from "./format.js";
import { prose } from "./messages.js";
import { problemNotice } from "./problems.js";
import { itemLabel } from "./waterfall.js";

const NOTICE_CHARACTERS = 600;

export const ended = (task) => ["completed", "failed", "cancelled"].includes(task.status);

const notice = (key, state, ...body) => h("div.notice", { "data-key": key, "data-state": state }, body);

const brief = (text) => unmasked(text.length > NOTICE_CHARACTERS ? `${text.slice(0, NOTICE_CHARACTERS)}…` : text);

function failureNotice({ error, failed_step: step }, select) {
  const said = (failure) => prose(brief(failure.message));
  const name = step && [h("b", null, unmasked(step.name)), step.items.length > 0 && ` (${itemLabel(step.items)})`, ". "];
  return (error || step) && notice("failure", error ? "failed" : "degraded",
    h("div", null,
      error && h("p", null, h("code", null, error.code), " ", said(error)),
      step && h("p", null, error ? "Failed at: " : "First step to fail: ", name,
        step.why && !error?.message.includes(step.why.message) && said(step.why))),
    step && h("button", { onclick: () => select(step.node) }, "Inspect"));
}

export function notices(id, task, me, { select }) {
  const { about, expires_at: expiry, wakes_at: waking, questions = [], problems = [], now } = task;
  return [
    failureNotice(task, select),
    task.cancel_pending && notice("cancel", "waiting",
      h("p", { role: "status" }, h("b", null, "The cancel is stored. "), "It takes effect as soon as a router takes it up.")),
    ended(task) && task.in_doubt > 0 && notice("doubt", "waiting",
      h("p", null, h("b", null, `${plural(task.in_doubt, "action")} may have taken effect, or still may. `),
        "Do not repeat one whose outcome is unknown. If its tool reports, this page shows it.")),
    task.is_undoing && notice("undo", "running", h("p", null, h("b", null, "Undoing "), "the calls that have an undo.")),
    problems.map((each) => problemNotice(each, now)),
    about?.stepped_aside && notice("overtaken", "queued",
      h("p", null, h("b", null, "Overtaken. "), "Later turns of its session have gone ahead. Once decided, it waits for the one that is running.")),
    waking && notice("sleep", "running", h("p", null, h("b", null, "Sleeping "), `${until(waking, now)}.`)),
    questions.length > 0 && notice("questions", "waiting",
      h("p", null, h("b", null, "Waiting for a person. "), brief(questions[0]),
        questions.length > 1 && ` And ${plural(questions.length - 1, "other question")}.`,
        expiry && ` Time left: ${timeLeft(expiry, now)}.`),
      me.may.decide && h("a.button", { href: url("#/inbox", { task: id }) }, "Review")),
  ];
}
