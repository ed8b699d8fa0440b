"""Runs the data tables' transforms in workers: see src/loader/transforms.h."""

import contextlib
import queue
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.bridge import samples, session
from lockstep.bridge.code import Code
from lockstep.bridge.function import parameter_places
from lockstep.bridge.randomness import next_draws, seed_all
from lockstep.bridge.samples import Batch, Sample
from lockstep.bridge.values import own_copy
from lockstep.bridge.watcher import Watcher, warn
from lockstep.bridge.workers import Begin, Worker
from lockstep.errors import InputError


class _Transform:
    def __init__(self, text: str, findings: list[str]) -> None:
        code, current = Code.parse(text), session.current()
        self.reference = code.reference
        self.function = current.function(code)
        self.modes = current.modes(code)
        self.takes_training = parameter_places(self.function).get("training", 0) > 0
        self.watcher = Watcher(code.name, self.function, current.exact, report=findings.append)

    def __call__(self, batch: Batch, key: str, index: int, seed: int, training: bool) -> Sample:
        def run() -> Sample:
            sample = samples.sample_of(batch, key, index)
            before = {name: x if name == key else own_copy(x) for name, x in sample.items()}
            seed_all(seed)
            returned = self.function(
                sample, **{"training": training} if self.takes_training else {}
            )
            return samples.checked(returned, before, key, batch["time_dim"])

        self.modes.set(training)
        self.watcher.probe(training, run)
        sample = run()
        self.watcher.note_call()
        return sample


@dataclass
class _Table:
    training: _Transform | None
    validation: _Transform | None
    states_validation: bool
    pad_value: float
    align: int

    def transform(self, use: str) -> _Transform | None:
        return self.training if use == "training" else self.validation


class Transforms:
    def __init__(self, tables: list[list[Any]], workers: int, timeout: float) -> None:
        self._findings: list[str] = []  # Each worker adds to its own copy of this.
        self._reported: set[str] = set()
        self._tables = {
            key: _Table(self._make(training), self._make(validation), *rest)
            for key, training, validation, *rest in tables
        }
        self._workers = [Worker(self._answer, timeout) for _ in range(workers)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def _make(self, text: str | None) -> _Transform | None:
        return None if text is None else _Transform(text, self._findings)

    def close(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.close()

    def apply(
        self, key: str, use: str, batch: dict[str, Any], seeds: list[int]
    ) -> list[Any] | None:
        """Returns the new tensors, their lengths and the texts, or None if nothing is to do."""
        if (transform := self._tables[key].transform(use)) is None:
            return None
        batch["tensors"] = {name: tensor.numpy() for name, tensor in batch["tensors"].items()}

        def name_item(index: int) -> str:
            place = f"data.{key}: the transform {transform.reference}"
            return (
                f"{place}, on {batch['items'][index]}"
                if 0 <= index < len(batch["items"])
                else place
            )

        worker = self._idle.get()
        try:
            arrays, lengths, texts, findings = worker.ask((key, use, batch, seeds), name_item)
        finally:
            self._idle.put(worker)
        for finding in set(findings) - self._reported:
            self._reported.add(finding)
            warn(finding)
        return [{name: torch.from_numpy(array) for name, array in arrays.items()}, lengths, texts]

    def _answer(self, request: tuple[str, str, Any, list[int]], begin: Begin) -> object:
        key, use, batch, seeds = request
        batch["tensors"] = {name: torch.from_numpy(x) for name, x in batch["tensors"].items()}
        table = self._tables[key]
        transform = table.transform(use)
        assert transform is not None
        results = []
        for index, seed in enumerate(seeds):
            begin(index)
            results.append(transform(batch, key, index, seed, use == "training"))
            if use == "inference" and not (transform.takes_training or table.states_validation):
                _refuse_draws(seed)
        begin(-1)
        tensors, lengths = samples.collate(results, batch, key, table.pad_value, table.align)
        texts = {name: [sample[name] for sample in results] for name in batch["texts"]}
        return {name: x.numpy() for name, x in tensors.items()}, lengths, texts, self._findings


def _refuse_draws(seed: int) -> None:
    after = next_draws()
    seed_all(seed)
    if after != next_draws():
        raise InputError(
            "it draws random numbers, so it may be an augmentation that `infer` should leave out. "
            'Give it a parameter `training`, or set the table\'s validation_transform to "none" or '
            "to a function"
        )
