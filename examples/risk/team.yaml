# yaml-language-server: $schema=team.schema.json
team: risk

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-400${MODEL:+0}}  # ten times more if hosted
    options: {temperature: 0}
    context_window: ${CONTEXT_WINDOW:-4000${MODEL:+0}}  # earlier rounds are summarised if the prompt nears this

tools:
  sql_query: {url: risk.db, timeout: 2m}  # made by `python generate.py`

agents:
  lead:
    instructions: |-
      Report the ten riskiest entities. Take these steps in order:
      1. Call top_entities.
      2. Call evidence_windows with the ref from step 1.
      3. Call citation_check with the ref from step 2.
      If a step fails, stop there. Answer with a two-sentence summary and every ref you were given.
    delegates: [top_entities, evidence_windows, citation_check]
    output: report

  top_entities:
    description: Ranks all entities by risk. Returns a ref to the top ten.
    python: agents.py:top_entities
    accepts: {type: object, properties: {}}
    tools: [sql_query]
    output: report

  evidence_windows:
    description: Finds each ranked entity's worst week. Takes the ref from top_entities.
    python: agents.py:evidence_windows
    accepts: &ref
      type: object
      properties:
        ref: {type: string, pattern: "^ref:[0-9a-f]{32}$"}
      required: [ref]
    tools: [sql_query]
    output: report

  citation_check:
    description: Checks the evidence against the database. Takes the ref from evidence_windows.
    python: agents.py:citation_check
    accepts: *ref
    tools: [sql_query]
    output: report

  reporter:
    python: agents.py:write_report

flows:
  main: [lead, reporter]
