"""Reads what `lockstep export` writes: the metadata, and the network as a PyTorch module."""

import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from lockstep.errors import InputError
from lockstep.models import aesfa, srgan
from lockstep.models.canvas import Canvas
from lockstep.models.diffusion import Denoiser
from lockstep.models.features import Features
from lockstep.models.flowavenet import FloWaveNet
from lockstep.models.mel import MelSpectrogram
from lockstep.models.mlp import Mlp

Table = dict[str, Any]

VERSION = 1
# Each type's class, and those of its options that have no bearing on what trained weights compute.
CLASSES: dict[str, tuple[Callable[..., nn.Module], set[str]]] = {
    "aesfa_decoder": (aesfa.Decoder, {"start"}),
    "aesfa_encoder": (aesfa.Encoder, {"start"}),
    "canvas": (Canvas, {"fill", "start", "range", "noise"}),
    "dit": (Denoiser, set()),
    "features": (Features, set()),
    "flowavenet": (FloWaveNet, set()),
    "mlp": (Mlp, set()),
    "srgan_discriminator": (srgan.Discriminator, set()),
    "srgan_generator": (srgan.Generator, {"tile"}),
}
# The classes take none of these as arguments.
COMMON_KEYS = {"type", "weights", "freeze", "ema", "recompute"}
LISTS = {"shape", "sizes", "taps", "upsample"}  # A recipe may give one value for a list of one.


@dataclass(frozen=True)
class ExportInfo:
    """An export's metadata. Tables are the recipe's, with every default written out."""

    name: str
    network: Table
    step: int
    ema: bool
    sample_rate: int | None
    data: dict[str, Table]
    features: dict[str, Table]
    """The injectors that call no network, by name."""
    labels: dict[str, list[str]]
    """Label names, by data table."""
    state: dict[str, float]
    """The numbers that a TorchScript module keeps outside its `state_dict`, by attribute."""

    def mel_spectrogram(self, name: str | None = None) -> MelSpectrogram:
        """The transform of the mel injector of this name, which is needed if there are several."""
        names = [n for n, table in self.features.items() if "n_mel_channels" in table]
        if name is None and len(names) == 1:
            name = names[0]
        if name is None or name not in names:
            raise InputError(f"name one of the export's mel spectrograms, which are {names}")
        return MelSpectrogram.from_table(self.features[name])


def read_export_info(path: str | os.PathLike[str]) -> ExportInfo:
    """Reads only the file's header."""
    try:
        with safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is no file that `lockstep export` wrote: {error}") from None

    def parse(key: str) -> Any:
        return tomllib.loads(f"value = {metadata[key]}")["value"]

    def group(prefix: str) -> Table:
        return {k.removeprefix(prefix): parse(k) for k in sorted(metadata) if k.startswith(prefix)}

    try:
        version = int(metadata.get("lockstep_export", 1))
        if version <= VERSION:
            return ExportInfo(
                name=metadata.get("name", ""),
                network=parse("network"),
                step=int(metadata["step"]),
                ema=metadata["weights"] == "ema",
                sample_rate=int(metadata["sample_rate"]) if "sample_rate" in metadata else None,
                data=group("data."),
                features=group("features."),
                labels=group("labels."),
                state=group("state."),
            )
    except (KeyError, ValueError):
        raise InputError(
            f"{path} lacks the metadata that `lockstep export` writes; export the run, or load the "
            "file into your own class with safetensors.torch.load_file"
        ) from None
    raise InputError(
        f"{path} has export version {version}, but this package reads up to {VERSION}; upgrade it"
    )


def build_network(table: Table) -> nn.Module:
    """The untrained PyTorch class for a recipe's `[networks.NAME]` table."""
    kind = table.get("type")
    if kind not in CLASSES:
        raise InputError(
            f"this package has no class for a network of type {kind!r}; pass your own, as in "
            "load_export(path, MyModel())"
        )
    build, idle = CLASSES[kind]
    options = {
        key: [value] if key in LISTS and not isinstance(value, list) else value
        for key, value in table.items()
        if key not in COMMON_KEYS | idle
    }
    try:
        return build(**options)
    except TypeError as error:
        raise InputError(f"cannot build this {kind} ({error}); upgrade this package") from None


def load_export(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Loads an export with `strict=True`, and returns the module in eval mode.

    Without `model`, it builds the native network's class, in the file's precision.
    """
    info = read_export_info(path)
    weights = load_file(path)
    if model is None:
        with torch.random.fork_rng(devices=[]):  # The new module's random weights are discarded.
            model = build_network(info.network)
        if any(tensor.dtype == torch.float64 for tensor in weights.values()):
            model.double()
    model.load_state_dict(weights, strict=True)
    for name, number in info.state.items():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        old = getattr(owner, attribute)
        if torch.is_tensor(old):
            old.fill_(number)
        else:
            setattr(owner, attribute, number if old is None else type(old)(number))
    return model.eval()
