"""Sends a run's recipe and metrics to MLflow and Weights & Biases.

The trainer has this file built in, and runs it as a process of its own (src/train/trackers.cpp). So
it imports nothing of lockstep, and any Python that has a tracker's client will do.

A resume takes back the lines after its checkpoint, and a tracker can take back nothing. So only the
lines up to the newest checkpoint are sent, and only those after the last step that the tracker has.
"""

import argparse
import contextlib
import errno
import fcntl
import importlib.util
import json
import math
import os
import re
import select
import shutil
import signal
import sys
import threading
import time
import tomllib
import uuid
import zlib
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

EXIT_SECONDS = 5.0  # What a job's end may take. The trainer waits a second longer.
NOTE_SECONDS = 30.0
STEPS_A_BATCH = 200
CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|(?<=[?&;])[\w.-]+=[^\s&;'\"]+")
SECRET_VARIABLES = re.compile(r"(MLFLOW|WANDB|DATABRICKS)_.*(PASSWORD|TOKEN|KEY|SECRET)")


class Row(NamedTuple):
    """The numbers of one step's training and validation lines."""

    step: int
    time: float
    values: dict[str, float]


def redact(text: str) -> str:
    """Takes out the user, password and query of every address, and the clients' own secrets."""
    secrets = [value for name, value in os.environ.items() if SECRET_VARIABLES.fullmatch(name)]
    secrets += re.findall(r"://[^:]*:(.+)@", os.environ.get("MLFLOW_TRACKING_URI", ""))
    for secret in filter(None, secrets):
        text = text.replace(secret, "***")
    return CREDENTIALS.sub(lambda found: "***@" if found[0].endswith("@") else "***", text)


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Gives each setting of a recipe under its dotted key."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        names = [str(item.get("name", number)) for number, item in enumerate(value)]
        unique = len(set(names)) == len(names)
        value = dict(zip(names if unique else map(str, range(len(value))), value, strict=True))
    if isinstance(value, dict):
        for name, part in value.items():
            yield from flatten(part, f"{key}.{name}" if key else name)
    else:
        yield key, value if redact(str(value)) == str(value) else redact(str(value))


def lines_of(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Skips torn lines, such as the rest of one that a seek has landed in."""
    for text in file:
        with contextlib.suppress(ValueError):
            line = json.loads(text)
            if isinstance(line, dict) and line.keys() >= {"kind", "step", "time"}:
                yield line


def numbers_of(line: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: math.nan if value is None else value
        for name, value in line.items()
        if name not in ("step", "time") and isinstance(value, int | float | None)
    }


class Run:
    """A run folder, which a job may be writing. Only its tracking/ is changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.own = self.folder / "tracking"
        self.recipe = tomllib.loads((folder / "recipe.toml").read_text(encoding="utf-8"))
        self.settings = dict(flatten({k: v for k, v in self.recipe.items() if k != "log"}))

    def options(self, tracker: str) -> dict[str, str] | None:
        table = self.recipe.get("log", {}).get(tracker, False)
        return table if isinstance(table, dict) else {} if table else None

    def keep(self, name: str, text: str) -> None:
        with open(self.own / f".writing-{name}", "w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.own / name)

    def claim(self) -> bool:
        """Returns whether this is the run's only follower. The claim ends with the process."""
        self.own.mkdir(exist_ok=True)
        lock = os.open(self.own / "lock", os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other error is that of a file system with no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(lock)
                return False
        if not (self.own / "id").exists():
            self.keep("id", uuid.uuid4().hex)
        return True

    def id(self) -> str:
        return (self.own / "id").read_text().strip()

    def final_step(self) -> int:
        """The last step to which no resume will add a line, and whose lines none will take back."""
        for file in sorted(self.folder.glob("checkpoints/step-*/manifest.json"), reverse=True):
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
                manifest = json.loads(file.read_text(encoding="utf-8"))
                return manifest["step"] - manifest.get("validation_pending", False)
        return 0

    def rows(self, after: int, until: int) -> Iterator[Row]:
        """Finds its place by bisection, since the steps of all lines but events never fall."""
        with open(self.folder / "metrics.jsonl", "rb") as file:

            def lines_from(offset: int) -> Iterator[dict[str, Any]]:
                file.seek(offset)
                return (line for line in lines_of(file) if line["kind"] != "event")

            low, high = 0, file.seek(0, os.SEEK_END)
            while high - low > 4096:
                line = next(lines_from(middle := (low + high) // 2), None)
                low, high = (middle, high) if line and line["step"] <= after else (low, middle)
            for step, group in groupby(lines_from(low), lambda line: line["step"]):
                if step > until:
                    return
                if step > after:
                    lines = list(group)
                    values = {k: v for line in lines for k, v in numbers_of(line).items()}
                    yield Row(step, lines[0]["time"], values)

    def last_lines(self) -> list[dict[str, Any]]:
        with open(self.folder / "metrics.jsonl", "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 65536))
            return list(lines_of(file))

    def status(self, job_has_ended: bool) -> str:
        """One of the words that `lockstep inspect` has."""
        with contextlib.suppress(FileNotFoundError):
            if not job_has_ended and time.time() - (self.folder / "lock").stat().st_mtime < 30:
                return "running"
        events = [line.get("event") for line in self.last_lines()[-1:]]
        words = {"finish": "finished", "stop": "stopped", "diverged": "diverged"}
        return words.get(str(events[0]) if events else "", "interrupted")

    def note(self, status: str) -> dict[str, Any]:
        """Says where the run stands. Unlike the curves, this may be replaced."""
        lines = [line for line in self.last_lines() if line["kind"] == "train"]
        latest = {key: lines[-1].get(key) for key in ("step", "loss")} if lines else {}
        return {f"lockstep.{key}": value for key, value in {"status": status, **latest}.items()}


class Tracker(Protocol):
    sent: int  # The last step that the tracker has.

    def send(self, rows: list[Row]) -> None: ...
    def note(self, facts: dict[str, Any]) -> None: ...
    def close(self, status: str) -> None: ...


def mlflow_name(name: str) -> str:
    """MLflow takes only short names that are plain relative paths. Changed ones stay distinct."""
    if len(name) <= 230 and re.fullmatch(r"\w[\w .:-]*(/\w[\w .:-]*)*", name):
        return name
    plain = re.sub(r"[^\w -]", "_", name)[:220]
    return f"{plain}-{zlib.crc32(name.encode()):08x}"


class Mlflow:
    """The server keeps the last step sent, so another server, or an emptied one, gets them all."""

    def __init__(self, run: Run, options: Mapping[str, str]) -> None:
        # The follower does its own retrying, and the client's would hide an outage for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self.client = client = MlflowClient(options.get("uri") or None)
        name = options.get("experiment") or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lockstep"
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        found = client.search_runs([experiment], f"tags.`lockstep.id` = '{run.id()}'")
        tags = {"lockstep.id": run.id(), "mlflow.source.name": ascii(str(run.folder))[1:-1]}
        title = options.get("name") or run.folder.name
        tracked = found[0] if found else client.create_run(experiment, tags=tags, run_name=title)
        self.id = tracked.info.run_id
        self.sent = int(tracked.data.tags.get("lockstep.sent", 0))
        self.begun = int(tracked.data.tags.get("lockstep.begun", 0))
        client.update_run(self.id, status="RUNNING")
        # A parameter cannot be changed, so the value that a resume has changed it to is a tag.
        now = {mlflow_name(key): str(value)[:5000] for key, value in run.settings.items()}
        first, noted = tracked.data.params, tracked.data.tags
        changed = [k for k in now if first.get(k, now[k]) != now[k] or f"now.{k}" in noted]
        client.log_batch(
            self.id,
            params=[Param(key, value) for key, value in now.items() if key not in first],
            tags=[RunTag(f"now.{key}", now[key]) for key in changed],
            synchronous=True,
        )

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(mlflow_name(name), value, int(1000 * row.time), row.step)
            for row in rows
            for name, value in row.values.items()
        ]
        if rows[0].step <= self.begun:  # An attempt broke off, and any part of it may have arrived.
            for name in {metric.key for metric in metrics}:
                steps = {old.step for old in self.client.get_metric_history(self.id, name)}
                metrics = [new for new in metrics if new.key != name or new.step not in steps]
        self.note({"lockstep.begun": max(self.begun, rows[-1].step)})
        self.client.log_batch(self.id, metrics, synchronous=True)
        self.note({"lockstep.sent": rows[-1].step})

    def note(self, facts: dict[str, Any]) -> None:
        from mlflow.entities import RunTag

        tags = [RunTag(key, str(value)) for key, value in facts.items()]
        self.client.log_batch(self.id, tags=tags, synchronous=True)

    def close(self, status: str) -> None:
        if status != "running":
            words = {"finished": "FINISHED", "stopped": "KILLED"}
            self.client.set_terminated(self.id, words.get(status, "FAILED"))


class Wandb:
    """Online, the server says which step comes next. Offline, each follower writes one folder, and
    its steps count as sent once that is closed; the next follower replaces one that never was."""

    def __init__(self, run: Run, options: Mapping[str, str]) -> None:
        import wandb

        self.run, self.folder = run, run.own
        # What the client would gather by itself describes this process, and not the training.
        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
        )
        self.offline = wandb.setup(settings).settings.mode in ("offline", "dryrun")
        if self.offline:
            record = run.own / "wandb-offline-step"
            self.sent = self.first = int(record.read_text()) if record.exists() else 0
            self.folder = run.own / f"offline-after-{self.sent:09}"
            if self.folder.exists():
                shutil.rmtree(self.folder)
            self.folder.mkdir()
        self.tracked = wandb.init(
            id=run.id(),
            resume="allow",
            dir=self.folder,
            project=options.get("project") or os.environ.get("WANDB_PROJECT") or "lockstep",
            entity=options.get("entity") or None,
            name=options.get("name") or run.folder.name,
            reinit="finish_previous",
            settings=settings,
        )
        self.tracked.config.update(run.settings, allow_val_change=True)
        if not self.offline:
            self.sent = max(self.tracked.starting_step - 1, 0)

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            self.tracked.log({**row.values, "_timestamp": row.time}, step=row.step, commit=True)

    def note(self, facts: dict[str, Any]) -> None:
        self.tracked.summary.update(facts)

    def close(self, status: str) -> None:
        import wandb

        self.tracked.finish(exit_code=int(status in ("diverged", "interrupted")))
        if not self.offline:
            return
        wandb.teardown()  # `finish` returns before the service has written the end of its file.
        if self.sent > self.first:
            self.run.keep("wandb-offline-step", str(self.sent))


TRACKERS: dict[str, type[Mlflow] | type[Wandb]] = {"mlflow": Mlflow, "wandb": Wandb}


class Follower:
    """Feeds each tracker from a thread of its own, so that one that hangs holds up no other."""

    def __init__(self, run: Run, messages: IO[str], in_job: bool) -> None:
        self.run, self.messages, self.in_job = run, messages, in_job
        self.ending = threading.Event()  # Once this is set, each tracker gets one more attempt.
        self.complete: set[str] = set()

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # The job may have been killed.
            words = " ".join(redact(text).split())
            self.messages.write("".join(c if c.isprintable() else "?" for c in words[:600]) + "\n")
            self.messages.flush()

    def feed(self, name: str) -> None:
        pause = 0.0
        while True:
            last = self.ending.is_set()
            try:
                tracker = TRACKERS[name](self.run, self.run.options(name) or {})
                if pause:
                    self.say(f"{name} answers again, and gets what it missed")
                self.follow(name, tracker)
                return
            except Exception as error:
                if not pause or last:
                    self.say(f"warning: cannot send to {name}: {type(error).__name__}: {error}")
                if last:
                    return
                pause = min(2 * pause + 1, 60)
                self.ending.wait(pause)

    def follow(self, name: str, tracker: Tracker) -> None:
        if tracker.sent > self.run.final_step():
            self.say(
                f"warning: {name} has steps up to {tracker.sent}, and the run has gone back behind "
                "that. It keeps their first values, and gets the steps after them"
            )
        read, noted = tracker.sent, -math.inf
        while True:
            last = self.ending.is_set()
            status = self.run.status(job_has_ended=last and self.in_job)
            if (final := self.run.final_step()) > read:
                rows = self.run.rows(tracker.sent, final)
                while batch := list(islice(rows, STEPS_A_BATCH)):
                    tracker.send(batch)
                    tracker.sent = batch[-1].step
                read = final
            if last or time.monotonic() - noted > NOTE_SECONDS:
                tracker.note(self.run.note(status))
                noted = time.monotonic()
            if last:
                tracker.close(status)
                self.complete.add(name)
                self.say(f"{name} has the run up to step {tracker.sent}")
                return
            self.ending.wait(2)


def end_descendants(process: int) -> None:
    """Weights & Biases starts a service in a session of its own, which would go on retrying."""
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(file.read_bytes().rpartition(b")")[2].split()[1]) == process:
                end_descendants(child := int(file.parent.name))
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def job_ends_within(job: int, seconds: float) -> bool:
    """The job closes our input when it ends. If it is killed, a fork of it may keep that open."""
    return bool(select.select([sys.stdin], [], [], seconds)[0]) or os.getppid() != job


def send(run: Run, names: list[str], messages: IO[str], job: int | None, follow: bool) -> int:
    follower = Follower(run, messages, in_job=job is not None)
    while not run.claim():
        if job is None:
            follower.say(f"error: another process is sending {run.folder} already")
            return 1
        if job_ends_within(job, 2):
            return 0
    if job is None and not follow:
        follower.ending.set()
    threads = [threading.Thread(target=follower.feed, args=[name], daemon=True) for name in names]
    for thread in threads:
        thread.start()
    while job is not None and not job_ends_within(job, 1):
        pass
    while follow and run.status(job_has_ended=False) not in ("finished", "diverged"):
        time.sleep(2)
    follower.ending.set()
    deadline = time.monotonic() + EXIT_SECONDS
    for thread in threads:
        thread.join(None if job is None else max(0, deadline - time.monotonic()))
    for name in sorted(set(names) - follower.complete):
        follower.say(
            f"warning: {name} may lack some steps; the next resume or `lockstep track {run.folder}`"
            " sends them"
        )
    return 0 if follower.complete == set(names) else 1


def missing_client(names: list[str]) -> str | None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # A mere folder of that name has no origin.
            return (
                f"{name} is asked for, but {sys.executable} has no such package. Install it there, "
                "or name another Python in LOCKSTEP_PYTHON"
            )
    return None


def main(arguments: argparse.Namespace, messages: IO[str]) -> int:
    run = None if arguments.check else Run(arguments.run)
    asked = [name for name in TRACKERS if run and run.options(name) is not None]
    names = sorted(set(arguments.to or asked))
    nothing = "the run's recipe names no tracker in its [log] table; name one with --to"
    if problem := missing_client(names) if names else nothing:
        print(f"error: {problem}", file=messages)
        return 2
    if run is None:
        print("ready", file=messages)
        return 0
    return send(run, names, messages, arguments.job, arguments.follow)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--to", action="append")
    parser.add_argument("--run", type=Path)
    parser.add_argument("--job", type=int)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--follow", action="store_true")
    given = parser.parse_args()
    if given.job:
        os.closerange(3, 65536)  # They are the job's connections and files.
        os.nice(10)
    # The clients print addresses with their passwords, so only our own messages get out.
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as stream:
        for number in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
        code = 1
        try:
            code = main(given, stream)
        except KeyboardInterrupt:
            code = 130
        except (OSError, ValueError) as failure:
            print(f"error: {redact(str(failure))}", file=stream)
        finally:
            end_descendants(os.getpid())
            os._exit(code)  # A client's own handlers would wait for its server.
