"""Finds this interpreter's PyTorch without importing it, which would take seconds.

The wheel's build runs this file alone, under the user's interpreter, and reads the JSON it prints.
"""

import importlib.util
import os
from typing import Any, NamedTuple


class PyTorch(NamedTuple):
    # The build, such as 2.11.0+cu130. A program runs only on the build that it was compiled for.
    build: str
    cuda: str  # CUDA's version, such as 13.0, or empty.
    prefix: str  # The folder that holds lib/libtorch.so and include/.


def find_pytorch() -> PyTorch | None:
    """The PyTorch that `import torch` would load."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    package = os.path.dirname(spec.origin)
    version_file = os.path.join(package, "version.py")
    if not os.path.isfile(version_file):
        return None
    facts: dict[str, Any] = {}
    with open(version_file, "rb") as file:
        exec(file.read(), facts)
    build, cuda = facts["__version__"], facts.get("cuda") or ""
    if cuda and "+" not in build:  # conda's builds have one version for the CPU and for CUDA.
        build += f"+cuda{cuda}"
    # In a conda environment this is a link into the environment's own lib/.
    library = os.path.realpath(os.path.join(package, "lib", "libtorch.so"))
    return PyTorch(build, cuda, os.path.dirname(os.path.dirname(library)))


if __name__ == "__main__":
    import json

    found = find_pytorch()
    print(json.dumps(found and found._asdict()))
