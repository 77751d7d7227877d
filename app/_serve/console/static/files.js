// The files in a value. They are fetched with the token, so they are shown from blob URLs.

import { request, taskPath } from "./api.js";
import { h } from "./dom.js";
import { bytes, plural, unmasked } from "./format.js";

const MAX_FILES = 50;
const RASTER = /^image\/(png|jpeg|gif|webp|avif|bmp)$/;
const REF = /^file:[0-9a-f]{32}-\d{1,9}$/;

const isFile = (fields) =>
  Object.keys(fields ?? {}).length === 4 && Number.isInteger(fields.size) &&
  [fields.name, fields.media_type, fields.ref].every((text) => typeof text === "string") && REF.test(fields.ref);

function filesIn(value) {
  if (value === null || typeof value !== "object") return [];
  const parts = Object.values(value);
  return parts.length === 1 && isFile(value.$file) ? [value.$file] : parts.flatMap(filesIn);
}

/** Shows each file that the value holds, once. */
export function files(task, value) {
  const found = [...new Map(filesIn(value).map((file) => [file.ref, file])).values()];
  return found.length > 0 && h("div.files", null,
    found.slice(0, MAX_FILES).map(({ ref, name, media_type: type, size }) =>
      h("task-file", { "data-key": ref, task, ref, name, type, size })),
    found.length > MAX_FILES && h("p.muted", null, `Only the first ${plural(MAX_FILES, "file")} are shown.`));
}

export function save(blob, name) {
  const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

// An image is fetched once it is in view, since each counts towards the rate limit.
const inView = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    inView.unobserve(target);
    target.preview();
  }
});

/** Its content is in a shadow root, where a refresh of the page does not disturb it. */
class TaskFile extends HTMLElement {
  #root = this.attachShadow({ mode: "open" });
  #problem = h("span", { part: "problem", role: "status" });
  #image = null;

  connectedCallback() {
    const [name, type, size] = ["name", "type", "size"].map((key) => this.getAttribute(key));
    const label = unmasked(name).slice(0, 200);
    this.#root.replaceChildren(
      h("button", { part: "name", "aria-label": `Download ${label}`, onclick: () => this.#download() }, label),
      h("span", { part: "about" }, `${unmasked(type).slice(0, 100)} · ${bytes(Number(size))}`),
      this.#problem);
    if (RASTER.test(type)) inView.observe(this);
  }

  disconnectedCallback() {
    inView.unobserve(this);
    if (this.#image) URL.revokeObjectURL(this.#image.src);
    this.#image = null;
  }

  async preview() {
    const blob = await this.#fetch();
    // The value may lie about the type, so the gateway's word decides.
    if (!blob || !RASTER.test(blob.type) || !this.isConnected || this.#image) return;
    const alt = unmasked(this.getAttribute("name"));
    const image = (this.#image = h("img", { part: "image", alt, src: URL.createObjectURL(blob) }));
    image.onerror = () => {
      image.remove();
      this.#problem.textContent = "This is not an image that the browser can show.";
    };
    this.#root.prepend(image);
  }

  async #download() {
    const blob = await this.#fetch();
    if (blob) save(blob, unmasked(this.getAttribute("name")));
  }

  async #fetch() {
    this.#problem.textContent = "";
    try {
      const path = `${taskPath(this.getAttribute("task"))}/files/${encodeURIComponent(this.getAttribute("ref"))}`;
      return await (await request(path)).blob();
    } catch (error) {
      this.#problem.textContent = error.message;
      return null;
    }
  }
}
customElements.define("task-file", TaskFile);
