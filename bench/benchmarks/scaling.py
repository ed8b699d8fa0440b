"""Two ranks against twice one rank, on `flowavenet-small`: a core and six samples a step each.

`unjoined` is the same ratio for two one-rank runs side by side, which exchange nothing: what the
machine itself loses when both cores are busy.
"""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchkit.measure import (
    BenchError,
    Context,
    Measurement,
    Result,
    Steps,
    Training,
    compare,
    say,
    significant,
)
from benchkit.recipes import packed

SAMPLES_A_RANK = 6


def run(context: Context) -> Result:
    if len(os.sched_getaffinity(0)) < 2:
        raise BenchError("scaling needs two cores, but this process may use only one")
    store = packed(context, "audio", "speech")

    def side(name: str, ranks: int) -> Training:
        settings = [f"data.speech.store={store}", f"run.batch={ranks * SAMPLES_A_RANK}"]
        own = replace(context, work=context.work / name)
        return Training(own, "flowavenet-small", settings, Steps(warm_up=2, timed=8), ranks)

    pair, alone, beside = side("pair", 2), side("alone", 1), side("beside", 1)
    unjoined = []

    def bound(training: Training) -> Measurement:
        # Unbound, a lone rank's loader would have a second core to itself.
        os.environ["LOCKSTEP_MPIRUN_OPTIONS"] = "--map-by core --bind-to core"
        found = training()
        del os.environ["LOCKSTEP_MPIRUN_OPTIONS"]
        return found

    def twice_alone() -> Measurement:
        found = bound(alone)
        with ThreadPoolExecutor() as pool:
            rates = [it.rate for it in pool.map(Training.__call__, (alone, beside))]
        unjoined.append(sum(rates) / (2 * found.rate))
        say(f"two runs side by side: {sum(rates):.4g} samples/s")
        return replace(found, rate=2 * found.rate)

    result = compare(lambda: bound(pair), twice_alone, context.rounds or 7, "twice one rank")
    spread = [significant(min(unjoined)), significant(max(unjoined))]
    result["unjoined"] = {"ratio": significant(statistics.median(unjoined)), "spread": spread}
    return result
