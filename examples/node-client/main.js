// With TEXT, submits a task and waits for it. Without, reads a task's result as it stands.
import { Client } from "./client.js";

const WAIT_SECONDS = 300;
const EXIT_CODES = { completed: 0, running: 0, failed: 1, cancelled: 1, waiting: 3 };

async function main(team, task, text) {
  if (task === undefined) throw new Error("Usage: node main.js TEAM ID [TEXT]");
  const client = await Client.connect(team);
  try {
    const signal = AbortSignal.timeout(WAIT_SECONDS * 1000);
    const result =
      text === undefined
        ? (await client.status(task))?.result
        : await client.run(task, text, { signal });
    if (!result) throw new Error(`There is no task ${JSON.stringify(task)}.`);
    console.log(JSON.stringify(result));
    return EXIT_CODES[result.status];
  } finally {
    await client.close();
  }
}

try {
  process.exitCode = await main(...process.argv.slice(2));
} catch (error) {
  const late = `No result after ${WAIT_SECONDS} s. The task is kept: see \`callboard health\`.`;
  console.error(error.name === "AbortError" ? late : error.message);
  process.exitCode = 2;
}
