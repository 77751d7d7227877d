# yaml-language-server: $schema=team.schema.json
team: support

# The prompts are terse because a model on a laptop's CPU pays for every word.
models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}  # otherwise this one, run here
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-120}
    options: {temperature: 0}

tools:
  read_file: {roots: [notes]}

agents:
  classifier:
    instructions: |-
      Classify the bank customer's message.
      "My new card has not come" is card_arrival
      "My card was taken" is lost_or_stolen_card
      "Wrong PIN" is pin_blocked
      "I want my money back" is request_refund
      "Close my account" is terminate_account
      "I paid twice" is transaction_charged_twice
      Anything else is other
    output:
      type: object
      properties:
        intent:  # each has a note of the same name in notes/
          enum:
            - card_arrival
            - lost_or_stolen_card
            - pin_blocked
            - request_refund
            - terminate_account
            - transaction_charged_twice
            - other
        confidence: {type: number, minimum: 0, maximum: 1}
      required: [intent, confidence]
      additionalProperties: false

  librarian:
    python: agents.py:fetch_note
    tools: [read_file]

  writer:
    instructions: >-
      You are a bank's support agent. Reply to the customer in three short sentences.
      Say sorry, then give the policy's facts. Add nothing.

  checker:
    python: agents.py:check_reply
    retries: 0  # the same reply would fail again
    fallback: [quoter]  # the result then lists the failed check under `degraded`

  quoter:
    python: agents.py:quote_note

flows:
  main:
    - classifier
    - agent: librarian
      input: "{{ classifier.intent }}"
      as: note
    - agent: writer
      input: "Policy: {{ note }}\n\nCustomer: {{ input }}"
    - agent: checker
      input: {ticket: "{{ input }}", note: "{{ note }}", reply: "{{ writer }}"}
