# yaml-language-server: $schema=team.schema.json
team: support

# The prompts are terse because a model on a laptop's CPU pays for every word.
models:
  default: &model
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}  # otherwise this one, run here
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-200${MODEL:+0}}  # ten times more if hosted
    options: {temperature: 0}
  light:  # the understudy's: name a cheaper model here, best at another provider
    <<: *model
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-50${MODEL:+0}}  # ten times more if hosted

tools:
  read_file: {roots: [notes]}
  find_payment: {python: payments.py:find_payment, effect: read}
  refund: {python: payments.py:refund, effect: once, approval: human}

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
    output: &classification
      type: object
      properties:
        intent: &intent  # each has a note of the same name in notes/
          enum: &intents
            - card_arrival
            - lost_or_stolen_card
            - pin_blocked
            - request_refund
            - terminate_account
            - transaction_charged_twice
            - other
        confidence: &confidence {type: number, minimum: 0, maximum: 1}
      required: [intent, confidence]
      additionalProperties: false
    fallback: [understudy, rules, human]

  understudy:
    model: light
    instructions: Name the intent of the bank customer's message.
    output: *classification
    retries: 0

  rules:
    python: agents.py:classify_by_keywords
    retries: 0

  librarian:
    python: agents.py:fetch_notes
    tools: [read_file]

  writer:
    instructions: >-
      You are a bank's support agent. Reply to the customer in three short sentences.
      Say sorry, then give the policy's facts. Add nothing.
    fallback: [human]

  checker:
    python: agents.py:check_reply
    retries: 0  # the same reply would fail again
    fallback: [quoter]  # the result then lists the failed check under `degraded`

  quoter:
    python: agents.py:quote_note

  cashier:
    python: payments.py:settle
    tools: [find_payment, refund]

  generalist:  # the classifier's and the writer's work in one call, for the flow `single`
    instructions: |-
      You are a bank's support agent. Classify the customer's message.
      "My new card has not come" is card_arrival
      "My card was taken" is lost_or_stolen_card
      "Wrong PIN" is pin_blocked
      "I want my money back" is request_refund
      "Close my account" is terminate_account
      "I paid twice" is transaction_charged_twice
      Anything else is other
      Reply to the customer in three short sentences.
      Say sorry, then give the facts of that intent's policy. Add nothing.
    output:
      type: object
      properties: {intent: *intent, confidence: *confidence, reply: {type: string}}
      required: [intent, confidence, reply]
      additionalProperties: false
    fallback: [human]

flows:
  main:
    - classifier
    - &review
      gate: blocking
      when: classifier.confidence < 0.7  # may catch nothing: see the plot of `callboard eval`
      question: "Is this right, for the ticket: {{ input }}"
      as: reviewed  # as the person corrected it
    - agent: librarian
      input: ["{{ reviewed.intent }}"]
      as: notes
    - agent: writer
      input: "Policy: {{ notes[reviewed.intent] }}\n\nCustomer: {{ input }}"
    - agent: checker
      input: {ticket: "{{ input }}", note: "{{ notes[reviewed.intent] }}", reply: "{{ writer }}"}
    - &refund_if_asked
      route: reviewed.intent
      cases:
        request_refund:
          agent: cashier
          input: {ticket: "{{ input }}", reply: "{{ checker }}"}
      else: {value: "{{ checker }}"}

  single:
    - agent: librarian
      input: *intents
      as: notes
    - agent: generalist
      input: |-
        Policies:
        {% for intent, note in notes.items() %}{{ intent }}: {{ note }}
        {% endfor %}
        Customer: {{ input }}
      as: classifier  # so that one file of evals serves both flows
    - *review
    - agent: checker
      input:
        ticket: "{{ input }}"
        note: "{{ notes[reviewed.intent] }}"
        reply: "{{ reviewed.reply }}"
    - *refund_if_asked
