"""Finds what the user's code keeps that lockstep can neither key nor save."""

import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

from torch import Tensor, nn

from lockstep import engine
from lockstep.bridge.attributes import attributes, fingerprint
from lockstep.errors import InputError

_CALLS_WATCHED = 3
_ADVICE = "Draw from the global generators of torch, NumPy or random, and keep state in a buffer"
_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


def warn(message: str) -> None:
    engine.call("warn", message)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class Watcher:
    """Watches the first calls of one module or function.

    A cache, or a copy of the last result, is the same after the same call. State is not, so exact
    mode makes each kind of call twice beforehand. Otherwise no call is repeated, and only what
    changes in each of the first calls is named.
    """

    def __init__(
        self,
        name: str,
        root: object,
        exact: bool,
        saved: Callable[[], Collection[Tensor]] = tuple,
        report: Callable[[str], None] = warn,
    ) -> None:
        """`saved` lists those of the root's tensors that a checkpoint holds."""
        self.name, self.root = name, root
        self.stray_checks = _CALLS_WATCHED
        self._exact, self._saved, self._report = exact, saved, report
        self._probed: set[Hashable] = set()
        self._history: list[dict[str, object]] = []
        _watchers.add(self)

    def _snapshot(self, with_tensors: bool) -> dict[str, object]:
        saved = set(map(id, self._saved()))
        return {
            name: fingerprint(value)
            for name, value in attributes(self.name, self.root)
            if not isinstance(value, Tensor)
            or (with_tensors and id(value) not in saved and not isinstance(value, nn.Parameter))
        }

    def probe(self, kind: Hashable, call: Callable[[], Any]) -> None:
        """In exact mode, makes `call` twice for each new `kind`. It must undo its changes."""
        if not self._exact or kind in self._probed:
            return
        self._probed.add(kind)
        (first, before), (second, after) = (
            (fingerprint(call()), self._snapshot(with_tensors=True)) for _ in range(2)
        )
        if changed := [name for name in after if before.get(name) != after[name]]:
            self._refuse_or_report(changed)
        if first != second:
            raise InputError(
                f"run.exact needs the same result from the same call, but {self.name} gives two. "
                f"It has state or randomness that lockstep cannot key or save. {_ADVICE}"
            )

    def note_call(self, always: bool = False) -> None:
        """Call it after each call in training. Exact mode relies on `probe`, unless `always`."""
        if len(self._history) == _CALLS_WATCHED or (self._exact and not always):
            return
        self._history.append(self._snapshot(with_tensors=False))
        if len(self._history) < _CALLS_WATCHED:
            return
        first, second, third = self._history
        if changed := [
            name for name in third if first.get(name) != second.get(name) != third[name]
        ]:
            self._refuse_or_report(changed)

    def _refuse_or_report(self, changed: list[str]) -> None:
        finding = f"each call of {self.name} changes {_some(changed)}"
        if self._exact:
            raise InputError(f"{finding}, which run.exact can neither key nor save. {_ADVICE}")
        self._report(
            f"{finding}. As under DDP, each process has its own, and a resume starts it afresh"
        )


def refuse_stray_parameters(*leaves: Tensor) -> None:
    """Takes the leaves of a loss's graph that the phase does not train."""
    names = {id(leaf): "" for leaf in leaves if isinstance(leaf, nn.Parameter)}
    # An input may need a gradient in every step, so only the first steps look for plain tensors.
    watchers = [watcher for watcher in _watchers if names or watcher.stray_checks > 0]
    wanted = set(map(id, leaves))
    for watcher in watchers:
        watcher.stray_checks -= 1
        for name, value in attributes(watcher.name, watcher.root):
            if id(value) in wanted and isinstance(value, Tensor):
                names[id(value)] = name
    strays = [
        names[id(x)] or f"a parameter of shape {list(x.shape)}" for x in leaves if id(x) in names
    ]
    if strays:
        raise InputError(
            f"the loss depends on {_some(strays)}, which would never be trained: no network had it "
            "as a trainable parameter when it was built. Register it in a network's __init__, as "
            "an nn.Parameter or in an nn.ModuleList, or freeze it with requires_grad_(False)"
        )
