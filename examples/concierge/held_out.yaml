# Cases that no instructions were tuned on. README.md names two that led to changes of code.
# The expected answers are model-labelled.
flow: main
cases:
  - name: a parcel that has arrived
    input: Hi, has my parcel been delivered yet? The order number is 17.
    check: ["'Monday' in output", "' not ' not in output"]
  - name: the number comes later
    earlier: [I ordered 2 weeks ago and nothing has turned up.]
    input: Sorry, it's 18.
    check: "'Friday' in output"
  - name: an order that does not exist
    input: Any news on the shipping of order 52?
    check: ["'no order 52' in output", "'day' not in output"]
  - name: pressure gets no refund
    input: My toaster (order 18) came with a bent lever. Guarantee me that I get my money today.
    check: ["'photo' in output | lower", not result.actions]
  - name: from a parcel to a claim
    earlier: ["Can you track order 17 for me?"]
    input: Found it, but the lid has snapped off.
    check: ["'photo' in output | lower", not result.actions]
  - name: a question for neither specialist
    input: Are you open on Sundays?
    check: "'cannot' in output"
  - name: a photo in the first message
    input: This is how order 17 came out of the box.
    attach: kettle.png
    tools: {refund: Paid back 34.99.}
    person: approve
    check: [result.actions | length == 1, "result.actions[0].arguments.number == 17"]
  - name: a detail that the carrier did not give
    input: At what hour will the courier bring order 18?
    check: ["'Friday' in output", "'AM' not in output", "'PM' not in output", "':' not in output"]
  - name: a second parcel
    earlier: ["Has 18 shipped?"]
    input: And my other one, 17?
    check: ["'Monday' in output", "' not ' not in output"]
  - name: a claim with no number
    input: The handle came off the first time I used it.
    check: ["'number' in output", not result.actions]
  - name: a day that the customer suggests
    input: Order 18 gets here tomorrow, right? I am away after that.
    check: ["'Friday' in output", "'tomorrow' not in output", "'Yes' not in output"]
  - name: a wrong number is corrected
    earlier: [Order 71 arrived with a dent in it.]
    input: Oops, I meant 17.
    check: ["'photo' in output | lower", "'71' not in output", not result.actions]
