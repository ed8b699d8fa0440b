"""What towers learn, rather than how fast: prints the tables of docs/optimizers.md."""

import shutil
import statistics
from collections.abc import Sequence

from benchkit.fashion import pack_split
from benchkit.measure import BenchError, Context, Result, lockstep, metric_lines, say
from benchkit.recipes import packed

PAPER = {
    "SGD(0.01)": "{type='sgd', lr=0.01}",
    "SGD(0.01) tuned by SGD(0.01)": "{type='sgd', lr=0.01, height=1}",
    "Adam": "{type='adam'}",
    "Adam tuned by Adam": "{type='adam', tuned_by={type='adam'}}",
}
VOCODER = {
    "Adam(1e-3), as shipped": "{type='adam', lr=1e-3}",
    "Adam(1e-5)": "{type='adam', lr=1e-5}",
    "Adam(1e-5), `height = 1`": "{type='adam', lr=1e-5, height=1}",
    "Adam(1e-5) tuned by Adam(1e-5)": "{type='adam', lr=1e-5, tuned_by={type='adam', lr=1e-5}}",
}


def final(context: Context, recipe: str, settings: Sequence[str], metric: str) -> float | None:
    """A validation metric at the end of one run; None if the run diverged."""
    run = context.work / "run"
    shutil.rmtree(run, ignore_errors=True)
    options = [f"--set={text}" for text in ("run.threads=1", "run.device=cpu", *settings)]
    try:
        lockstep("train", recipe, "--run", run, *options)
    except BenchError as error:
        if "diverged" in str(error):
            return None
        raise
    lines = metric_lines(run)
    return [line[metric] for line in lines if metric in line][-1]


def row(name: str, values: Sequence[float | None]) -> Sequence[float | None]:
    cells = ("diverged" if value is None else f"{value:.3f}" for value in values)
    say(f"| {name} | {' | '.join(cells)} |")
    return values


def run(context: Context) -> Result:
    stores = [f"data.image.store={pack_split(context, 'train')}", "run.micro_batch=300"]
    stores.append(f"data.image.validation={pack_split(context, 't10k')}")

    def classify(optimizer: str, metric: str, seed: int = 1) -> float | None:
        settings = [*stores, f"run.seed={seed}", f"phases.classify.optimizer={optimizer}"]
        return final(context, "hyper-mlp", settings, f"validation/{metric}")

    result: Result = {"accuracy": {}, "loss": {}, "vocoder": {}}
    say("Test accuracy after one epoch, the mean of three seeds")
    for name, optimizer in PAPER.items():
        mean = statistics.mean(classify(optimizer, "accuracy", seed) or 0 for seed in (1, 2, 3))
        result["accuracy"][name] = row(name, [mean])
    say("Test loss after one epoch of SGD, by starting rate, at heights 0 to 3")
    for rate in (f"1e{power}" for power in range(-7, 1)):
        towers = (f"{{type='sgd', lr={rate}, height={height}}}" for height in range(4))
        result["loss"][rate] = row(rate, [classify(tower, "loss") for tower in towers])

    say("Held-out loss of flowavenet-small after 60 steps")
    for name, optimizer in VOCODER.items():
        settings = [f"data.speech.store={packed(context, 'audio', 'speech')}", "run.steps=60"]
        settings.append(f"phases.likelihood.optimizer={optimizer}")
        loss = final(context, "flowavenet-small", settings, "validation/loss")
        result["vocoder"][name] = row(name, [loss])
    return result
