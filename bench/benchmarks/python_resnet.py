"""torchvision's own ResNet-18 as a Python network, with default settings."""

from benchkit.measure import Context, Result
from benchkit.resnet import compare_resnet

FLAGS = ("--compile", "--blas")


def run(context: Context) -> Result:
    return compare_resnet(context, '{ type = "python", factory = "torchvision.models:resnet18" }')
