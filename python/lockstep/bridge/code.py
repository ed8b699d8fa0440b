"""A recipe's reference to a piece of Python: see src/config/code.h."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def _with_nones(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_nones(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_nones(item) for key, item in value.items()}
    return None if value == "None" else value


@dataclass(frozen=True)
class Code:
    reference: str
    """MODULE:NAME or FILE.py:NAME. It is empty for a module that a script gives."""
    folder: Path
    arguments: dict[str, Any]

    @staticmethod
    def parse(text: str) -> "Code":
        table = tomllib.loads(f"code = {text}")["code"]
        return Code(table["reference"], Path(table["folder"]), _with_nones(table["arguments"]))

    @property
    def place(self) -> str:
        return self.reference.rpartition(":")[0]

    @property
    def name(self) -> str:
        return self.reference.rpartition(":")[2]

    @property
    def file(self) -> Path | None:
        """The file that it names, if it does not name a module."""
        if not self.place.endswith(".py"):
            return None
        path = self.folder / Path(self.place).expanduser()
        return path.parent.resolve() / path.name
