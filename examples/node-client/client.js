// A client of callboard's wire format, version 1, which docs/reference/wire.md describes.
import { createHash, createPrivateKey, createPublicKey, randomBytes, sign, verify } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { checkServerIdentity } from "node:tls";

import { jetstreamManager } from "@nats-io/jetstream";
import { connect, nkeyAuthenticator } from "@nats-io/transport-node";

const CHUNK_BYTES = 512 * 1024;
const POLL_MS = 100;
const PAYLOAD_MARK = ',"payload":';
// node:crypto takes a seed only inside PKCS #8, whose header is the same for every Ed25519 key.
const PKCS8_HEADER = Buffer.from("302e020100300506032b657004220420", "hex");

const randomHex = (bytes) => randomBytes(bytes).toString("hex");
const shortHash = (data) => createHash("sha256").update(data).digest("hex").slice(0, 32);
const keyOf = (task) => (/^[A-Za-z0-9][\w-]{0,63}$/.test(task) ? task : `_${shortHash(task)}`);

function privateKey(base64) {
  const key = Buffer.concat([PKCS8_HEADER, Buffer.from(base64, "base64")]);
  return createPrivateKey({ key, format: "der", type: "pkcs8" });
}

function publicKey(base64) {
  const x = Buffer.from(base64, "base64").toString("base64url");
  return createPublicKey({ key: { kty: "OKP", crv: "Ed25519", x }, format: "jwk" });
}

/** Left to itself, the library checks a server that is given by its IP address as "localhost". */
function tlsOptions(bus, caFile) {
  const hosts = bus.split(",").map((url) => new URL(url).hostname);
  const check = (_, certificate) => {
    const errors = hosts.map((host) => checkServerIdentity(host, certificate));
    return errors.every(Boolean) ? errors[0] : undefined;
  };
  return { caFile, checkServerIdentity: check };
}

export class Client {
  #team;
  #name;
  #key;
  #routerKeys;
  #connection;
  #manager;

  /** `env` has the variables of an exported identity's .env, and CALLBOARD_HOME. */
  static async connect(team, env = process.env) {
    const client = new Client();
    const home = env.CALLBOARD_HOME ?? ".callboard";
    const name = env.CALLBOARD_IDENTITY ?? "operator";
    const roster = JSON.parse(readFileSync(join(home, "roster.json"), "utf8"));
    client.#team = team;
    client.#name = name;
    client.#key = privateKey(readFileSync(join(home, "keys", `${name}.key`), "utf8"));
    client.#routerKeys = roster.identities.router.keys.map(({ key }) => publicKey(key));

    const bus = env.CALLBOARD_BUS ?? "nats://127.0.0.1:4222";
    const nkey = env.CALLBOARD_NATS_NKEY;
    client.#connection = await connect({
      servers: bus.split(","),
      inboxPrefix: `_INBOX.${name}`,
      ...(nkey && { authenticator: nkeyAuthenticator(Buffer.from(nkey)) }),
      ...(bus.startsWith("tls://") && { tls: tlsOptions(bus, env.CALLBOARD_NATS_CA) }),
    });
    client.#manager = await jetstreamManager(client.#connection, {
      apiPrefix: env.CALLBOARD_NATS_API_PREFIX ?? "$JS.API",
      checkAPI: false, // It asks about the account, which a client may not.
    });
    return client;
  }

  close() {
    return this.#connection.close();
  }

  /** Submits a task, and returns its result once it has ended or waits for a person. */
  async run(task, input, { signal } = {}) {
    const sent = await this.#submit(task, input);
    for (; ; await sleep(POLL_MS, null, { signal })) {
      const status = await this.status(task);
      if (!status) continue;
      // The id may be an earlier task's. A message either opens the trace or gets a receipt.
      const receipt = status.receipts?.[sent.id];
      if (receipt) throw new Error(`${receipt.code}: ${receipt.message}`);
      const applied = receipt === null || status.result.trace_id === sent.trace_id;
      if (applied && status.result.status !== "running") return status.result;
    }
  }

  /** The task's status as the router signed it, or null if there is none yet. */
  async status(task) {
    const envelope = await this.#last("status", keyOf(task));
    if (!envelope) return null;
    const { blobs = [], ...signed } = this.#verified(envelope);
    let status = signed;
    for (const { at, blob } of blobs) {
      const value = await this.#blob(task, blob);
      if (at.length === 0) status = value;
      else at.slice(0, -1).reduce((inner, part) => inner[part], status)[at.at(-1)] = value;
    }
    if (status.task !== task) throw new Error("The status is another task's.");
    return status;
  }

  async #submit(task, input) {
    const name = this.#name;
    const message = {
      version: 1,
      id: `${name}/${randomHex(16)}`,
      task,
      step: "task",
      sender: name,
      receiver: "router",
      body: { type: "submit", input },
      trace_id: randomHex(16),
      span_id: randomHex(8),
      time: Date.now() / 1000,
    };
    const payload = JSON.stringify(message);
    const signature = sign(null, this.#covered("message", payload), this.#key).toString("base64");
    const envelope = `{"signer":"${name}","signature":"${signature}"${PAYLOAD_MARK}${payload}}`;
    const subject = `callboard.${this.#team}.inbox.router.work.${name}`;
    await this.#manager.jetstream().publish(subject, envelope);
    return message;
  }

  #covered(purpose, payload) {
    const prefix = `callboard/1 ${purpose} ${this.#team}\n`;
    return Buffer.concat([Buffer.from(prefix), Buffer.from(payload)]);
  }

  /** Only the bytes that the signature covers are decoded and returned. */
  #verified(envelope) {
    const { signer, signature } = JSON.parse(envelope);
    const payload = envelope.subarray(envelope.indexOf(PAYLOAD_MARK) + PAYLOAD_MARK.length, -1);
    const covered = this.#covered("status", payload);
    const fits = (key) => verify(null, covered, key, Buffer.from(signature, "base64"));
    if (signer !== "router" || !this.#routerKeys.some(fits)) {
      throw new Error("The status is not signed by the router.");
    }
    return JSON.parse(payload);
  }

  async #blob(task, name) {
    const part = async (suffix) => {
      const data = await this.#last("blob", `${keyOf(task)}.${name}.${suffix}`);
      if (!data) throw new Error(`Blob ${name} is missing.`);
      return data;
    };
    const size = Number(await part("size"));
    const chunks = [];
    while (chunks.length * CHUNK_BYTES < size) chunks.push(await part(chunks.length));
    const data = Buffer.concat(chunks);
    if (shortHash(data) !== name) throw new Error(`Blob ${name} was altered.`);
    return JSON.parse(data);
  }

  async #last(stream, key) {
    const stored = await this.#manager.streams.getMessage(`callboard-${this.#team}-${stream}`, {
      last_by_subj: `callboard.${this.#team}.${stream}.${key}`,
    });
    return stored && Buffer.from(stored.data);
  }
}
