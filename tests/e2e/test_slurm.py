"""Real runs through slurm/train.sbatch, on a real Slurm of two nodes."""

import json
import sys
import time

import pytest
from cluster import local_cluster
from continuity import (
    ENDLESS,
    EXACT,
    assert_as_if_uninterrupted,
    await_training,
    events,
    extend,
    last_line,
    wait_for,
)
from harness import lockstep, sets
from own_code import pack_rows, saved_bytes, write_project
from vocoder import checkpoints

TWO_NODES = ["--nodes=2"]
NO_SAVES = "checkpoint.every=0"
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


def await_start(run, number):
    wait_for((run / "metrics.jsonl").exists, "the first start")
    wait_for(lambda: len(events(run, "start", "resume")) >= number, f"start {number}")
    await_training(run, since=time.time())


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_one_submission_survives_its_cuts(cluster, recipe, tmp_path, launcher):
    """A deadline and a signal requeue the job. A killed rank and a failed node do not."""
    run, own = tmp_path / AWKWARD, tmp_path / "own.toml"
    (tmp_path / "wrapper").write_text(WRAPPER)
    site = f"LOCKSTEP_LAUNCHER={launcher} LOCKSTEP_WRAPPER='sh wrapper' LOCKSTEP_MAX_TRIES=5"
    (tmp_path / "site.sh").write_text(site)
    extend(own, recipe, ENDLESS, "run.time_limit='1s'")
    options, settings = [*TWO_NODES, "--ntasks=3"], sets(EXACT, NO_SAVES)
    job = cluster.submit(
        tmp_path, own.name, AWKWARD, *settings, options=options, LOCKSTEP_SITE="site.sh"
    )
    wait_for((run / "metrics.jsonl").exists, "the first try")
    extend(own, recipe, ENDLESS)
    job.await_try(2)
    await_start(run, 2)
    cluster.run("scancel", "--batch", "--signal=USR1", job.name)
    job.await_try(3)
    await_start(run, 3)
    on_node2 = ["srun", "--nodes=1", "--nodelist=node2", "--mem=1", "sh", "-c"]
    cluster.run(*on_node2, "kill -KILL $(cat process-2)", cwd=tmp_path)
    await_start(run, 4)
    # The run stands still meanwhile, so that it cannot pass its new end.
    cluster.run(*on_node2, "kill -STOP $(cat process-2)", cwd=tmp_path)
    steps = last_line(run)["step"] + 10
    extend(own, recipe, f"run.steps={steps}")
    cluster.mark_down("node2")
    try:
        assert job.end() == ("COMPLETED", 0, 2), job.log()
    finally:
        cluster.run("scontrol", "update", "NodeName=node2", "State=RESUME")

    reasons = [event["reason"] for event in events(run, "stop")]
    assert reasons[:2] == ["the time limit is near", "signal USR1"]
    starts = events(run, "start", "resume")
    assert [start["ranks"] for start in starts] == [3, 3, 3, 3, 2], job.log()
    assert starts[3]["step"] > starts[2]["step"], "the survivors saved nothing"
    assert_as_if_uninterrupted(run, recipe, steps)


@pytest.mark.parametrize(("node", "requeues"), [("node2", 0), ("node1", 1)])
def test_a_job_finishes_though_a_node_falls_silent(recipe, tmp_path, node, requeues):
    """The script runs on node1. The job is an array's task, whose id is easy to get wrong."""
    run, own = tmp_path / "runs" / "only", tmp_path / "own.toml"
    extend(own, recipe, ENDLESS)
    (tmp_path / "sweep").write_text("only")
    arguments = [own, "runs", "--sweep=sweep", "--host-timeout=4", *sets(EXACT)]
    options = [*TWO_NODES, "--ntasks-per-node=1", "--array=0"]
    with local_cluster(tmp_path / "cluster") as cluster:
        job = cluster.submit(tmp_path, *arguments, options=options).task(0)
        wait_for(lambda: checkpoints(run), "a checkpoint")
        cluster.crash(node)
        steps = last_line(run)["step"] + 5
        extend(own, recipe, f"run.steps={steps}")
        wait_for(lambda: job.ask("State") != ["RUNNING"], "the job to move by itself", pause=0.3)
        cluster.mark_down(node)
        assert job.end() == ("COMPLETED", 0, requeues), job.log()
    assert [start["ranks"] for start in events(run, "start", "resume")] == [2, 1]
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
