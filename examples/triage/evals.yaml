# The expected intents are model-labelled. None of these tickets is in precedents.csv.
flow: main
defaults: {person: approve}  # so a ticket that reaches the gate is graded on its best guess
cases: tickets.csv
input_column: text
expect_columns: {intent: category}
