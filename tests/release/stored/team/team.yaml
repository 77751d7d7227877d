# Released stores were made with this team, so it must load unchanged in every later release.
team: kept

models:
  default:
    name: scripted
    base_url: ${MODEL_URL}
    max_output_tokens: 200
    price: {input: 1, output: 2}

tools:
  refund: {python: tools.py:refund, effect: once, approval: human}
  notify: {python: tools.py:notify, effect: once}
  manual: {python: tools.py:manual, effect: read}

agents:
  writer: {instructions: writer, history: 2}
  critic: {instructions: critic}
  clerk: {instructions: clerk, tools: [refund]}
  herald: {instructions: herald, tools: [notify]}
  lead: {python: tools.py:lead, tools: [manual], delegates: [writer]}
  broken: {python: tools.py:broken}
  shaky: {python: tools.py:broken, fallback: [writer]}

flows:
  main: [writer, critic]
  refund: [clerk, writer]
  notify: herald
  review: [writer, {gate: blocking, question: "Send it?"}, critic]
  each: {map: input, do: writer, concurrency: 1}
  broken: broken
  everything:
    - lead
    - route: "'one'"
      cases: {one: shaky}
    - parallel: [writer, broken, {flow: main}]
      join: {need: 2}
    - value: "{{ previous.writer }}"
    - loop: critic
      max_rounds: 2
    - debate: [writer, critic]
      max_rounds: 1
    - gate: advisory
    - value: "{{ previous.critic }}"

budget: {tokens: 100000, usd: 1}
