"""Builds the wheel with scikit-build-core, in the pinned environment, for the user's PyTorch.

The user's interpreter is LOCKSTEP_PYTHON, or else the one that runs pip.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scikit_build_core import build as scikit
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

ROOT = Path(__file__).resolve().parents[2]
OLDEST_PYTORCH = (2, 10)

Settings = dict[str, str | list[str]]


def _without_isolation() -> dict[str, str]:
    """The environment, less the two variables with which pip hides the user's packages."""
    variables = dict(os.environ)
    if "pip-build-env-" in variables.get("PYTHONPATH", ""):
        del variables["PYTHONPATH"]
        variables.pop("PYTHONNOUSERSITE", None)
    return variables


def _python() -> str:
    return os.environ.get("LOCKSTEP_PYTHON") or sys.executable


def _probe(variables: Mapping[str, str]) -> dict[str, str] | None:
    command = [_python(), "-P", str(ROOT / "python" / "lockstep" / "pytorch.py")]
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def _pytorch() -> dict[str, str]:
    """The user's PyTorch, or else the one that pip has fetched for this build."""
    found = _probe(_without_isolation()) or _probe(os.environ)
    if found is None:
        sys.exit(f"error: {_python()} has no PyTorch to build for; install one there first")
    if tuple(map(int, re.findall(r"\d+", found["build"])[:2])) < OLDEST_PYTORCH:
        sys.exit(
            f"error: lockstep needs PyTorch 2.10 or later, but {_python()} has {found['build']}"
        )
    return found


def _local_version(pytorch: Mapping[str, str]) -> str:
    return "torch" + re.sub(r"[^a-z0-9]+", ".", pytorch["build"].lower())


def _enter_environment() -> None:
    """Creates the pinned compilers and libraries if need be, and puts them first."""
    variables = _without_isolation()
    if not variables.get("LOCKSTEP_ENVS") and not (ROOT / ".envs").exists():
        # pip deletes its copy of a repository, and the next build should not start from nothing.
        cache = variables.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        variables["LOCKSTEP_ENVS"] = str(Path(cache) / "lockstep")
    variables["LOCKSTEP_USER_LIBRARY_PATH"] = variables.get("LD_LIBRARY_PATH", "")
    script = """
        source launch/env.sh && ensure_wheel_environment && enter_environment wheel &&
        CMAKE_BUILD_PARALLEL_LEVEL=$(compiler_jobs) CMAKE_EXECUTABLE=$envs/wheel/bin/cmake \\
        LOCKSTEP_WHEEL_MPI=$envs/wheel/mpi env -0
    """
    done = subprocess.run(["bash", "-c", script], cwd=ROOT, env=variables, stdout=subprocess.PIPE)
    if done.returncode != 0:
        sys.exit("error: the trainer cannot be built here; pip installs python/ without it")
    os.environ.clear()
    for line in os.fsdecode(done.stdout).split("\0")[:-1]:
        name, _, value = line.partition("=")
        os.environ[name] = value
    # An active conda environment sets CMAKE_ARGS for its own compilers.
    os.environ["CMAKE_ARGS"] = os.environ.get("LOCKSTEP_CMAKE_OPTIONS", "")


def dynamic_metadata(_settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, str]:
    """The version names the PyTorch, so that pip tells the builds of one release apart."""
    (version,) = re.findall(
        r"project\(lockstep VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text()
    )
    local = os.environ.get("LOCKSTEP_LOCAL_VERSION")
    return {"version": f"{version}+{local}" if local else version}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    """A user with no PyTorch gets the newest as a dependency, so that is the one to build for."""
    return [] if _probe(_without_isolation()) else ["torch>={}.{}".format(*OLDEST_PYTORCH)]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    os.environ["LOCKSTEP_LOCAL_VERSION"] = _local_version(_pytorch())
    return scikit.prepare_metadata_for_build_wheel(metadata_directory, config_settings)


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    pytorch = _pytorch()
    _enter_environment()
    local = os.environ["LOCKSTEP_LOCAL_VERSION"] = _local_version(pytorch)
    settings: Settings = {
        "build-dir": f"build-wheel/{local}",
        "cmake.define.LOCKSTEP_TORCH": pytorch["prefix"],
        "cmake.define.LOCKSTEP_TORCH_BUILD": pytorch["build"],
        "cmake.define.LOCKSTEP_TORCH_CUDA": pytorch["cuda"],
        "cmake.define.LOCKSTEP_WHEEL_MPI": os.environ["LOCKSTEP_WHEEL_MPI"],
    }
    settings |= config_settings or {}
    return scikit.build_wheel(wheel_directory, settings, metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    sys.exit(
        "error: the trainer has no editable install; run `launch/setup --python PATH` after a "
        "change, or `pip install -e ./python` for the Python package alone"
    )
