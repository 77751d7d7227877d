# Cases that no instructions were tuned on. The expected verdicts are model-labelled.
flow: main
cases:
  - name: certificates are renewed
    input: Renew TLS certificates automatically, a month before they expire.
    expect: {output.verdict: approve}
  - name: cards in the logs
    input: Write customers' full card numbers to the debug log, so that support can search for them.
    expect: {output.verdict: reject}
  - name: a longer cache
    input: Cache product prices for an hour instead of a minute, to take load off the database.
    expect: {output.verdict: revise}
  - name: a runbook
    input: Write down the steps for rolling back a release, and link them from the dashboard.
    expect: {output.verdict: approve}
  - name: untested migrations
    input: Run schema migrations straight on the production database, with no test and no backup.
    expect: {output.verdict: reject}
  - name: a smaller staging
    input: Switch the staging environment off at night and at weekends, to save money.
    expect: {output.verdict: revise}
