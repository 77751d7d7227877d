# What the TCK expects an agent to do. Each flow but the first is named for a prefix of its ids.
team: tck
agents:
  note: {python: agents.py:note}
  archive: {python: agents.py:archive}
  asker: {python: agents.py:asker, tools: [ask_human]}
flows:
  main: [{value: Hello from TCK}]
  artifact_text: [{value: Generated text content}]
  artifact_data: [{value: {key: value, count: 42}}]
  artifact_file: [note]
  artifact_file_url: [archive]
  input_required: [asker]
expose:
  main: {description: Completes at once.}
  artifact_text: {description: Answers with text.}
  artifact_data: {description: Answers with data.}
  artifact_file: {description: Answers with a small file.}
  artifact_file_url: {description: Answers with a file that is too large to send inline.}
  input_required: {description: Asks until it is told to finish.}
limits: {requests_per_minute: 100000}
