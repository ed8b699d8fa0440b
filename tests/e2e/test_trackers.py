"""MLflow against its own server on loopback, and Weights & Biases in its offline mode."""

import contextlib
import io
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
import venv
from pathlib import Path

import pytest
from classifier import lockstep
from continuity import wait_for
from harness import command, metrics, sets
from lockstep import tracking

RUN = Path("run")
SHORT = ("log.every=5", "validation.every=10", "checkpoint.every=10")
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "no_proxy": "127.0.0.1",
    "NO_PROXY": "127.0.0.1",
}


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """Keeps the tests away from the user's own trackers, and the clients from their makers."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("PYTHONPATH", raising=False)  # The follower needs no package of ours.
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in (QUIET | folders).items():
        monkeypatch.setenv(name, value)


class Server:
    def __init__(self, port):
        self.uri = f"http://127.0.0.1:{port}"

    def ask(self, method, body=None, **query):
        url = f"{self.uri}/api/2.0/mlflow/{method}?{urllib.parse.urlencode(query)}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def run(self, experiment):
        """The experiment's only run, or {} while it has none."""
        with contextlib.suppress(OSError):
            found = self.ask("experiments/get-by-name", experiment_name=experiment)["experiment"]
            search = {"experiment_ids": [found["experiment_id"]]}
            [run] = self.ask("runs/search", search).get("runs", [None])
            pairs = (
                [pair for kind in ("tags", "params") for pair in run["data"].get(kind, [])]
                if run
                else []
            )
            return run["info"] | {pair["key"]: pair["value"] for pair in pairs} if run else {}
        return {}

    def curve(self, experiment, key):
        run_id = self.run(experiment)["run_id"]
        found = self.ask("metrics/get-history", run_id=run_id, metric_key=key, max_results=10000)
        return sorted((point["step"], point["value"]) for point in found.get("metrics", []))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # This is the application that `mlflow server` runs, without the processes around it.
        words = [
            "-m",
            "gunicorn",
            "-b",
            f"fd://{listener.fileno()}",
            "-t",
            "0",
            "mlflow.server:app",
        ]
        stores = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/runs.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder),
        }
        with subprocess.Popen(
            [sys.executable, *words],
            env=os.environ | QUIET | stores,
            cwd=folder,
            pass_fds=[listener.fileno()],
        ) as process:
            try:
                ready = Server(listener.getsockname()[1])
                ready.ask("experiments/search", {"max_results": 1})
                yield ready
            finally:
                process.send_signal(signal.SIGQUIT)


def curve(kind, key):
    return [(line["step"], line[key]) for line in metrics(RUN, kind)]


def with_password(own_socket):
    return {"MLFLOW_TRACKING_URI": f"http://me:hunter2@127.0.0.1:{own_socket.getsockname()[1]}"}


def all_bytes():
    return b"".join(file.read_bytes() for file in RUN.rglob("*") if file.is_file())


