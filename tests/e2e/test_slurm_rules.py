"""What slurm/train.sbatch starts and requeues, on a real Slurm but with a scripted program."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from actor import hosts_by_start, write_actor
from cluster import LOCAL_CLUSTER, local_cluster
from continuity import wait_for
from harness import BINARY, ROOT

# Called as `train RECIPE --run RUN ...`. Line N of RECIPE is what try N does.
ACTOR = """#!/bin/bash
run=$4
mkdir -p "$run"
printf '%s\\n' "$@" > "$run/arguments"
save() { mkdir -p "$run/checkpoints/step-$(printf %09d "$1")"; }
eval "$(sed -n "$((SLURM_RESTART_COUNT + 1))p" "$2")"
"""
WAIT = 'trap "save 1; exit 75" USR1 TERM; touch "$run/ready"; while :; do sleep 0.1; done'

# What each try does, further arguments, and the last exit code. Each line gets its try.
RULES = {
    "finished": (["exit 0"], [], 0),
    "bad input": (["exit 2"], [], 2),
    "diverged": (["save 1; exit 3"], [], 3),
    "stop file": (['save 1; touch "$run/STOP"; exit 75'], [], 75),
    "stop file and failure": (['touch "$run/STOP"; exit 1'], [], 1),
    "stop-at": (["save 4; exit 75", "save 8; exit 75"], ["--stop-at=8"], 75),
    "progress is never capped": (["save 8; exit 75", "save 9; exit 1", "exit 0"], [], 0),
    "killed, with no restarts": (["kill -KILL $$", "exit 0"], ["--restarts", 0], 0),
    "no progress": (["exit 1", "exit 75"], [], 75),
    "progress resets the count": (["exit 1", "save 1; exit 1", "exit 1", "exit 1"], [], 1),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def submit(cluster, folder, tries, *arguments, **settings):
    (folder / "actor").write_text(ACTOR)
    (folder / "actor").chmod(0o755)
    (folder / "tries").write_text("\n".join(tries) + "\n")
    settings = {"LOCKSTEP_BINARY": folder / "actor", "LOCKSTEP_MAX_TRIES": 2} | settings
    return cluster.submit(folder, "tries", "run", *arguments, **settings)


@pytest.fixture(scope="module")
def jobs(cluster, tmp_path_factory):
    """All at once, since they mostly wait for the scheduler."""
    return {
        rule: submit(cluster, tmp_path_factory.mktemp("rule"), tries, *arguments)
        for rule, (tries, arguments, _) in RULES.items()
    }


@pytest.mark.parametrize("rule", RULES)
def test_requeue_rule(jobs, rule):
    tries, _, code = RULES[rule]
    job = jobs[rule]
    assert job.end() == ("FAILED" if code else "COMPLETED", code, len(tries) - 1), job.log()
    assert job.log().count("requeuing job") == len(tries) - 1
    assert job.log().count("not requeued") == 1
    assert not list(job.cwd.glob("run/.tries-*"))


BLAME = "begin 0; status blame {}; status ended 1; exit 1"
BOTH, TWO_NODES = ["node1", "node2"], ["--nodes=2"]
# What each start does, the arguments and sbatch's options. Then the exit code, the number of
# requeues, and the hosts of each start.
RESTARTS = {
    "a death": (["begin 0; die_if $rank = 1", "exit 0"], [], TWO_NODES, 0, 0, [BOTH, BOTH]),
    "giving up": (["begin 0; exit 1"], ["--restarts=1"], TWO_NODES, 1, 0, [BOTH, BOTH]),
    "a spare": (
        [BLAME.format("node1"), "exit 0"],
        ["--spares", 1],
        TWO_NODES,
        0,
        0,
        [["node1"], ["node2"]],
    ),
    "too little left": (
        [BLAME.format("node1"), "exit 0"],
        ["--min-ranks", 2],
        [*TWO_NODES, "--ntasks-per-node=1"],
        0,
        1,
        [BOTH, ["node2"]],
    ),
}


@pytest.fixture(scope="module")
def supervised_jobs(cluster, tmp_path_factory):
    jobs = {}
    for rule, (lines, arguments, options, *_) in RESTARTS.items():
        folder = tmp_path_factory.mktemp("restart")
        program, _ = write_actor(folder, lines)
        words = ["script", "run", *arguments]
        jobs[rule] = cluster.submit(folder, *words, options=options, LOCKSTEP_BINARY=program)
    return jobs


@pytest.mark.parametrize("rule", RESTARTS)
def test_restart_rule(supervised_jobs, rule):
    *_, code, requeues, starts = RESTARTS[rule]
    job = supervised_jobs[rule]
    assert job.end()[1:] == (code, requeues), job.log()
    assert hosts_by_start(job.cwd) == starts, job.log()


def test_a_supervisor_that_is_only_in_the_container_is_copied_out(cluster, tmp_path):
    program, _ = write_actor(tmp_path, ["begin 0; die_if $rank = 1", "exit 0"])
    (tmp_path / "image").mkdir()
    (tmp_path / "image" / "lockstep").symlink_to(program)
    (tmp_path / "image" / "lockstep-run").symlink_to(BINARY.with_name("lockstep-run"))
    (tmp_path / "container").write_text('exec "image/${1#/opt/image/}" "${@:2}"')
    script = shutil.copy(ROOT / "slurm" / "train.sbatch", tmp_path)
    site = {"LOCKSTEP_WRAPPER": "bash container", "LOCKSTEP_BINARY": "/opt/image/lockstep"}
    job = cluster.submit(tmp_path, "script", "run", options=TWO_NODES, script=script, **site)
    assert job.end() == ("COMPLETED", 0, 0), job.log()
    assert hosts_by_start(tmp_path) == [BOTH, BOTH]
    assert not list(tmp_path.glob("run/.*"))


@pytest.mark.parametrize("how", [["--signal=USR1"], ["--batch", "--signal=TERM"]])
def test_a_signal_reaches_the_ranks_and_requeues(cluster, tmp_path, how):
    job = submit(cluster, tmp_path, [WAIT, "exit 0"])
    wait_for((tmp_path / "run" / "ready").exists, "the program")
    cluster.run("scancel", *how, job.name)
    assert job.end() == ("COMPLETED", 0, 1), job.log()
    assert "exit code 75 at checkpoint 1" in job.log()


def test_the_program_learns_when_the_job_ends(cluster, tmp_path):
    job = submit(cluster, tmp_path, ["echo $SLURM_JOB_END_TIME > end"], options=["--time=7"])
    assert job.end() == ("COMPLETED", 0, 0), job.log()
    assert int((tmp_path / "end").read_text()) == int(job.ask("StartTime")[0]) + 7 * 60


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_each_task_becomes_a_rank_on_its_node(cluster, tmp_path, launcher):
    options = ["--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=3"]
    tries = ["hostname >> hosts"]
    job = submit(cluster, tmp_path, tries, options=options, LOCKSTEP_LAUNCHER=launcher)
    assert job.end() == ("COMPLETED", 0, 0), job.log()
    assert sorted((tmp_path / "hosts").read_text().split()) == ["node1", "node1", "node2", "node2"]


def test_gpus_per_task_is_refused_where_it_hides_a_peer(cluster, tmp_path_factory):
    """The cluster has no GPUs, so the site's file sets what Slurm would."""
    for tasks, site, code, said in (
        (2, "", 2, True),
        (1, "", 0, True),
        (2, "SLURM_GPU_BIND=none", 0, False),
    ):
        folder = tmp_path_factory.mktemp("gpus")
        (folder / "site").write_text(f"SLURM_GPUS_PER_TASK=1 {site}")
        options = ["--nodes=1", f"--ntasks={tasks}"]
        job = submit(cluster, folder, ["exit 0"], options=options, LOCKSTEP_SITE="./site")
        assert job.end()[1] == code and ("--gpus-per-node" in job.log()) == said, job.log()


