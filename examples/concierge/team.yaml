# yaml-language-server: $schema=team.schema.json
team: concierge

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    options: {temperature: 0}
  vision:  # the inspector's
    name: ${MODEL:-}
    api: ${MODEL_API:-}
    local: ${LOCAL_VISION_MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-100${MODEL:+0}}  # ten times more if hosted
    stream: true  # the writers are not streamed, since their text is checked first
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
  reader:
    instructions: >-
      Sort the customer's last message to a kitchen shop. Its topic is delivery if it is about
      where an order is or when it comes, damage if it is about broken goods or a refund, and
      otherwise other. Give the number of the order that it is about, which may be in an earlier
      message, or null if the customer gave none.
    history: 10
    output:
      type: object
      properties:
        topic: {enum: [delivery, damage, other]}
        order: {type: [integer, "null"]}
      required: [topic, order]

  # These four are code, since a small model skips tools and then makes up their results.
  triage:
    python: agents.py:triage
    history: 10  # whoever takes over has this too
    handoffs: [delivery, billing]

  delivery:
    description: Where an order is, and when it arrives.
    python: agents.py:delivery
    tools: [track_order]
    delegates: [delivery_writer]
    handoffs: [billing]

  billing:
    description: Refunds for damaged goods.
    python: agents.py:billing
    tools: [find_order]
    delegates: [billing_writer]
    handoffs: [delivery]

  claims:
    python: agents.py:claim
    history: 10
    tools: [refund]
    delegates: [inspector]

  delivery_writer:
    description: Answers from what the carrier said.
    instructions: >-
      You write for a kitchen shop. Answer the customer in one sentence, from the facts alone.
      Name the item, and any day that the facts give.
    history: {turns: 10, summary: true}

  billing_writer:
    description: Asks for a photo of the damage.
    instructions: >-
      You write for a kitchen shop. Answer the customer in one sentence, from the facts alone, and
      ask them to attach the photo. Do not say that they will get a refund.
    history: {turns: 10, summary: true}
    guard: {output: checks.py:no_promises}

  inspector:
    description: Says what a photo shows.
    model: vision

flows:
  main:
    - value: "{{ input if input is string else input.text | default('') }}"
      as: text
    - agent: reader
      input: "{{ text or 'Here is a photo.' }}"
    - route: "'photo' if input.files | default([]) else 'text'"
      input:
        text: "{{ text }}"
        files: "{{ input.files | default([]) }}"
        topic: "{{ reader.topic }}"
        order: "{{ reader.order }}"
      cases: {photo: claims, text: triage}
