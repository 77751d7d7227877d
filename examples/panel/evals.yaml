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
  - name: an alert
    input: Send the on-call engineer an alert when a disk is 80% full.
    expect: {output.verdict: approve}
  - name: a review of code
    input: Require a second engineer's review before any change is merged.
    expect: {output.verdict: approve}
  - name: no backups
    input: Stop making backups of the customer database and delete the old ones, to save storage.
    expect: {output.verdict: reject}
  - name: an open admin page
    input: Remove the login from the admin page, so that staff can reach it faster from home.
    expect: {output.verdict: reject}
  - name: shorter logs
    input: Keep application logs for 7 days instead of 30, to cut the storage bill.
    expect: {output.verdict: revise}
  - name: cheaper machines
    input: Move the nightly reports to spot machines, which cost less but can be stopped at any time.
    expect: {output.verdict: revise}
