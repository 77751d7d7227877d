# yaml-language-server: $schema=team.schema.json
team: returns

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    options: {temperature: 0}

tools:
  book_label:
    python: shop.py:book_label
    effect: idempotent
    undo: shop.py:cancel_label  # if the task fails or is cancelled
  send_mail: {python: shop.py:send_mail, effect: idempotent}
  refund:
    python: shop.py:refund
    effect: once
    approval: {by: human, when: untrusted}  # if an agent has read outside text, such as a web page

agents:
  reader:
    instructions: A customer wants to return an order. Give the number of that order.
    output:
      type: object
      properties: {order: {type: integer}}
      required: [order]
  booker: {python: agents.py:book, tools: [book_label, send_mail]}
  reminder: {python: agents.py:remind, tools: [send_mail]}
  cashier: {python: agents.py:pay, tools: [refund]}

flows:
  main:
    - reader
    - booker
    - wait: parcel_back
      timeout: ${WEEK:-7d}
      else:
        - {agent: reminder, input: "{{ booker }}"}
        - wait: parcel_back  # with no `else`, the task fails at this timeout
          timeout: ${WEEK:-7d}
    - {agent: cashier, input: "{{ booker }}"}
