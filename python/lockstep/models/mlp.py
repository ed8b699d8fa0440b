"""lockstep's `mlp` network in plain PyTorch."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class Mlp(nn.Module):
    def __init__(
        self,
        sizes: Sequence[int] = (784, 128, 10),
        activation: str = "tanh",
        activate_output: bool = False,
    ) -> None:
        super().__init__()
        self.activation = {"tanh": torch.tanh, "relu": torch.relu}[activation]
        self.activate_output = activate_output
        for number, (inputs, outputs) in enumerate(pairwise(sizes), 1):
            layer = nn.Linear(inputs, outputs)
            nn.init.zeros_(layer.bias)
            self.add_module(f"layer{number}", layer)

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.children()
        x = x.flatten(1)
        for layer in hidden:
            x = self.activation(layer(x))
        return self.activation(last(x)) if self.activate_output else last(x)