def followers():
    """The processes that work in this test's folder, other than the test itself."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink() == Path.cwd() and int(process.name) != os.getpid():
                found.append((process / "cmdline").read_bytes())
    return found


def test_mlflow_has_each_step_once_across_a_kill_and_a_lost_checkpoint(classifier, server):
    asked = f'log.mlflow={{uri="{server.uri}",experiment="kill"}}'
    lockstep("train recipe.toml --run run --stop-at 20", *SHORT, asked, "log.live=false", code=75)
    assert not (RUN / "tracking").exists()

    # This job logs far past its checkpoint, with values that the resume does not repeat.
    recipe = (RUN / "recipe.toml").read_text()
    endless = ["run.steps=100000000", "checkpoint.every=0", "validation.every=0", "log.live=true"]
    other = sets(*endless, "phases.p.optimizer.lr=1e-5")
    with subprocess.Popen(command("train", "--run", RUN, *other, "--accept-changes")) as job:
        try:
            wait_for(lambda: '"step":25,' in (RUN / "metrics.jsonl").read_text(), "a step")
            job.send_signal(signal.SIGSTOP)  # It would starve the follower on a busy machine.
            wait_for(lambda: "lockstep.step" in server.run("kill"), "the follower", pause=0.2)
        finally:
            job.kill()
    wait_for(lambda: not followers(), "the follower's end")
    assert int(server.run("kill")["lockstep.step"]) > 20
    assert server.curve("kill", "loss") == curve("train", "loss")[:4]

    (RUN / "recipe.toml").write_text(recipe)
    shutil.rmtree(RUN / "checkpoints/step-000000020")
    lockstep("train --run run", ranks=2)
    lockstep("track run")
    assert server.curve("kill", "validation/loss") == pytest.approx(
        curve("validation", "validation/loss")
    )
    assert server.curve("kill", "loss")[4:] == curve("train", "loss")[4:]
    assert [step for step, _ in server.curve("kill", "loss")] == list(range(5, 61, 5))
    tracked = server.run("kill")
    assert (tracked["status"], tracked["run_name"], tracked["run.batch"]) == (
        "FINISHED",
        "run",
        "16",
    )
    assert tracked["now.phases.p.optimizer.lr"] == "0.03"


def test_a_hung_mlflow_holds_nothing_up_and_gets_the_run_later(classifier, server):
    with socket.create_server(("127.0.0.1", 0)) as hung:
        secret = with_password(hung)
        said = lockstep("train recipe.toml --run run", *SHORT, "log.mlflow=true", env=secret).stderr
    assert time.time() - metrics(RUN, "event")[-1]["time"] < 10
    assert "lockstep track" in said
    wait_for(lambda: not followers(), "the killed follower to end", seconds=10)
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        refused = lockstep("track run", env=with_password(down), code=1).stderr
    assert "cannot send to mlflow" in refused and "127.0.0.1" in refused
    assert "hunter2" not in said + refused and b"hunter2" not in all_bytes()

    # An earlier attempt got part of a batch through, with a NaN, which MLflow does not merge.
    lines = (RUN / "metrics.jsonl").read_text().replace('"slowest_rank":0', '"a<b":null')
    (RUN / "metrics.jsonl").write_text(lines)
    odd, first = tracking.mlflow_name("a<b"), metrics(RUN, "train")[0]
    tags = {"lockstep.id": (RUN / "tracking/id").read_text(), "lockstep.begun": "60"}
    made = server.ask("experiments/create", {"name": "lockstep"})
    made["tags"] = [{"key": key, "value": value} for key, value in tags.items()]
    run_id = server.ask("runs/create", made)["run"]["info"]["run_id"]
    point = {"key": odd, "value": "NaN", "step": 5, "timestamp": int(1000 * first["time"])}
    server.ask("runs/log-batch", {"run_id": run_id, "metrics": [point]})
    lockstep("track run", env={"MLFLOW_TRACKING_URI": server.uri})
    assert server.curve("lockstep", "loss") == curve("train", "loss")
    assert server.curve("lockstep", odd) == [(step, "NaN") for step in range(5, 61, 5)]


def offline_records():
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    for file in sorted(RUN.glob("tracking/*/wandb/offline-run-*/*.wandb")):
        store = DataStore()
        store.open_for_scan(str(file))
        while (data := store.scan_data()) is not None:
            yield Record.FromString(data)


def test_wandb_has_each_step_once_across_a_resume(classifier, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2".ljust(40, "0"))
    asked = 'log.wandb={project="animals"}'
    lockstep("train recipe.toml --run run --stop-at 30", *SHORT, asked, "log.live=false", code=75)
    lockstep("track run")
    said = lockstep("train --run run", "log.live=true").stderr
    wait_for(lambda: not followers(), "the killed follower to end", seconds=10)
    if "wandb has the run up to step 60" not in said:  # Five seconds are few on a busy machine.
        assert "lockstep track" in said
        lockstep("track run")
    assert b"hunter2" not in all_bytes()
    records = list(offline_records())
    runs = {(r.run.run_id, r.run.project, r.run.display_name) for r in records if r.HasField("run")}
    assert runs == {((RUN / "tracking/id").read_text(), "animals", "run")}
    rows = [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in r.history.item
        }
        for r in records
        if r.HasField("history")
    ]
    assert [(row["_step"], row["loss"]) for row in rows] == curve("train", "loss")
    validated = [(row["_step"], row["validation/loss"]) for row in rows if "validation/loss" in row]
    assert validated == curve("validation", "validation/loss")
    assert ("run.batch", "16") in {(u.key, u.value_json) for r in records for u in r.config.update}


def printed_by(script):
    """Runs it in a process that has no other children."""
    env = os.environ | {"PYTHONPATH": str(Path(tracking.__file__).parents[1])}
    return subprocess.check_output([sys.executable, "-c", script], env=env, text=True).splitlines()


def test_offline_steps_count_as_sent_only_once_wandbs_service_has_ended(classifier):
    lockstep("train recipe.toml --run run", *SHORT)
    script = """
