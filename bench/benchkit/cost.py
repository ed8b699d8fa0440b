"""What one command costs in time and memory.

A child's peak memory starts at that of the process that forked it, so this file, run as a bare
script, stands between the benchmark and the command.
"""

import json
import resource
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_memory: int


def run_for_cost(command: list[str]) -> tuple[int, str, Cost]:
    """Returns the exit code, all that the command printed, and its cost."""
    words = [sys.executable, "-I", "-S", __file__, *command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=True)
    code, *figures = json.loads(done.stdout)
    return code, done.stderr, Cost(*figures)


if __name__ == "__main__":
    start = time.perf_counter()
    code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
    seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(json.dumps([code, round(seconds, 3), round(cpu_seconds, 3), usage.ru_maxrss * 1024]))
