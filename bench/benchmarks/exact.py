"""Exact mode against ordinary mode, on the `flowavenet-small` recipe."""

from benchkit.measure import Context, Result, Steps, Training, compare
from benchkit.recipes import packed


def compare_setting(context: Context, setting: str, without: str, *common: str) -> Result:
    """The speed of `flowavenet-small` with one setting, over that without it."""
    store = packed(context, "audio", "speech")

    def side(*extra: str) -> Training:
        settings = [f"data.speech.store={store}", "validation.every=0", *common, *extra]
        return Training(context, "flowavenet-small", settings, Steps(warm_up=3, timed=20))

    return compare(side(setting), side(), context.rounds or 3, peer_name=without)


def run(context: Context) -> Result:
    return compare_setting(context, "run.exact=true", "ordinary mode")
