"""The time from launch to 92% on Fashion-MNIST's test set, for examples/fashion's classifier.

A schedule must know its run's length, so a side's time for a seed is that of the shortest whole run
that ends at the target. The peer has the optimiser that `time-to-accuracy-rates` found better.
"""

import functools
import statistics
from collections.abc import Callable
from dataclasses import asdict

from benchkit.measure import BenchError, Context, Result, ratio_of, significant
from benchkit.races import Finish, Side, Track

TARGET = 0.92
LENGTHS = (0.8, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)  # In epochs.
OURS, PEER, PEER_WITH_MUON = Side("lockstep", "muon"), Side("ddp", "sgd"), Side("ddp", "muon")
RATES = {"muon": 0.016, "sgd": 0.1}


def shortest(race: Callable[[float], Finish], first: float) -> Finish:
    """Tries shorter runs than `first` until one fails, or else longer ones until one succeeds."""
    place = LENGTHS.index(first)
    found = race(first)
    if found.accuracy >= TARGET:
        for epochs in reversed(LENGTHS[:place]):
            if (shorter := race(epochs)).accuracy < TARGET:
                break
            found = shorter
        return found
    for epochs in LENGTHS[place + 1 :]:
        if (found := race(epochs)).accuracy >= TARGET:
            return found
    raise BenchError(f"no run of up to {LENGTHS[-1]} epochs reaches {TARGET:.0%}", code=1)


def run(context: Context) -> Result:
    track = Track(context, tuning=False)
    finishes: dict[Side, list[Finish]] = {OURS: [], PEER: [], PEER_WITH_MUON: []}
    first = {OURS: 2.0, PEER: 2.5}
    for seed in range(1, (context.rounds or 3) + 1):
        for side in (OURS, PEER):
            race = functools.partial(track.race, side, RATES[side.optimizer], seed=seed)
            finishes[side].append(shortest(race, first[side]))
            first[side] = finishes[side][-1].epochs
        # It takes lockstep's very steps, so that the ratio to it is the engine's alone.
        finishes[PEER_WITH_MUON].append(
            track.race(PEER_WITH_MUON, RATES["muon"], first[OURS], seed)
        )
    median = {side: statistics.median(it.seconds for it in all) for side, all in finishes.items()}
    pairs = zip(finishes[PEER], finishes[OURS], strict=True)
    return {
        "ratio": significant(median[PEER] / median[OURS]),
        "spread": ratio_of([theirs.seconds / ours.seconds for theirs, ours in pairs])["spread"],
        "ratio_to_muon_peer": significant(median[PEER_WITH_MUON] / median[OURS]),
        "optimizer_gain": significant(median[PEER] / median[PEER_WITH_MUON]),
        "rounds": len(finishes[OURS]),
        **{str(side): [asdict(it) for it in all] for side, all in finishes.items()},
    }
