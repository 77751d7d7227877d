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
    stale: true  # while search is down, a query gets its last results
  list_files: {roots: [notes]}
  read_file: {roots: [notes]}

agents:
  coordinator:
    instructions: >-
      Give the question to both searcher and reader. Merge their answers into a short summary that
      names its URLs and files. Say so if web results are stale or missing.
    delegates: [searcher, reader]

  searcher:
    description: Finds what the web says about a question.
    model: helper
    instructions: >-
      Call web_search with a few keywords. List what you found, with URLs.
      Say so if the results are stale or the search failed.
    tools: [web_search]

  reader:
    description: Finds what our own notes say about a question.
    model: helper
    instructions: List the files, and read those that fit the question. Give their facts and paths.
    tools: [list_files, read_file]

flows:
  main: [coordinator]
