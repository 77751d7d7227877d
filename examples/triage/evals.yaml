# The expected intents are model-labelled. None of these tickets is in precedents.csv.
flow: main
cases: tickets.csv
input_column: text
expect_columns: {intent: category}
