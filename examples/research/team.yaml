# yaml-language-server: $schema=team.schema.json
team: research

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}  # otherwise this one, run here
    max_output_tokens: ${MAX_OUTPUT_TOKENS:-400${MODEL:+0}}  # ten times more if hosted
    options: {temperature: 0}
  helper:  # the searcher's and the reader's
    name: ${HELPER_MODEL:-}
    api: ${MODEL_API:-}
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    max_output_tokens: ${HELPER_MAX_OUTPUT_TOKENS:-400${HELPER_MODEL:+0}}
    options: {temperature: 0}

tools:
  web_search:
    provider: searxng
    url: ${SEARXNG_URL:-http://localhost:8888}
    retries: 0  # the cache answers sooner than a retry would
  save_results: {python: cached_search.py:save_results, effect: idempotent}
  load_results: {python: cached_search.py:load_results, effect: read}
  list_files: {roots: [notes]}
  read_file: {roots: [notes]}

agents:
  coordinator:
    instructions: >-
      Give the question to both searcher and reader. Merge their answers into a short summary that
      names its URLs and files. Say so if web results are cached or missing.
    delegates: [searcher, reader]

  searcher:
    description: Finds what the web says about a question.
    model: helper
    instructions: >-
      Call search with a few keywords. List what you found, with URLs.
      Say so if the results are cached or the search failed.
    delegates: [search]

  reader:
    description: Finds what our own notes say about a question.
    model: helper
    instructions: List the files, and read those that fit the question. Give their facts and paths.
    tools: [list_files, read_file]

  search:
    description: Searches the web.
    python: cached_search.py:search
    accepts:
      type: object
      properties:
        query: {type: string}
      required: [query]
    tools: [web_search, save_results, load_results]
    output: report
    retries: 0

flows:
  main: [coordinator]