def test_a_job_that_may_not_be_requeued_says_so(cluster, tmp_path):
    job = submit(cluster, tmp_path, ["save 1; exit 75"], options=["--no-requeue"])
    assert job.end() == ("FAILED", 75, 0)
    assert "submit the job again" in job.log()


def test_a_sweep_gives_each_task_its_line_and_requeues_only_that_task(cluster, tmp_path):
    (tmp_path / "a sweep").write_text(
        "# rates\nplain\n\n  slow lr=1e-4\r\n'it is' 'betas=[0.9, 0.99]' \"a=$(touch x)'s\" b=*"
    )
    # The last task's id is the array's. The others are running when it is requeued.
    first = '[[ $run == *is ]] && exit 1; until [[ -e "run/it is/again" ]]; do sleep 0.1; done'
    arguments = ["--sweep", "a sweep", "--set", "all=1"]
    tries = [first, 'touch "$run/again"']
    job = submit(cluster, tmp_path, tries, *arguments, options=["--array=0-2"])
    for index, requeues in ((2, 1), (1, 0), (0, 0)):
        assert job.task(index).end() == ("COMPLETED", 0, requeues), job.task(index).log()
    for name, overrides in {
        "plain": [],
        "slow": ["lr=1e-4"],
        "it is": ["betas=[0.9, 0.99]", "a=$(touch x)'s", "b=*"],
    }.items():
        words = (tmp_path / "run" / name / "arguments").read_text().splitlines()
        own = [word for override in ["all=1", *overrides] for word in ("--set", override)]
        assert words == ["train", "tries", "--run", f"run/{name}", *own]


