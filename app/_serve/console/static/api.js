// The token travels in a header only, and is forgotten when the tab closes.

import { checkStorable, parse, stringify } from "./exact.js";
import { plain } from "./messages.js";

export { parse };

const KEY = "callboard.token";
export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(status, { code = "", message = `The gateway answered ${status}.` } = {}) {
    super(plain(message));
    Object.assign(this, { status, code });
  }
}

/** No answer came, so the request may or may not have taken effect. */
export class Unanswered extends Error {}

function unanswered(error) {
  throw error.name === "AbortError" ? error : new Unanswered("The gateway cannot be reached.");
}

export async function request(path, { headers, ...options } = {}) {
  const sent = token.get();
  const authorized = { ...headers, Authorization: `Bearer ${sent}` };
  const response = await fetch(path, { ...options, headers: authorized }).catch(unanswered);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const refusal = new Refusal(response.status, body.error);
  // A late refusal of an earlier token says nothing about the one that has replaced it.
  if (response.status === 401 && sent === token.get()) dispatchEvent(new CustomEvent("refused", { detail: refusal }));
  throw refusal;
}

export function url(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const get = async (path, query, signal) =>
  parse(await (await request(url(path, query), { signal })).text());

/** Returns the answer's HTTP `status` beside its `value`. */
export async function send(path, body) {
  checkStorable(body);
  const headers = { "Content-Type": "application/json" };
  const response = await request(path, { method: "POST", headers, body: stringify(body) });
  return { status: response.status, value: parse(await response.text().catch(unanswered)) };
}

export const post = async (path, body) => (await send(path, body)).value;

/** A browser resolves `.` and `..` in a path however they are encoded, so the gateway takes them after a `$`. */
export const segment = (id) => (/^\.\.?$/.test(id) ? `$${id}` : encodeURIComponent(id));

export const taskPath = (id) => `v1/tasks/${segment(id)}`;
