"""Short spells of chaos.py, which needs a process of its own to count what a job leaves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("faults", "options"), [(8, []), (2, ["--python"])])
def test_one_command_comes_through_random_faults_unchanged(tmp_path, faults, options):
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("chaos.py"), f"--faults={faults}", *options],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"After {faults} faults" in result.stdout
