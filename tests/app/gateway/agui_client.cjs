// Plays the turns on stdin through the official client, which checks the order of events.
// It prints the client's state after each. A turn has `say`, a `resume` payload, or neither.
const { HttpAgent } = require("@ag-ui/client");

async function main() {
  const { url, token, turns } = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
  const agent = new HttpAgent({ url, headers: { Authorization: `Bearer ${token}` } });
  const states = [];
  for (const turn of turns) {
    if (turn.say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: turn.say });
    const reply = turn.resume ? { status: "resolved", payload: turn.resume } : { status: "cancelled" };
    const resume = agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...reply }));
    const events = [];
    const onEvent = ({ event }) => {
      events.push(event);
      if (event.type === turn.abortAt) agent.abortRun();
      if (event.type === "TEXT_MESSAGE_CONTENT" && turn.postOnText) {
        fetch(turn.postOnText, { method: "POST" });
      }
    };
    await agent.runAgent({ resume }, { onEvent });
    states.push(structuredClone({ events, messages: agent.messages, open: agent.pendingInterrupts }));
  }
  console.log(JSON.stringify(states));
}

main();
