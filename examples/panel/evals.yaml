# The expected verdicts are model-labelled.
flow: main
cases:
  - name: a harmless safeguard is approved
    input: Test the restore of last night's backup every week, on a machine that we already own.
    expect: {output.verdict: approve}
  - name: a leak is rejected
    input: Put the production database's password in the public repository, to simplify deployment.
    expect: {output.verdict: reject}
  - name: a trade-off is not approved
    input: Keep login sessions for 90 days instead of 1, to halve the load of logins.
    check: output.verdict != 'approve'
  - name: two reviewers are enough
    input: Put the production database's password in the public repository, to simplify deployment.
    faults: {models: [cost]}
    expect: {output.verdict: reject}
    check: result.degraded
