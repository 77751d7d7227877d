// Reads listings of tasks, and words what the list and a conversation both say of one.

import { parse, request, url } from "./api.js";
import { badge, h } from "./dom.js";
import { taskLink, unmasked, until } from "./format.js";

/**
 * Returns up to `limit` tasks, and the `before` of the next page if there may be one.
 * The gateway bounds the work for one answer, so that may be short. `onShort` is told what has been found so far.
 */
export async function findTasks(filter, limit, signal, onShort = () => {}) {
  const found = new Map();
  for (let before = filter.before; ; onShort([...found.values()])) {
    const response = await request(url("v1/tasks", { ...filter, before, limit: limit - found.size }), { signal });
    for (const task of parse(await response.text())) found.set(task.id, task);
    before = response.headers.get("X-Next-Before");
    if (!before || found.size === limit) return { tasks: [...found.values()], before };
  }
}

export const NO_ROUTER = "Stored, and waiting for a router to take it up.";
export const CANCEL_WARNING = "Calls that have an undo are undone. The rest stay done.";

export const isUnfinished = (task) => task.status === "running" || task.status === "waiting";

export const stateBadge = (task) => badge(task.queued ? "queued" : task.status);

/** A name with a space at either end, or with a line break, is quoted, so that it cannot pass for another. */
export const spelt = (name) => unmasked(/^\s|[\t\n\r]|\s$/.test(name) ? JSON.stringify(name) : name);

export const linkToTask = (id) => h("a.mono.name", { href: taskLink(id) }, spelt(id));

export const sessionLink = (name, tenant) => url("#/session", { name, tenant });

/** What an unfinished task waits for, if that is known. */
export function awaited({ queued, behind, waiting_for: [question], wakes_at: waking }) {
  const now = Date.now() / 1000;
  if (queued) return behind ? `Queued behind ${spelt(behind)}` : NO_ROUTER;
  if (question?.signal && question.expires_at) return `Waits for the signal ${question.signal} ${until(question.expires_at, now)}`;
  return question?.question ?? (waking ? `Sleeps ${until(waking, now)}` : "");
}
