"""Exact mode against ordinary mode, on the `flowavenet-small` recipe."""

from benchkit.measure import Context, Result, Steps, Training, compare, lockstep


def run(context: Context) -> Result:
    store = context.work / "speech"
    lockstep("pack", "audio", context.folder("speech"), store)

    def side(exact: str) -> Training:
        settings = [f"data.speech.store={store}", "validation.every=0", f"run.exact={exact}"]
        return Training(context, "flowavenet-small", settings, Steps(warm_up=3, timed=20))

    return compare(side("true"), side("false"), context.rounds or 3, peer_name="ordinary mode")
