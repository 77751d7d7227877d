# yaml-language-server: $schema=team.schema.json
team: panel

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-400${MODEL:+0}}  # ten times more if hosted
    options: {temperature: 0}

agents:
  security:
    instructions: >-
      Say in one short sentence whether the proposed change makes the service better or worse.
      Approve it if better, and reject it if harmful. Say revise for a trade-off. If you are shown
      other reviews, change your verdict only for a better reason. Your main concern is security.
    output: &review
      type: object
      properties:
        reason: {type: string}
        verdict: {enum: [approve, revise, reject]}
      required: [reason, verdict]
      additionalProperties: false

  reliability:
    instructions: >-
      Say in one short sentence whether the proposed change makes the service better or worse.
      Approve it if better, and reject it if harmful. Say revise for a trade-off. If you are shown
      other reviews, change your verdict only for a better reason. Your main concern is reliability.
    output: *review

  cost:
    instructions: >-
      Say in one short sentence whether the proposed change makes the service better or worse.
      Approve it if better, and reject it if harmful. Say revise for a trade-off. If you are shown
      other reviews, change your verdict only for a better reason. Your main concern is cost.
    output: *review

  comparer:
    python: agents.py:compare

  arbiter:
    instructions: >-
      The reviewers' vote is tied. Weigh their reasons, then give a one-sentence reason and the
      final verdict.
    output: *review

flows:
  main:
    # Each reviewer sees the proposal and nothing of the others.
    - parallel: [security, reliability, cost]
      join: {need: 2, merge: comparer}
    - route: "'contradiction' if comparer.contradiction else 'agreement'"
      as: decision
      cases:
        agreement: {value: "{{ comparer.reviews.values() | first }}"}
        contradiction:
          debate: [security, reliability, cost]
          input: {proposal: "{{ input }}", reviews: "{{ comparer.reviews }}"}
          max_rounds: 2
          join: {need: 2, vote: verdict, arbiter: arbiter}
    - value:
        verdict: "{{ decision.verdict }}"
        reason: "{{ decision.reason }}"
        contradiction: "{{ comparer.contradiction }}"
        settled_by: "{{ 'arbiter' if arbiter else 'vote' if comparer.contradiction else 'agreement' }}"
