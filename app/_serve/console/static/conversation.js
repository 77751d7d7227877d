// A session, read as a conversation: each task is a turn, with what was said and what was answered.

import { get, url } from "./api.js";
import { badge, empty, facts, h, render } from "./dom.js";
import { member } from "./exact.js";
import { files } from "./files.js";
import { asText, moment, taskLink, unmasked } from "./format.js";
import { awaited, findTasks, isUnfinished, linkToTask, spelt, stateBadge } from "./listing.js";
import { follow, poll } from "./live.js";
import { prose } from "./messages.js";
import { messageForm } from "./submit.js";

const PAGE = 20;
const MOST_TURNS = 1000;
const MAX_CHARACTERS = 50_000;
// A browser allows only six connections to a host.
const MOST_FOLLOWED = 2;

export function conversationPage(page, { me, query, signal }) {
  const name = query.get("name") ?? "";
  const [top, thread, bottom] = [1, 2, 3].map(() => h("div.stack"));
  const [inputs, live] = [new Map(), new Map()];
  let [tenant, turns, limit, hasEarlier, form] = [me.tenant ?? query.get("tenant"), null, PAGE, false, null];
  page.append(h("div.stack.conversation", null, top, thread, bottom));

  function drawHeading() {
    render(top,
      h("div.heading", null,
        h("h1", null, "Session ", h("bdi.mono.name", null, spelt(name))),
        h("a.button", { href: url("#/tasks", { session: name, tenant }) }, "List its tasks")),
      facts([["tenant", tenant]]));
  }

  function draw({ toEnd = false } = {}) {
    const wasAtEnd = innerHeight + scrollY >= document.documentElement.scrollHeight - 40;
    const more = () => ((limit += PAGE), refresh());
    render(thread,
      hasEarlier && limit < MOST_TURNS && h("div.row", { "data-key": "more" }, h("button", { onclick: more }, "Earlier turns")),
      turns.length === 0 ? empty("Nothing has been said in this session.") : h("ol.turns", { "data-key": "turns", "aria-label": "Turns" },
        turns.map((task) => h("li", { "data-key": task.id }, said(task, inputs.get(task.id)), answer(task, live.get(task.id), me)))));
    if (toEnd || wasAtEnd) scrollTo(0, document.documentElement.scrollHeight);
  }

  /** A session is its first submitter's. */
  function offerForm() {
    const isOwn = (hasEarlier ? turns : turns.slice(0, 1)).some((task) => task.submitter === me.identity);
    if (form || !me.may.submit || !(me.may.join_any_session || isOwn || turns.length === 0)) return;
    form = messageForm(me, name, tenant, turns.at(-1)?.flow);
    form.addEventListener("stored", refresh, { signal });
    bottom.append(form);
  }

  function followRunning() {
    const running = turns.filter((task) => task.status === "running" && !task.behind).slice(-MOST_FOLLOWED);
    for (const [id, { stop }] of live) {
      if (running.some((task) => task.id === id)) continue;
      stop.abort();
      live.delete(id);
    }
    for (const { id } of running.filter((task) => !live.has(task.id))) {
      const [drafts, stop] = [new Map(), new AbortController()];
      live.set(id, { drafts, stop });
      follow(id, (event) => hear(drafts, event), AbortSignal.any([signal, stop.signal]));
    }
  }

  /** The last draft stays until the listing has the output, so that the answer does not blink. */
  function hear(drafts, { type, data }) {
    if (type === "text") drafts.set(data.id, ((drafts.get(data.id) ?? "") + data.text).slice(-MAX_CHARACTERS));
    else if (type === "text.reset") drafts.delete(data.id);
    if (type.startsWith("text")) draw();
    else if (type.startsWith("task.") || type.startsWith("question.")) refresh();
    if (type.startsWith("question.")) dispatchEvent(new Event("questions"));
  }

  async function loadInputs(tasks) {
    const ids = tasks.map((task) => task.id).filter((id) => !inputs.has(id));
    for (let first = 0; first < ids.length; first += PAGE) {
      const some = ids.slice(first, first + PAGE);
      const found = await get(`console/api/inputs?${new URLSearchParams(some.map((id) => ["id", id]))}`, {}, signal);
      some.forEach((id, n) => inputs.set(id, found[n]));
    }
  }

  drawHeading();
  if (!name) return render(thread, empty("This address names no session."));
  const refresh = poll(async () => {
    let found;
    try {
      found = await findTasks({ session: name, tenant }, limit, signal);
    } catch (error) {
      if (![400, 403].includes(error.status)) throw error;
      render(thread, h("p.problem", { role: "alert" }, error.message));
      return false;
    }
    // A tenant's session `chat`, and a session `TENANT/chat` that has no tenant, are listed under one name.
    if (!turns?.length) tenant ??= found.tasks[0]?.tenant ?? null;
    const tasks = found.tasks.filter((task) => task.tenant === tenant).sort((a, b) => a.opened_at - b.opened_at);
    await loadInputs(tasks);
    const isFirst = !turns;
    [turns, hasEarlier] = [tasks, Boolean(found.before)];
    followRunning();
    drawHeading();
    offerForm();
    draw({ toEnd: isFirst });
  }, 2, signal);
}

function valueOf(task, value, isCut = false) {
  const text = asText(value);
  return [
    h(typeof value === "string" ? "pre.prose" : "pre.json", null, text.slice(0, MAX_CHARACTERS)),
    (isCut || text.length > MAX_CHARACTERS) && h("p.muted", null, "This is the start. The task's page has all of it."),
    files(task.id, value),
  ];
}

const said = (task, input) =>
  h("div.bubble.said", { role: "group", "aria-label": "Said" },
    valueOf(task, member(input, "value"), input.is_cut),
    h("small", null, `${task.submitter}, ${moment(task.opened_at)}`));

function answer(task, live, me) {
  const draft = [...(live?.drafts.values() ?? [])].at(-1);
  const questions = task.queued ? [] : task.waiting_for;
  const pending = isUnfinished(task) && questions.length === 0 && !draft && (awaited(task) || "Working…");
  return h("div.bubble.answer", { role: "group", "aria-label": "Answer" },
    task.status === "completed" && valueOf(task, member(task, "output")),
    task.error && h("p.problem", null, h("code", null, task.error.code), " ", prose(unmasked(task.error.message))),
    draft && h("pre.prose", null, unmasked(draft)),
    pending && h("p.muted", null, pending),
    questions.map((question) => asked(task, question, me)),
    h("div.row", null, stateBadge(task), task.degraded.length > 0 && badge("degraded"), linkToTask(task.id)));
}

function asked(task, { question, signal }, me) {
  const [href, action] = signal ? [taskLink(task.id), "Open the task"] : [url("#/inbox", { task: task.id }), "Review"];
  return h("div.notice", { "data-state": "waiting" },
    h("p", null, unmasked(question)),
    (signal || me.may.decide) && h("a.button", { href }, action));
}
