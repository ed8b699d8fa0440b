"""Submits to, and looks at, the Slurm cluster of slurm/local-cluster."""

import contextlib
import os
import subprocess
import time

import pytest
from continuity import wait_for
from harness import ROOT

LOCAL_CLUSTER = ROOT / "slurm" / "local-cluster"
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def run(self, *words, cwd=None, **variables):
        foreign = ("SLURM", "SBATCH_", "SQUEUE_", "LOCKSTEP_SITE", "LOCKSTEP_WRAPPER")
        own = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        result = subprocess.run(
            [LOCAL_CLUSTER, "run", self.folder, *map(str, words)],
            env=own | {name: str(value) for name, value in variables.items()},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def crash(self, node):
        subprocess.run([LOCAL_CLUSTER, "crash", self.folder, node], check=True)

    def mark_down(self, node):
        """Spares a test the five minutes after which Slurm does this to a silent node."""
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")

    def submit(self, cwd, *arguments, options=(), script="train.sbatch", **variables):
        words = ["sbatch", "--parsable", "--output=%j.log", *options, ROOT / "slurm" / script]
        return Job(self, self.run(*words, *arguments, cwd=cwd, **variables), cwd)


class Job:
    """A job, or with `task` one task of an array."""

    def __init__(self, cluster, name, cwd):
        self.cluster, self.name, self.cwd = cluster, name, cwd

    def task(self, index):
        return Job(self.cluster, f"{self.name}_{index}", self.cwd)

    def ask(self, *fields):
        layout = ",".join(f"{field}:|" for field in fields)
        words = ["squeue", "--noheader", "--states=all", "--array", "-j", self.name, "-O", layout]
        return self.cluster.run(*words, SLURM_TIME_FORMAT="%s").split("|")[:-1]

    def poll(self):
        """The state and the number of requeues. Spares a requeued job its wait."""
        state, requeues, queued, start = self.ask("State", "RestartCnt", "SubmitTime", "StartTime")
        # A node refuses a job that comes back in the second in which it left.
        waiting = state == "PENDING" and start.isdigit() and int(start) > time.time()
        if waiting and time.time() > int(queued) + 2:
            try:
                self.cluster.run("scontrol", "update", f"JobId={self.name}", "StartTime=now")
            except AssertionError:
                if self.ask("State") == ["PENDING"]:  # Otherwise it has just started by itself.
                    raise
        return state, int(requeues)

    def await_try(self, number):
        def running():
            state, requeues = self.poll()
            assert state not in ENDED, self.log()
            return (state, requeues) == ("RUNNING", number - 1)

        wait_for(running, f"try {number} of job {self.name}", pause=0.3)

    def end(self):
        """Waits for the end. Returns the state, the exit code and the number of requeues."""
        wait_for(lambda: self.poll()[0] in ENDED, f"job {self.name} to end", 300, pause=0.3)
        state, status, requeues = self.ask("State", "exit_code", "RestartCnt")
        return state, os.waitstatus_to_exitcode(int(status)), int(requeues)

    def log(self):
        return (self.cwd / f"{self.ask('JobId')[0]}.log").read_text()


@contextlib.contextmanager
def local_cluster(folder):
    lack = subprocess.run([LOCAL_CLUSTER, "check"], capture_output=True, text=True).stderr
    if lack:
        pytest.skip(lack.removeprefix("error: ").strip())
    subprocess.run([LOCAL_CLUSTER, "start", folder], check=True)
    try:
        yield Cluster(folder)
    finally:
        subprocess.run([LOCAL_CLUSTER, "stop", folder], check=True)
