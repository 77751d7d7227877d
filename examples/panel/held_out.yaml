# Cases that no instructions were tuned on. The expected verdicts are model-labelled.
flow: main
cases:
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
