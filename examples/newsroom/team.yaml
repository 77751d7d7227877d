# yaml-language-server: $schema=team.schema.json
team: newsroom

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}  # otherwise this one, run here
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
      Sort the newsroom's job.
      simple: a colleague's question about a fact or the house style
      sensitive: anything to be published
      unclear: the subject or the aim is not stated
    output:
      type: object
      properties:
        kind: {enum: [simple, sensitive, unclear]}
      required: [kind]
      additionalProperties: false

  assistant:
    instructions: Look the question up with recall, and answer it in one sentence.
    tools: [recall]

  planner:
    instructions: List up to three questions that this article must answer.

  researcher:
    instructions: >-
      Look up the plan's questions with recall. Save your main finding with remember.
      Then list the facts, each with its source.
    tools: [recall, remember]

  writer:
    instructions: >-
      Write a short article from the facts alone. If there is a critique, fix your draft to meet it.
    tools: [recall]
    output:
      type: object
      properties:
        headline: {type: string}
        body: {type: string}
      required: [headline, body]
      additionalProperties: false

  critic:
    instructions: >-
      Say what the draft must fix, and score it from 0 to 10.
      A claim that the facts do not support scores under 8.
    tools: [recall]
    output:
      type: object
      properties:
        critique: {type: string}
        score: {type: integer, minimum: 0, maximum: 10}
      required: [critique, score]
      additionalProperties: false

  publisher:
    python: desk.py:publisher
    tools: [publish, notify]

flows:
  main:
    - triage
    - route: triage.kind
      input: "{{ input }}"
      cases:
        simple: assistant
        sensitive: {flow: pipeline}
        unclear:
          - gate: blocking
            question: This job is unclear. Approve it with a clearer brief as the value, or reject it.
          - flow: pipeline

  pipeline:
    - planner
    - agent: researcher
      input: {job: "{{ input }}", plan: "{{ planner }}"}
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
