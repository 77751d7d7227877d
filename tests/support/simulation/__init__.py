"""The real actors on the simulated bus, under faults drawn from a seed.

A seed plays `flows` and one or two other scenarios. Each has its own random stream, so that
changing one leaves the others' runs as they were. A run is judged by what the outside saw.
`scripts/simulate` runs many seeds, or one again.
"""

from support.simulation.actions import Actions
from support.simulation.callers import Callers
from support.simulation.conversations import Conversations
from support.simulation.erasures import Erasures
from support.simulation.flows import Flows
from support.simulation.guests import Guests, GuestShares
from support.simulation.remotes import Remotes
from support.simulation.scenario import ViolationError
from support.simulation.schedules import Schedules
from support.simulation.shares import Shares
from support.simulation.shortcuts import remembered_signatures, remembered_tools
from support.simulation.trips import Trips

__all__ = ["SCENARIOS", "ViolationError", "scenarios_of", "simulate"]

SCENARIOS = {
    "flows": Flows,
    "actions": Actions,
    "callers": Callers,
    "shares": Shares,
    "erasures": Erasures,
    "schedules": Schedules,
    "conversations": Conversations,
    "trips": Trips,
    "guests": Guests,
    "guest-shares": GuestShares,
    "remotes": Remotes,
}


def scenarios_of(seed):
    third = {0: ["shares"], 1: ["schedules"], 2: ["erasures"]}.get(seed % 4, [])
    third += ["conversations"] * (seed % 8 == 1)
    third += ["trips"] * (seed % 4 == 3)
    third += {2: ["guests"], 5: ["guests"], 7: ["guest-shares"]}.get(seed % 8, [])
    third += ["remotes"] * (seed % 8 in (4, 6))
    return ["flows", "actions" if seed % 3 else "callers", *third]


def simulate(seed, scenario):
    run = SCENARIOS[scenario](seed)
    run.broker.delivers_early = seed % 7 == 5  # A draw would change the seeds that tests pin.
    try:
        with remembered_signatures(), remembered_tools():
            run.run()
    except BaseException as error:
        again = f"scripts/simulate --seed {seed} --only {scenario}"
        error.add_note(f"Seed {seed} failed. Run it again with: {again}")
        raise
    return run
