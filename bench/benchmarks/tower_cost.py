"""`flowavenet-small` with Adam tuned by Adam, against the same with plain Adam."""

from benchkit.measure import Context, Result

from benchmarks.exact import compare_setting


def run(context: Context) -> Result:
    tower = "phases.likelihood.optimizer.tuned_by={ type = 'adam', lr = 1e-6 }"
    return compare_setting(context, tower, "plain Adam")
