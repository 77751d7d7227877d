// Reads {url, token, transport} from stdin, drives the team with the official client, and prints
// what came back.
const { readFileSync } = require("node:fs");
const { randomUUID } = require("node:crypto");
const a2a = require("@a2a-js/sdk");
const { ClientFactory, ClientFactoryOptions } = require("@a2a-js/sdk/client");

const { url, token, transport } = JSON.parse(readFileSync(0, "utf8"));
const options = { serviceParameters: { Authorization: `Bearer ${token}` } };
const request = (parts, fields = {}) =>
  a2a.SendMessageRequest.fromJSON({
    message: { messageId: randomUUID(), role: "ROLE_USER", parts, ...fields },
  });

async function all(stream) {
  const events = [];
  for await (const event of stream) events.push(a2a.StreamResponse.toJSON(event));
  return events;
}

async function main() {
  const preferred = { preferredTransports: [transport] };
  const settings = ClientFactoryOptions.createFrom(ClientFactoryOptions.default, preferred);
  const client = await new ClientFactory(settings).createFromUrl(url);
  const send = async (...given) =>
    a2a.Task.toJSON(await client.sendMessage(request(...given), options));

  const asked = await send([{ text: "refund 1" }]);
  const question = asked.status.message.parts[1].data.question.id;
  const answer = request([{ data: { decision: "approve", question } }], { taskId: asked.id });
  const streamed = await all(client.sendMessageStream(answer, options));
  const again = a2a.Task.toJSON(await client.sendMessage(answer, options));

  const file = { raw: "aGk=", filename: "a.txt", mediaType: "text/plain" };
  const echoed = await send([file], { metadata: { skill: "first_file" } });

  const { id } = await send([{ text: "x" }], { metadata: { skill: "twice" } });
  const subscription = client.resubscribeTask({ id }, options);
  await subscription.next();
  await client.cancelTask({ id }, options);
  const followed = await all(subscription);

  const wanted = a2a.ListTasksRequest.fromJSON({ contextId: asked.contextId });
  const listed = (await client.listTasks(wanted, options)).tasks.map((task) => task.id);
  const missing = await client.getTask({ id: "nothing" }, options).catch((error) => error.name);
  console.log(JSON.stringify({ asked, streamed, again, echoed, followed, listed, missing }));
}

main();
