"""An agent with `a2a`, whose work another server does.

    card --> send --> check, check, ... --> its output
                        |    ^
                        v    |
                  a person --> reply

- `card` is a read. So while the server is down nothing has been granted, and the step can fall
  back or wait.
- `send` and `reply` are `once` calls, since a server need not drop a repeated message.
- Between checks the assignment is parked, for longer as the remote task grows older.
- A question goes to our inbox, and the checks go on beside it: somebody at the other end may
  answer first.
- However the assignment is stopped, it cancels a remote task that is still open before it ends.

`following.py` decides the next call from what `../remote_state.py` knows, and `cancelling.py`
takes over once the assignment is halted. The requests themselves are in `tools/a2a/`.
"""
