"""Runs the built program as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# LOCKSTEP names an installed program, which has its launcher beside it.
BINARY = Path(os.environ.get("LOCKSTEP", ROOT / "build" / "bin" / "lockstep"))
LAUNCHER = BINARY.with_name("lockstep-run") if "LOCKSTEP" in os.environ else ROOT / "launch" / "run"
TEST_PROGRAMS = Path(os.environ.get("LOCKSTEP_TEST_PROGRAMS", ROOT / "build" / "tests"))
CONFIGS = ROOT / "configs"
SHARED_DATA = ROOT.parent / "shared" / "data"

# UCX would spend 0.4 s of every start on memory hooks, which only a fabric needs.
os.environ.setdefault("UCX_MEM_EVENTS", "no")

if "LOCKSTEP" not in os.environ:  # An installed command finds its own Python.
    os.environ.update(LOCKSTEP_PYTHON=sys.executable, PYTHONPATH=str(ROOT / "python"))

needs_shared = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="needs the real data in ../shared"
)


def command(*args, ranks=None):
    """The ranks are not restarted, so that a test sees its faults and meets no others."""
    start = [BINARY] if ranks is None else [LAUNCHER, "-n", ranks, "--restarts", 0]
    return [str(word) for word in (*start, *args)]


def lockstep(*args, ranks=None, code=0, timeout=300, env=None, cwd=None):
    """Runs a command, under mpirun if `ranks` is given, and checks its exit code."""
    result = subprocess.run(
        command(*args, ranks=ranks),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    )
    assert result.returncode == code, f"exit {result.returncode}\n{result.stdout}{result.stderr}"
    return result


def sets(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def metrics(run, kind):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]
