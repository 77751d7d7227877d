// One thing that holds up a team or a task: its cause, since and until when, and its cure.

import { facts, h } from "./dom.js";
import { duration, unmasked } from "./format.js";
import { prose } from "./messages.js";

const clock = (time) => new Date(time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const problemNotice = ({ kind, subject, cause, cure, since, until }, now = Date.now() / 1000) =>
  h("div.notice", { "data-key": `${kind} ${subject}`, "data-state": kind === "outage" ? "waiting" : "failed" },
    h("div.stack", null,
      h("p", null, prose(unmasked(cause))),
      (since || until) && facts([
        ["since", since && `${clock(since)}, ${duration(now - since)} ago`],
        ["until", until && `${clock(until)}, in ${duration(until - now)}`],
      ]),
      h("p", null, h("b", null, "Cure: "), prose(cure))));
