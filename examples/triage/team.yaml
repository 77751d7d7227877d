# yaml-language-server: $schema=team.schema.json
team: triage

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-100${MODEL:+0}}  # ten times more if hosted
    options: {temperature: 0}

tools:
  same_meaning: {builtin: recall, collection: precedents, rows: precedents.csv, max_results: 10}
  same_words: {builtin: recall, collection: precedents, search: words, max_results: 10}

agents:
  by_meaning: {python: agents.py:vote_by_meaning, tools: [same_meaning]}
  by_words: {python: agents.py:vote_by_words, tools: [same_words]}
  counter: {python: agents.py:count}

  judge:
    instructions: Which of the intents does the new ticket have? Compare it with their past tickets.
    output:
      type: object
      properties: {intent: {type: string}}
      required: [intent]
      additionalProperties: false
    fallback: [abstainer]
  abstainer: {python: agents.py:abstain}

  classifier:
    instructions: Name the intent of the customer's ticket.
    output: agents.py:Classification  # its schema lists the intents

flows:
  main:
    - &ticket {value: "{{ input.text if input is mapping else input }}", as: ticket}
    - &voters {parallel: [by_meaning, by_words]}
    - counter
    - route: "'agreed' if counter.share >= 0.72 else 'split'"
      cases:
        agreed: {value: "{{ counter }}"}
        split:
          # The judge is not told how the others voted.
          - agent: judge
            input: |-
              {% for intent, texts in counter.candidates | dictsort %}{{ intent }}:
              {% for text in texts %}- {{ text }}
              {% endfor %}{% endfor %}
              New ticket: {{ ticket }}
          - agent: counter
            input: {by_meaning: "{{ by_meaning }}", by_words: "{{ by_words }}", judge: ["{{ judge }}"]}
    - gate: blocking
      when: counter.share < 0.7  # choose yours from the plot of `callboard eval`
      question: "Is this right, for the ticket: {{ ticket }}"
      input: {intent: "{{ counter.intent }}"}

  vote: [*ticket, *voters, counter, {value: {intent: "{{ counter.intent }}"}}]

  single: [*ticket, classifier]
