# yaml-language-server: $schema=team.schema.json
team: concierge

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}  # otherwise this one, run here
    stream: true

guard:
  input: checks.py:mask_cards  # runs before anything is stored

tools:
  find_order: {python: shop.py:find_order, effect: read}
  track_parcel: {python: shop.py:track_parcel, effect: read}
  refund:
    python: shop.py:refund
    effect: once
    approval: {by: human, timeout: 1d}  # after a day, the model is told no

agents:
  triage:
    description: Anything that is not about a delivery or a refund.
    instructions: >-
      You are the front desk of a kitchen shop. Hand deliveries to the delivery agent and refunds
      to billing, with the order's number in the note. Answer anything else in one sentence.
    history: {turns: 10, tools: true, summary: true}  # whoever takes over has this too
    handoffs: [delivery, billing]

  delivery:
    description: Where an order is, and when it arrives.
    instructions: >-
      You answer questions about deliveries. Use find_order, then track_parcel, and answer in two
      sentences. Hand refunds to billing, and anything else to triage.
    tools: [find_order, track_parcel]
    handoffs: [billing, triage]

  billing:
    description: Refunds for damaged goods.
    instructions: >-
      You refund damaged goods. You need the order's number and a photo of the damage: ask for what
      is missing. Then call refund once, and say what happened. Promise nothing. Hand deliveries to
      the delivery agent, and anything else to triage.
    tools: [find_order, refund]
    handoffs: [delivery, triage]
    guard: {output: checks.py:no_promises}  # so its text is shown only once it has passed

flows:
  main: triage
