"""A short spell of chaos.py, which needs a process of its own to count what a job leaves."""

import os
import subprocess
import sys
from pathlib import Path


def test_a_run_comes_through_random_faults_unchanged(tmp_path):
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("chaos.py"), "--faults", "12", "--seed", "1"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "After 12 faults" in result.stdout
