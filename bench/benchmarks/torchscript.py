"""torchvision's ResNet-18 as a scripted module, with default settings."""

import json
import warnings

import torch
from benchkit.measure import Context, Result
from benchkit.resnet import compare_resnet
from torchvision.models import resnet18

FLAGS = ("--compile", "--blas")


def run(context: Context) -> Result:
    file = context.work / "resnet18.pt"
    with warnings.catch_warnings(action="ignore"):  # TorchScript warns that it is deprecated.
        torch.jit.script(resnet18()).save(file)
    return compare_resnet(context, f'{{ type = "torchscript", file = {json.dumps(str(file))} }}')
