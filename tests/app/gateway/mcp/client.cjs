// Runs a task through the official client, for each server and revision on stdin.
// A person approves whatever is asked. It prints what each run saw.
const { Client, StreamableHTTPClientTransport } = require("@modelcontextprotocol/client");
const { StdioClientTransport } = require("@modelcontextprotocol/client/stdio");

async function run({ url, token, command, revision, input }) {
  const mode = revision < "2026" ? "legacy" : { pin: revision };
  const options = { capabilities: { elicitation: {} }, versionNegotiation: { mode } };
  const client = new Client({ name: "test", version: "1" }, options);
  const [forms, progress] = [[], []];
  client.setRequestHandler("elicitation/create", ({ params }) => {
    forms.push(params.message);
    return { action: "accept", content: { decision: "approve" } };
  });
  const requestInit = { headers: { Authorization: `Bearer ${token}` } };
  const transport = url
    ? new StreamableHTTPClientTransport(new URL(url), { requestInit })
    : new StdioClientTransport({ ...command, env: process.env, stderr: "ignore" });
  await client.connect(transport, { timeout: 100_000 });
  await client.listTools(); // From here on, the client checks results against their schemas.
  const onprogress = ({ message }) => progress.push(message);
  const paid = await client.callTool({ name: "teller", arguments: { input } }, { onprogress });
  const judged = await client.callTool({ name: "judged", arguments: { order: 7 } });
  const spoken = client.getNegotiatedProtocolVersion();
  await client.close();
  const outputs = [paid, judged].map((each) => each.structuredContent.output);
  return { revision: spoken, forms, progress, outputs };
}

const runs = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
Promise.all(runs.map(run)).then((seen) => console.log(JSON.stringify(seen)));