MISTAKES = [
    ("a\nb\na x=1", {}, "sweep:3: 'a' is named twice"),
    ("lr=1", {}, "sweep:1: a line starts with a name"),
    ("../a lr=1", {}, "sweep:1: a line starts with a name"),
    ("a x=[1, 2]", {}, "sweep:1: '2]' is not KEY=VALUE"),
    ("a x='1", {}, "sweep:1: a quote is not closed"),
    ("# none", {}, "sweep has 0 runs"),
    ("", {}, "the tasks of an array would share run"),
    ("a", {"LOCKSTEP_SITE": "none.sh"}, "none.sh, which cannot be read"),
    ("a", {"LOCKSTEP_BINARY": "/no/such"}, "cannot run '/no/such'"),
    ("a", {"LOCKSTEP_LAUNCHER": "ssh"}, "must be srun or mpirun, not 'ssh'"),
    ("a", {"LOCKSTEP_MAX_TRIES": "0"}, "must be a positive number, not '0'"),
]


def test_mistakes_end_the_job_with_one_message(cluster, tmp_path_factory):
    submitted = []
    for sweep, variables, message in MISTAKES:
        folder = tmp_path_factory.mktemp("mistake")
        (folder / "sweep").write_text(sweep)
        arguments = ["--sweep=sweep"] if sweep else []
        job = submit(cluster, folder, [], *arguments, options=["--array=0"], **variables)
        submitted.append((job, message))
    for job, message in submitted:
        assert job.end() == ("FAILED", 2, 0), message
        assert job.log().count("\n") == 1 and message in job.log()
        assert not (job.cwd / "run").exists()


def test_stopping_a_cluster_ends_its_jobs_and_daemons(tmp_path):
    def processes():
        found = []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with contextlib.suppress(OSError):
                if os.readlink(link) in networks:
                    found.append(link)
        return found

    with local_cluster(tmp_path / "cluster") as cluster:
        submit(cluster, tmp_path, [WAIT])
        wait_for((tmp_path / "run" / "ready").exists, "the program")
        again = subprocess.run([LOCAL_CLUSTER, "start", cluster.folder], stderr=subprocess.PIPE)
        assert again.returncode == 2 and b"already running" in again.stderr
        networks = tuple(cluster.run("srun", "-N2", "readlink", "/proc/self/ns/net").split())
        networks += (cluster.run("readlink", "/proc/self/ns/net"),)
        assert len(processes()) > 10
    wait_for(lambda: not processes(), "the cluster's processes to end", seconds=30)
