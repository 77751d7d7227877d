# No tool runs here, and the days are skipped.
flow: main
defaults:
  tools: {book_label: R-1, refund: Paid back.}
cases:
  - name: a prompt parcel is refunded with no reminder
    input: I would like to send back the kettle of order 17.
    signals: [{name: parcel_back, after: 3d}]
    expect: {reader.order: 17}
    check: result.actions | length == 3
  - name: a slow parcel is refunded after a reminder
    input: I bought 2 toasters in order 18, and neither fits. Can I return them?
    signals: [{name: parcel_back, after: 10d}]
    expect: {reader.order: 18}
    check: result.actions | length == 4
  - name: with no parcel the label is cancelled
    input: Please take back order 17.
    expect: {result.status: failed, result.error.code: timeout}
    check: result.actions[0].undo == 'done'
