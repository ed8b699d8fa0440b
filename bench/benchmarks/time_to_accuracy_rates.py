"""Tunes each optimiser's rate for `time-to-accuracy`, with one budget and without the test set.

`ratio` is the peer's best validation error over lockstep's, after as many steps.
"""

from benchkit.measure import Context, Result, ratio_of
from benchkit.races import Side, Track

EPOCHS = 1.5
# Each grid has four rates, a factor of two apart.
LOWEST = {Side("lockstep", "muon"): 0.008, Side("ddp", "adamw"): 0.005, Side("ddp", "sgd"): 0.025}


def run(context: Context) -> Result:
    track = Track(context, tuning=True)
    grids = {
        side: {
            rate: track.race(side, rate, EPOCHS, seed=0).accuracy
            for rate in (low, 2 * low, 4 * low, 8 * low)
        }
        for side, low in LOWEST.items()
    }
    ours, *theirs = (1 - max(grid.values()) for grid in grids.values())
    return {
        **ratio_of([min(theirs) / ours]),
        "accuracy": {str(side): grid for side, grid in grids.items()},
        "rates": {side.optimizer: max(grid, key=grid.__getitem__) for side, grid in grids.items()},
    }
