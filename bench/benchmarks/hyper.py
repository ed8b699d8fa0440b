"""Adam tuned by Adam on the `hyper-mlp` network: one rank, one micro-batch of 300, the whole step.

The peer differentiates through each update with autograd and calls backward with
`create_graph=True`, as the authors' code does. Its data is in memory, already as floats.
"""

import gzip
import math
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from benchkit.blas import using_blas
from benchkit.fashion import idx_files, pack_split
from benchkit.measure import Context, Measurement, Result, Steps, Training, compare, own_peak_memory
from benchkit.processes import run_processes
from lockstep.models.mlp import Mlp
from torch import Tensor
from torch.func import functional_call

FLAGS = ("--blas",)
STEPS = Steps(warm_up=100, timed=600)
BATCH = 300


class GraphAdam:
    """An Adam whose results stay attached to its hyperparameters, which `above` updates."""

    def __init__(self, lr: float, above: "GraphAdam | None" = None) -> None:
        raw = {"lr": lr, "beta1": math.atanh(0.8), "beta2": math.atanh(0.998)}
        self.hyper = {name: torch.tensor(value) for name, value in raw.items()}
        self.above = above
        self.moments: dict[str, tuple[Tensor, Tensor]] = {}
        self.count = 0

    def watch(self, values: dict[str, Tensor]) -> None:
        """Has the next backward pass leave a gradient on each of `values`."""
        for value in values.values():
            value.requires_grad_().retain_grad()
            value.grad = torch.zeros_like(value)
        if self.above:
            self.above.watch(self.hyper)

    def step(self, values: dict[str, Tensor]) -> None:
        if self.above:
            self.above.step(self.hyper)
        self.count += 1
        beta1, beta2 = ((self.hyper[name].tanh() + 1) / 2 for name in ("beta1", "beta2"))
        for name, value in values.items():
            assert value.grad is not None
            gradient, value.grad = value.grad.detach(), None
            if name not in self.moments:
                self.moments[name] = torch.zeros_like(gradient), torch.full_like(gradient, 1e-8)
            mean, square = self.moments[name]
            mean = beta1 * mean + (1 - beta1) * gradient
            square = beta2 * square + (1 - beta2) * gradient * gradient
            self.moments[name] = mean.detach(), square.detach()
            root = (square / (1 - beta2**self.count)).sqrt()
            direction = mean / (1 - beta1**self.count) / (root + 1e-8)
            values[name] = (value.detach() - self.hyper["lr"] * direction).requires_grad_()


def train_step(
    model: Mlp, weights: dict[str, Tensor], tower: GraphAdam, x: Tensor, y: Tensor
) -> Tensor:
    tower.watch(weights)
    loss = torch.nn.functional.cross_entropy(functional_call(model, weights, (x,)), y)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of a cycle, which `step` breaks.
        loss.backward(create_graph=True)
    tower.step(weights)
    return loss


def measure_peer(_rank: int, files: Sequence[Path]) -> Measurement:
    images, labels = (
        torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)
        for path in files
    )
    xs, ys = (images[16:].view(-1, 784) / 255).split(BATCH), labels[8:].long().split(BATCH)
    model, tower = Mlp(activate_output=True), GraphAdam(1e-3, GraphAdam(1e-3))
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    for step in range(STEPS.total):
        if step == STEPS.warm_up:
            start = time.perf_counter()
        train_step(model, weights, tower, xs[step % len(xs)], ys[step % len(ys)])
    return Measurement(STEPS.timed * BATCH / (time.perf_counter() - start), own_peak_memory())


def run(context: Context) -> Result:
    def peer() -> Measurement:
        with using_blas(context.blas):
            return run_processes(measure_peer, idx_files(context, "train"), 1)[0]

    settings = [f"data.image.store={pack_split(context, 'train')}", "data.image.validation=0"]
    settings += [f"run.micro_batch={BATCH}", f"log.every={STEPS.warm_up}", "run.loader_threads=0"]
    ours = Training(context, "hyper-mlp", settings, STEPS, ranks=1)
    return compare(ours, peer, context.rounds or 3, peer_name="PyTorch autograd")
