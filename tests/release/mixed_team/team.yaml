# Every release runs this team, so it uses nothing that the first one lacks.
team: ${TEAM}

models:
  default:
    name: scripted
    base_url: ${MODEL_URL}
    max_output_tokens: 200
    price: {input: 1, output: 2}

tools:
  refund: {python: tools.py:refund, effect: once, approval: human}
  notify: {python: tools.py:notify, effect: once}
  lookup: {python: tools.py:lookup, effect: read}
  charge: {python: tools.py:charge, effect: once}
  account: {python: tools.py:account, effect: read}

agents:
  writer: {instructions: writer, history: 2, concurrency: 4}
  critic: {instructions: critic}
  clerk: {instructions: clerk, tools: [refund]}
  herald: {instructions: herald, tools: [notify]}
  finder: {instructions: finder, tools: [lookup]}
  cashier: {instructions: cashier, tools: [charge]}
  teller: {instructions: teller, tools: [account]}
  pricer: {instructions: pricer, output: tools.py:Quote}
  origin: {python: tools.py:origin}

flows:
  main: [writer, critic]
  refund: [clerk, writer]
  notify: herald
  review: [writer, {gate: blocking, question: "Send it?"}, critic]
  each: {map: input, do: writer, concurrency: 1}
  joined: {parallel: [writer, critic]}
  raising: [finder, cashier]
  charge: cashier
  quote: pricer
  account: teller
  origin: origin

budget: {tokens: 100000, usd: 1}