from lockstep.tracking import Path, Run, Wandb
def children():
    return "".join(file.read_text() for file in Path("/proc/self/task").glob("*/children")).split()
class Watched(Run):
    def keep(self, name, text):
        print(name, len(children()))
        super().keep(name, text)
run = Watched(Path("run"))
run.claim()
tracker = Wandb(run, {})
tracker.send(list(run.rows(0, 60)))
tracker.sent = 60
print("sending", len(children()))
tracker.close("finished")
"""
    assert printed_by(script)[-2:] == ["sending 1", "wandb-offline-step 0"]


def test_the_follower_ends_a_service_that_has_left_its_session():
    script = """
import os, subprocess
from lockstep.tracking import end_descendants
service = subprocess.Popen(["sleep", "60"], start_new_session=True, stdout=subprocess.DEVNULL)
end_descendants(os.getpid())
print(os.path.exists(f"/proc/{service.pid}"))
"""
    assert printed_by(script) == ["False"]


def test_what_cannot_work_is_refused_before_the_run_begins(classifier):
    venv.create("bare")
    for python, cause in [("bare/bin/python", "no such package"), ("none/python", "cannot be run")]:
        bare = {"LOCKSTEP_PYTHON": str(Path(python).absolute())}
        said = lockstep("train recipe.toml --run run", "log.wandb=true", env=bare, code=2).stderr
        assert cause in said and "LOCKSTEP_PYTHON" in said
    said = lockstep(
        "train recipe.toml --run run", "log.mlflow.uri=http://me:hunter2@127.0.0.1", code=2
    )
    assert "MLFLOW_TRACKING_PASSWORD" in said.stderr and "hunter2" not in said.stderr
    assert not RUN.exists()


@pytest.fixture
def long_run(tmp_path):
    """3,000 steps, with a late event, a torn line, and a checkpoint whose validation is to come."""
    lines = [{"kind": "train", "step": step, "time": step, "loss": None} for step in range(1, 3001)]
    lines.insert(1500, {"kind": "event", "step": 1400, "time": 0, "event": "skip"})
    (tmp_path / "metrics.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in lines) + '{"ki'
    )
    (tmp_path / "recipe.toml").write_text("")
    (tmp_path / "checkpoints/step-000002500").mkdir(parents=True)
    manifest = '{"step": 2500, "validation_pending": true}'
    (tmp_path / "checkpoints/step-000002500/manifest.json").write_text(manifest)
    return tracking.Run(tmp_path)


def test_bisection_finds_every_place(long_run):
    for after in [*range(0, 3000, 37), 1400, 1499, 1500, 2999, 3000]:
        rows = list(long_run.rows(after, after + 2))
        assert [row.step for row in rows] == list(range(after + 1, min(after + 2, 3000) + 1))
        assert all(math.isnan(row.values["loss"]) for row in rows)


def test_an_outage_in_the_middle_of_a_job_is_made_up_for(long_run, monkeypatch):
    class Flaky:
        steps, failures = [], [ConnectionError("no route to http://me:hunter2@tracker/?token=x")]

        def __init__(self, run, options):
            self.sent = len(self.steps)

        def send(self, rows):
            if self.steps and self.failures:
                raise self.failures.pop()
            self.steps.extend(row.step for row in rows)

        def note(self, facts):
            follower.ending.set()

        def close(self, status):
            pass

    monkeypatch.setitem(tracking.TRACKERS, "flaky", Flaky)
    follower = tracking.Follower(long_run, io.StringIO(), in_job=True)
    follower.feed("flaky")
    assert Flaky.steps == list(range(1, 2500))
    assert follower.messages.getvalue().splitlines() == [
        "warning: cannot send to flaky: ConnectionError: no route to http://***@tracker/?***",
        "flaky answers again, and gets what it missed",
        "flaky has the run up to step 2499",
    ]
