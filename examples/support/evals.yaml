# The expected intents are model-labelled. Compare the flows with `--flow main --flow single`.
flow: main
defaults: {person: approve}
cases: tickets.csv
input_column: ticket
expect_columns: {classifier.intent: intent}
