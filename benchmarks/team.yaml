# The team of scenarios.py. Its tasks are as cheap as they can be, so that 100,000 take minutes.
team: scale

models:
  default:
    name: stub
    base_url: ${OPENAI_BASE_URL}

agents:
  doubler:
    python: doubler.py:double
  capped:
    instructions: You are agent0.
    concurrency: 4

flows:
  main: [doubler]
  wait: [{gate: blocking}]
  each: [{map: input, do: doubler, concurrency: 64}]
  each_then_wait: [{map: input, do: doubler, concurrency: 64}, {wait: go}]
  ask: [capped]
  sleep: [{sleep: {until: input}}]
  nap: [{sleep: 1s}]
