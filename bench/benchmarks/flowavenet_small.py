"""The `flowavenet-small` recipe as it is shipped."""

from benchkit.measure import Context, Result, Steps

from benchmarks.flowavenet import compare_recipe

FLAGS = ("--device", "--compile", "--blas")


def run(context: Context) -> Result:
    return compare_recipe(context, "flowavenet-small", [], Steps(warm_up=2, timed=10), rounds=3)
