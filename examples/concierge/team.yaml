# yaml-language-server: $schema=team.schema.json
team: concierge

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    stream: true
    options: {temperature: 0}
  vision:  # the inspector's
    name: ${MODEL:-}
    api: ${MODEL_API:-}
    local: ${LOCAL_VISION_MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-100${MODEL:+0}}  # ten times more if hosted
    options: {temperature: 0}

guard:
  input: checks.py:mask_cards  # runs before anything is stored

tools:
  find_order: {python: shop.py:find_order, effect: read}
  track_order: {python: shop.py:track_order, effect: read}
  refund:
    python: shop.py:refund
    effect: once
    approval: {by: human, timeout: 1d}  # after a day, the customer is told no

agents:
  triage:
    instructions: >-
      You are the front desk of a kitchen shop, and cannot see orders. For where an order is, call
      transfer_to_delivery. For damage or a refund, call transfer_to_billing. Answer anything else
      in one sentence.
    history: {turns: 10, tools: true, summary: true}  # whoever takes over has this too
    handoffs: [delivery, billing]

  delivery:
    description: Where an order is, and when it arrives.
    instructions: >-
      Use track_order once, then answer the customer in one sentence.
      For damage or a refund, use transfer_to_billing instead.
    tools: [track_order]
    handoffs: [billing]

  billing:
    description: Refunds for damaged goods.
    instructions: >-
      You take claims for damaged goods. In one sentence, ask the customer to attach a photo of the
      damage, and for the order's number if they have not given it. Promise nothing.
      For where an order is, call transfer_to_delivery.
    tools: [find_order]
    handoffs: [delivery]
    guard: {output: checks.py:no_promises}  # so its text is shown only once it has passed

  claims:  # code, so that the photo reaches the refund unchanged
    python: agents.py:claim
    history: 10
    delegates: [reader, inspector]
    tools: [refund]

  reader:
    description: Finds the order that a claim is about.
    instructions: >-
      These are a customer's messages. Give the number of the order that they say is damaged,
      or null if they gave none.
    output:
      type: object
      properties: {order: {type: [integer, "null"]}}
      required: [order]

  inspector:
    description: Says what a photo shows.
    model: vision

flows:
  main:
    route: "'photo' if input.files | default([]) else 'text'"
    cases: {photo: claims, text: triage}
