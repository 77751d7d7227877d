"""Schedules: each has a journal of the router's, which starts one task for each due time.

    timer                   schedule's journal                task's journal
    Tick           -->      advances `through`, and says
                            Submit, in one entry      -->     opens NAME@DUE

Each router that runs as a service has a timer for each schedule (`timer.py`). It sends `Tick` until
the journal shows that nothing is due, so a tick may be lost, repeated or late. A tick names no due
time: whoever takes it decides by its own clock and team file (`timetable.py`), and a router that
keeps no such schedule, as in `run`, starts nothing.

Appends are conditional and `through` never goes back, so one replica wins each due time. If it dies
before it has sent the `Submit`, the tick's redelivery sends that. The journal belongs to no task,
so a purge cannot make a due time new again. `reserved.py` keeps clients off the ids.
"""
