# yaml-language-server: $schema=team.schema.json
team: research

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-400${MODEL:+0}}  # ten times more if hosted
    options: {temperature: 0}
  helper:  # chooses the keywords and the files
    name: ${HELPER_MODEL:-}
    api: ${MODEL_API:-}
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}
    max_output_tokens: ${HELPER_MAX_OUTPUT_TOKENS:-400${HELPER_MODEL:+0}}
    options: {temperature: 0}

tools:
  web_search:
    provider: searxng
    url: ${SEARXNG_URL:-http://localhost:8888}
    stale: true  # while search is down, a query gets its last results
  list_files: {roots: [notes]}
  read_file: {roots: [notes]}

agents:
  searcher:
    python: agents.py:search
    delegates: [keywords]
    tools: [web_search]

  keywords:
    description: Turns a question into a web search.
    model: helper
    instructions: Write a web search of a few keywords for the user's question.
    output:
      type: object
      properties: {query: {type: string}}
      required: [query]

  reader:
    python: agents.py:read_notes
    delegates: [librarian]
    tools: [list_files, read_file]

  librarian:
    description: Chooses the files to read.
    model: helper
    instructions: Choose every one of the files that may help to answer the question.
    output:
      type: object
      properties: {files: {type: array, items: {type: string}, maxItems: 5}}
      required: [files]

  coordinator:
    instructions: >-
      Answer the question in at most four sentences, from the web results and our notes alone.
      Quote the figures of both, each with its URL or file. Say so if either is stale or missing.

flows:
  main:
    # The flow, and not a model, sees to it that both are consulted. One is enough for an answer.
    - parallel: [searcher, reader]
      join: {need: 1}
    - agent: coordinator
      input:
        web: "{{ searcher or 'The web search failed or found nothing.' }}"
        notes: "{{ reader or 'No notes were read.' }}"
        question: "{{ input }}"
