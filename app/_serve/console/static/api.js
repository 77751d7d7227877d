// The token travels in a header only, and is forgotten when the tab closes.

import { plain } from "./messages.js";

import { checkStorable, parse, stringify } from "./exact.js";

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

export async function request(path, { headers, ...options } = {}) {
  const authorized = { ...headers, Authorization: `Bearer ${token.get()}` };
  const response = await fetch(path, { ...options, headers: authorized }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The gateway cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const refusal = new Refusal(response.status, body.error);
  if (response.status === 401) dispatchEvent(new CustomEvent("refused", { detail: refusal }));
  throw refusal;
}

export function url(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const get = async (path, query, signal) =>
  parse(await (await request(url(path, query), { signal })).text());

export async function post(path, body) {
  checkStorable(body);
  const headers = { "Content-Type": "application/json" };
  return parse(await (await request(path, { method: "POST", headers, body: stringify(body) })).text());
}

/** A browser resolves `.` and `..` in a path however they are encoded, so the gateway takes them after a `$`. */
export const segment = (id) => (/^\.\.?$/.test(id) ? `$${id}` : encodeURIComponent(id));

export const taskPath = (id) => `v1/tasks/${segment(id)}`;
