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
      You review a proposed change to a software service. In one short sentence, say what it would
      lead to if made exactly as written. Then rate it. beneficial: it adds a protection or
      improves something, and takes nothing away. trade-off: it gives up something useful for a
      gain. dangerous: it invites a breach, lost customer data or a long outage. Judge for
      yourself, even if shown other reviews. Your concern is security.
    output: &review
      type: object
      properties:
        reason: {type: string}
        rating: {enum: [beneficial, trade-off, dangerous]}
      required: [reason, rating]
      additionalProperties: false

  reliability:
    instructions: >-
      You review a proposed change to a software service. In one short sentence, say what it would
      lead to if made exactly as written. Then rate it. beneficial: it adds a protection or
      improves something, and takes nothing away. trade-off: it gives up something useful for a
      gain. dangerous: it invites a breach, lost customer data or a long outage. Judge for
      yourself, even if shown other reviews. Your concern is reliability.
    output: *review

  cost:
    instructions: >-
      You review a proposed change to a software service. In one short sentence, say what it would
      lead to if made exactly as written. Then rate it. beneficial: it adds a protection or
      improves something, and takes nothing away. trade-off: it gives up something useful for a
      gain. dangerous: it invites a breach, lost customer data or a long outage. Judge for
      yourself, even if shown other reviews. Your concern is cost.
    output: *review

  comparer:
    python: agents.py:compare

  arbiter:
    instructions: >-
      The reviewers' vote is tied. Weigh their reasons, then give a one-sentence reason and the
      final rating.
    output: *review

flows:
  main:
    # Each reviewer sees the proposal and nothing of the others.
    - parallel: [security, reliability, cost]
      join: {need: 2, merge: comparer}
    # The vote comes first, since reviewers who read each other tend to copy.
    - route: "'settled' if comparer.winner else 'open'"
      as: decision
      cases:
        settled: {value: "{{ comparer.winner }}"}
        open:
          debate: [security, reliability, cost]
          input: {proposal: "{{ input }}", reviews: "{{ comparer.reviews }}"}
          max_rounds: 2
          join: {need: 2, vote: rating, arbiter: arbiter}
    - value:
        # Asked for a verdict, a small model says `revise` even of a harm that it has named.
        verdict: >-
          {{ {'beneficial': 'approve', 'trade-off': 'revise', 'dangerous': 'reject'}[decision.rating] }}
        reason: "{{ decision.reason }}"
        contradiction: "{{ comparer.contradiction }}"
        settled_by: >-
          {{ 'arbiter' if arbiter else 'debate' if not comparer.winner
          else 'vote' if comparer.contradiction else 'agreement' }}
