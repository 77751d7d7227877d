# A set of stored data holds a copy of this folder, which must load in every later release.
# Whatever must not run out before a later release opens the set has the longest time allowed.
team: kept

models:
  default:
    name: scripted
    base_url: ${OUTSIDE_MODEL}
    max_output_tokens: 200
    price: {input: 1, output: 2}
  reasoning: {name: responses, api: responses, base_url: "${OUTSIDE_MODEL}"}
  pausing: {name: messages, api: messages, base_url: "${OUTSIDE_MODEL}"}

tools:
  refund: {python: tools.py:refund, approval: {by: human, timeout: 36500d}}
  book: {python: tools.py:book, undo: tools.py:unbook}
  hold: {python: tools.py:hold, effect: idempotent, undo: tools.py:unbook}
  stamp: {python: tools.py:stamp, approval: human, undo: tools.py:unbook}
  copy: {python: tools.py:copy, effect: read}
  flaky: {python: tools.py:flaky, effect: idempotent, retries: 1}
  charge: {python: tools.py:charge}
  dawdle: {python: tools.py:dawdle, timeout: 100ms}
  mail: {python: tools.py:mail, effect: read, untrusted: true, cache: true}
  parcel: {python: tools.py:mail, effect: read, poll: 10ms}
  price: {python: tools.py:price, effect: read, stale: true}
  manual: {python: tools.py:manual, effect: "${MANUAL_EFFECT:-idempotent}"}
  stock:
    python: tools.py:stock
    effect: read
    breaker: {failures: 1, cooldown: 1s, max_wait: 36500d}
  recall: &tickets
    builtin: recall
    collection: tickets
    embeddings: {name: letters, base_url: "${OUTSIDE}/v1"}
  remember: {<<: *tickets, builtin: remember}
  precedents: {<<: *tickets, rows: tickets.csv, max_results: 1}

agents:
  writer: {instructions: writer}
  reception:
    instructions: reception
    history: {turns: 2, tools: true, summary: true}
    tools: [mail, refund, book, copy]
    handoffs: [billing]
  billing: {instructions: billing, description: Invoices., tools: [refund]}
  clerk:
    instructions: clerk
    tools: [refund, book, hold, flaky, charge, dawdle, price, stock, manual, ask_human]
  reader: {instructions: reader, tools: [manual], keep_rounds: 1}
  careful:
    instructions: {python: tools.py:brief}
    tools: [mail]
    must_use: [mail]
    guard: {output: tools.py:no_drafts}
  thinker: {instructions: thinker, model: reasoning, tools: [refund]}
  pauser: {instructions: pauser, model: pausing}
  traveller: {python: tools.py:travel, tools: [book, mail, parcel]}
  racer: {python: tools.py:race}
  guest: {python: tools.py:guest, model: default}
  librarian: {python: tools.py:look_up, tools: [recall, remember, precedents]}
  scanner: {python: tools.py:first_line}
  courier:
    python: tools.py:deliver
    tools: [mail, stamp]
    delegates: [scanner]
    guard: {output: tools.py:mask}
  assessor: {instructions: writer, accepts: tools.py:Claim}
  broken: {python: tools.py:broken}
  legal: {a2a: "${OUTSIDE}", timeout: 36500d}
  hasty: {a2a: "${OUTSIDE}", timeout: 1s}

flows:
  main: writer
  desk: reception
  clerk: clerk
  reader: reader
  careful: careful
  thinker: thinker
  pauser: pauser
  trip: traveller
  race: racer
  guest: guest
  library: librarian
  legal: legal
  hasty: hasty
  claim: assessor
  courier: [courier, {agent: clerk, input: call hold 2}]
  polish: {loop: writer, score: "1", max_rounds: 1}
  doomed: [clerk, broken]
  scan: [{wait: go}, scanner]
  nap: [{sleep: 20s}, writer]
  hibernate: [{sleep: 36500d}, writer]
  parcels: [{wait: first, as: first}, {wait: second, timeout: 36500d}, {value: "{{ [first, previous] }}"}]
  slow: {parallel: [{wait: never}, {wait: nor_this}], join: {timeout: 100ms}}
  tick: {value: "{{ input }}"}

schedules:
  often: {cron: "*/5 * * * * *", timezone: Europe/Paris, flow: tick, input: tock}

quotas:
  tenant: {tokens: 100000, per: day}
  tenants: {thrifty: {tokens: 600, per: month}}

guard: {input: tools.py:mask}
webhook: {url: "${OUTSIDE}/hook", secret_env: OUTSIDE_SECRET}
retention: 36500d
silence: 36500d
backoff: {first: 10ms, longest: 10ms}
