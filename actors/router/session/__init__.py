"""Sessions: tasks that run one at a time, in order, and see the exchanges before them.

A session has a journal of its own, which works as a lock with a queue. Its tasks talk to it:

    task                       session
    Enqueue           -->      joins the queue
                      <--      Queued, naming the task that holds the turn
                      <--      Admit, with the history: the task may start
    Leave             -->      frees the turn, and adds the task's exchange to the history

The first submitter owns the session. Anyone else is refused, unless they have the `approve` role.

Router replicas can receive tasks out of order, so arrival does not decide who is next. Each
`Enqueue` names the task that was submitted before it, and waits for that task to leave. If the
named task never arrives, an alarm ends the wait. A task that leaves before the one that it names,
as when it is cancelled, passes its place to the task behind it.

A task that would `interrupt` has those before it sent `Interrupt`. A queued one gets that in place
of its `Admit`, so the history keeps their order. A task that would `overtake` causes this:

                      <--      MakeWay
    StepAside         -->      once it waits for a person. The turn is free
    StepAside again   -->      once it has something to send to an agent, which it holds back
                      <--      Readmit, before any queued task

Telling every task of every turn would cost the square of the queue's length. So only the first few
are told. Where tasks' own statuses cannot say who is ahead, the session has a status that does.

`behaviour.py` and `turns.py` are the session's side, and `membership.py` is a task's.
"""
