# Run `python generate.py` first.
flow: main
cases:
  - name: ten entities come with checked evidence
    input: Report the ten riskiest entities.
    expect: {output.complete: true}
    check: output.riskiest | selectattr('evidence') | list | length == 10
  - name: a report without the database says what is missing
    input: Report the ten riskiest entities.
    faults: {tools: [sql_query]}
    expect: {output.complete: false}
    check: "'ranking' in output.missing[0]"
