# yaml-language-server: $schema=team.schema.json
team: starter

models:
  default:
    name: ${MODEL:-}  # a hosted model, if MODEL is set: see .env.example
    api: ${MODEL_API:-}  # its protocol: chat, unless this says responses or messages
    local: ${LOCAL_MODEL:-HuggingFaceTB/SmolLM3-3B}  # otherwise this one, run here
    options: {temperature: 0}

tools:
  find_order:
    python: tools.py:find_order  # its signature and docstring are what the model is told
    effect: read  # safe to repeat; without this, it is never run twice

agents:
  clerk:
    instructions: Use find_order once, then answer the customer in one sentence.
    tools: [find_order]
    max_steps: 4
