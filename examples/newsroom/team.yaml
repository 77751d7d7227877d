# yaml-language-server: $schema=team.schema.json
team: newsroom

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-400${MODEL:+0}}  # ten times more if hosted
    options: {temperature: 0}

tools:
  recall:
    <<: &knowledge
      collection: newsroom  # shared by every agent and task
      embeddings: {name: "${EMBEDDINGS_MODEL:-}"}  # unless that is set, a small model run here
    notes: notes
    max_results: 3
  remember: *knowledge
  publish: {python: desk.py:publish, effect: once, approval: human}
  notify: {python: desk.py:notify, effect: idempotent}

agents:
  triage:
    instructions: |-
      Classify the user's message.
      question: it asks for a fact or a rule, like "When is the market open?"
      article: it asks for a text on a named subject, like "Write a piece on the fair."
      vague: it does not say what it is about, like "Can you handle it?"
    output:
      type: object
      properties:
        kind: {enum: [question, article, vague]}
      required: [kind]
      additionalProperties: false

  assistant:
    instructions: First call recall with the question. Then answer it in one sentence.
    tools: [recall]
    must_use: [recall]  # an answer that comes before this call is sent back

  planner:
    instructions: Do not write the article. List up to three short questions that it must answer.
    output:
      type: object
      properties:
        questions: {type: array, items: {type: string}, minItems: 1, maxItems: 3}
      required: [questions]
      additionalProperties: false

  researcher:
    python: desk.py:researcher
    tools: [recall]

  writer:
    instructions: >-
      Write a news article of at most four sentences. Use only the facts given, with their figures.
      If there is a critique, fix your draft to meet it.
    output:
      type: object
      properties:
        headline: {type: string}
        body: {type: string}
      required: [headline, body]
      additionalProperties: false

  critic:
    instructions: >-
      Compare the draft with the facts. Say in one sentence whether they support it, and score it:
      8 to 10 if they support all that it says, and 0 to 7 if it changes or invents a fact.
    output:
      type: object
      properties:
        critique: {type: string}
        score: {type: integer, minimum: 0, maximum: 10}
      required: [critique, score]
      additionalProperties: false

  publisher:
    python: desk.py:publisher
    tools: [publish, notify, remember]

flows:
  main:
    - triage
    - route: triage.kind
      input: "{{ input }}"
      cases:
        question: assistant
        article: {flow: pipeline}
        vague:
          - gate: blocking
            question: This job is vague. Approve it with a clearer brief as the value, or reject it.
          - flow: pipeline

  pipeline:
    - planner
    - agent: researcher
      input: {job: "{{ input }}", questions: "{{ planner.questions }}"}
    - loop:
        - agent: writer
          input:
            job: "{{ input }}"
            facts: "{{ researcher }}"
            draft: "{{ writer }}"
            critique: "{{ critic.critique }}"
        - agent: critic
          input: {facts: "{{ researcher }}", draft: "{{ writer }}"}
      until: critic.score >= 8
      score: critic.score
      max_rounds: 3
      else:
        gate: blocking
        question: No draft satisfied the critic. Go on with the best one?
        input: {draft: "{{ writer }}", review: "{{ critic }}"}
    - agent: publisher
      input: "{{ writer }}"
