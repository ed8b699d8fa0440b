"""A run's record of its code: code.json, and a copy of each module as code.MODULE.py."""

import contextlib
import difflib
import importlib.metadata
import json
import platform
import sys
from pathlib import Path

from lockstep.bridge.importer import Importer, Source


def _versions(own: set[str]) -> dict[str, str]:
    """Returns the version of each package that has been imported, by its module's name."""
    versions = {"python": platform.python_version()}
    for name, module in sorted(sys.modules.copy().items()):
        if "." in name or name[0] == "_" or name in own or name in sys.stdlib_module_names:
            continue
        if isinstance(version := getattr(module, "__dict__", {}).get("__version__"), str):
            versions[name] = str(version)
            continue
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _first_difference(old: bytes, new: bytes) -> int:
    blocks = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines()).get_opcodes()
    return next((start + 1 for tag, _, _, start, _ in blocks if tag != "equal"), 1)


class Record:
    """Compares the code with a checkpoint's, and has the importer use the copies where due."""

    def __init__(self, importer: Importer, checkpoint: Path | None, take_new_code: bool) -> None:
        self._importer = importer
        self._changes: dict[str, str] = {}
        self._versions: dict[str, str] = {}
        if checkpoint is None:
            return
        record = json.loads((checkpoint / "code.json").read_bytes())
        self._versions = record["packages"]
        script = getattr(sys.modules["__main__"], "__file__", None)
        for name, recorded in record["modules"].items():
            copy = checkpoint / f"code.{name}.py"
            file = importer.locate(name) or Path(recorded)
            old, new = copy.read_bytes(), file.read_bytes() if file.is_file() else None
            if old == new:
                continue
            change = "is gone"
            if new is not None:
                change = f"has changed, from line {_first_difference(old, new)} on"
            if name in sys.modules or (script and file.resolve() == Path(script).resolve()):
                outcome = "the script has loaded it already, so the run takes the new code"
            elif take_new_code and new is not None:
                outcome = "the run takes the new code"
            else:
                importer.copies[name] = Source(file, old, copy)
                outcome = f"the run's copy {copy.name} serves"
                if new is not None:
                    outcome += ", until `train --accept-changes` takes the new code"
            self._changes[name] = f"{file} {change}; {outcome}"

    def changes(self) -> list[str]:
        self._importer.gather()
        sources = self._importer.sources
        found = [change for name, change in self._changes.items() if name in sources]
        now = _versions(set(sources)) if self._versions else {}
        return found + [
            f"the run had {name} {version}, and now has {now[name]}"
            for name, version in self._versions.items()
            if now.get(name, version) != version
        ]

    def files(self) -> dict[str, bytes]:
        self._importer.gather()
        sources = dict(sorted(self._importer.sources.items()))
        record = {
            "modules": {name: str(source.file) for name, source in sources.items()},
            "packages": _versions(set(sources)),
        }
        copies = {f"code.{name}.py": source.text for name, source in sources.items()}
        return {"code.json": f"{json.dumps(record, indent=2)}\n".encode(), **copies}
