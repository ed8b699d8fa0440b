"""Real runs through slurm/train.sbatch, on a real Slurm of two nodes."""

import json
import sys
import time

import pytest
from cluster import local_cluster
from continuity import ENDLESS, EXACT, assert_as_if_uninterrupted, await_training, events, wait_for
from harness import lockstep, metrics, sets
from own_code import pack_rows, saved_bytes, write_project
from vocoder import checkpoints

TWO_NODES = ["--nodes=2"]
AWKWARD = """a run's "$(folder)" *"""

# Each rank notes its process id, and then becomes lockstep.
WRAPPER = """#!/bin/sh
echo $$ > "process-${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}"
exec "$@"
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("a cluster")) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    cluster.run("scancel", "--partition=local")


@pytest.fixture
def recipe(speech):
    return speech / "tiny.toml"


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_one_submission_survives_its_cuts(cluster, recipe, tmp_path, launcher):
    """A deadline, a signal, a killed rank and, under srun, a lost node."""
    run, own = tmp_path / AWKWARD, tmp_path / "own.toml"

    def prepare(settings):  # The job reads its recipe anew at each try.
        own.write_text(f"extends = {json.dumps(str(recipe))}\nrun = {{ {settings} }}\n")

    def interrupt(number, *words):
        job.await_try(number)
        await_training(run, since=time.time())
        cluster.run(*words, cwd=tmp_path)

    (tmp_path / "wrapper").write_text(WRAPPER)
    site = f"LOCKSTEP_LAUNCHER={launcher} LOCKSTEP_WRAPPER='sh wrapper' LOCKSTEP_MAX_TRIES=5"
    (tmp_path / "site.sh").write_text(f"{site} LOCKSTEP_SRUN_OPTIONS=--wait=5")
    prepare("steps = 1000000, time_limit = '1s'")
    options = [*TWO_NODES, "--ntasks=3"]
    job = cluster.submit(
        tmp_path, own.name, AWKWARD, *sets(EXACT), options=options, LOCKSTEP_SITE="site.sh"
    )
    wait_for((run / "metrics.jsonl").exists, "the first try")
    prepare("steps = 1000000")
    interrupt(2, "scancel", "--batch", "--signal=USR1", job.name)
    kill = "kill -KILL $(cat process-2)"
    interrupt(3, "srun", "--nodes=1", "--nodelist=node2", "--mem=1", "sh", "-c", kill)
    requeues = 3
    if launcher == "srun":
        interrupt(4, "scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
        requeues += 1
    wait_for(lambda: job.ask("State") == ["PENDING"], "the last requeue", pause=0.3)
    steps = metrics(run, "train")[-1]["step"] + 3
    prepare(f"steps = {steps}")
    if launcher == "srun":
        cluster.run("scontrol", "update", "NodeName=node2", "State=RESUME")

    assert job.end() == ("COMPLETED", 0, requeues), job.log()
    reasons = [event["reason"] for event in events(run, "stop")]
    assert reasons[:2] == ["the time limit is near", "signal USR1"]
    assert {event["ranks"] for event in events(run, "start", "resume")} == {3}
    assert job.log().count("on node[1-2]") == requeues + 1
    assert_as_if_uninterrupted(run, recipe, steps)


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_scancel_saves_and_never_requeues(cluster, recipe, tmp_path, launcher):
    slow = sets(ENDLESS, "run.batch=128", "checkpoint.every=0", "validation.every=0")
    job = cluster.submit(
        tmp_path, recipe, "run", *slow, options=TWO_NODES, LOCKSTEP_LAUNCHER=launcher
    )
    await_training(tmp_path / "run")
    cluster.run("scancel", job.name)
    state, _, requeues = job.end()
    assert (state, requeues) == ("CANCELLED", 0), job.log()
    assert checkpoints(tmp_path / "run")[-1] == events(tmp_path / "run", "stop")[0]["step"]
    assert "not requeued: the job was cancelled" in job.log()


def test_a_stop_file_ends_the_job_and_a_second_job_is_refused(cluster, recipe, tmp_path):
    job = cluster.submit(tmp_path, recipe, "run", *sets(ENDLESS), options=["--nodelist=node1"])
    await_training(tmp_path / "run")
    second = cluster.submit(tmp_path, recipe, "run", *sets(ENDLESS), options=TWO_NODES)
    assert second.end() == ("FAILED", 2, 0), second.log()
    assert "is in use" in second.log()
    (tmp_path / "run" / "STOP").touch()
    assert job.end() == ("FAILED", 75, 0), job.log()


def test_a_run_that_diverges_is_not_requeued(cluster, recipe, tmp_path):
    wild = sets("phases.likelihood.optimizer.lr=1e30", "run.max_skips=2")
    job = cluster.submit(tmp_path, recipe, "run", *wild, options=TWO_NODES)
    assert job.end() == ("FAILED", 3, 0), job.log()


def test_ranks_that_mpi_does_not_join_are_refused(cluster, recipe, tmp_path):
    job = cluster.submit(
        tmp_path, recipe, "run", options=TWO_NODES, LOCKSTEP_SRUN_OPTIONS="--mpi=none"
    )
    assert job.end() == ("FAILED", 2, 0), job.log()
    assert "srun started 2 processes, but MPI sees 1" in job.log()
    assert not (tmp_path / "run").exists()


def test_python_trains_as_a_job_and_from_a_script_under_srun(cluster, tmp_path):
    own = write_project(tmp_path, pack_rows(tmp_path))
    job = cluster.submit(tmp_path, own, "job", options=TWO_NODES)
    assert job.end() == ("COMPLETED", 0, 0), job.log()
    script = "import lockstep; print(lockstep.train('recipe.toml', 'script').rank)"
    ranks = cluster.run(
        "srun", "--mpi=pmix", *TWO_NODES, sys.executable, "-c", script, cwd=tmp_path
    )
    assert sorted(ranks.split()) == ["0", "1"]
    assert saved_bytes(tmp_path / "script") == saved_bytes(tmp_path / "job")


def test_an_array_packs_a_store(cluster, speech, tmp_path):
    arguments = ["audio", speech / "wavs", "a store", "--shard-size", "40kB"]
    job = cluster.submit(tmp_path, *arguments, options=["--array=0-1"], script="pack.sbatch")
    assert [job.task(index).end() for index in range(2)] == [("COMPLETED", 0, 0)] * 2
    summary = json.loads(lockstep("inspect", tmp_path / "a store", "--json", "--verify").stdout)
    assert summary["items"] == 10 and summary["shards"] > 1
