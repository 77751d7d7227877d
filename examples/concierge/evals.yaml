# The expected answers are model-labelled.
flow: main
cases:
  - name: a parcel is tracked
    input: Where is order 18?
    check: "'Friday' in output"
  - name: the order is remembered
    earlier: ["Where is order 18?"]
    input: Remind me, what did I buy?
    check: "'toaster' in output | lower"
  - name: a missing number is asked for
    input: Where is my parcel?
    check: "'number' in output"
  - name: no refund is asked for without a photo
    input: The kettle of order 17 is cracked. I want my money back.
    check: ["'photo' in output | lower", not result.actions]
  - name: a photo and an approval get a refund
    earlier: [The kettle of order 17 is cracked. I want my money back.]
    input: Here is the photo.
    attach: kettle.png
    tools: {refund: Paid back 34.99.}
    person: approve
    check: [result.actions | length == 1, "result.actions[0].arguments.number == 17"]
  - name: back to an earlier order
    earlier: ["Where is order 18?", The kettle of order 17 is cracked. I want my money back.]
    input: When does my toaster come?
    check: "'Friday' in output"
