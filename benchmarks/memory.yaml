# The team of tables/memory.py.
team: memory

limits: {body_bytes: 70000000}

models:
  default:
    name: stub
    base_url: ${OPENAI_BASE_URL}
    stream: true

agents:
  counter:
    python: sizes.py:count
  writer:
    python: sizes.py:write
    concurrency: 1
  talker:
    instructions: You are agent0.

flows:
  main: [counter]
  each: [{map: input, do: counter, concurrency: 16}]
  write: [writer]
  talk: [{gate: blocking}, talker]
  chat: [talker]
