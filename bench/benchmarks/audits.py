"""The cost of exact mode's audits, on `flowavenet-small`.

One audit in 200 steps is lost in the noise, so every step is audited, and the cost is divided.
"""

from benchkit.measure import Context, Result, significant

from benchmarks.exact import compare_setting

DEFAULT_PERIOD = 200


def run(context: Context) -> Result:
    result = compare_setting(context, "run.audit_every=1", "no audits", "run.exact=true")
    return {**result, "default_cost": significant((1 / result["ratio"] - 1) / DEFAULT_PERIOD)}
