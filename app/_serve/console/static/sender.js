// Gives a request a key, so that it counts once through a double click or a lost response.

import { stringify } from "./exact.js";

const DOUBLE_CLICK_MS = 1000;
export const newKey = () => [...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

export class Sender {
  #last = { content: null, key: null, answeredAt: Infinity };

  /** Calls `send(key)`. The key is the last one, if that had the same content and was not answered, or only just. */
  async once(content, send) {
    const text = stringify(content);
    const isRepeat = text === this.#last.content && performance.now() - this.#last.answeredAt < DOUBLE_CLICK_MS;
    const attempt = (this.#last = isRepeat ? this.#last : { content: text, key: newKey(), answeredAt: Infinity });
    const answer = await send(attempt.key);
    attempt.answeredAt = performance.now();
    return answer;
  }
}
