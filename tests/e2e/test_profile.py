"""`train --profile` writes a trace of those steps, and changes nothing."""

import json

import pytest
from vocoder import tensor_files, train


def spans(file):
    events = json.loads(file.read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def test_each_rank_traces_just_those_steps(speech, tmp_path):
    run = tmp_path / "profiled"
    train(speech / "tiny.toml", run, "run.exact=true", flags=["--profile", "2:3"], ranks=2)
    files = sorted((run / "profile").iterdir())
    assert [file.name for file in files] == [f"steps-2-3-rank-{rank}.json" for rank in (0, 1)]
    for file in files:
        names = [span["name"] for span in sorted(spans(file), key=lambda span: span["ts"])]
        assert [name for name in names if name.startswith("step ")] == ["step 2", "step 3"]
        assert [names.count(name) for name in ("forward", "backward", "update")] == [4, 4, 2]
        assert {"likelihood", "mel", "wait for data", "aten::fft_rfft"} <= set(names)

    train(speech / "tiny.toml", tmp_path / "plain", "run.exact=true")
    assert tensor_files(run) == tensor_files(tmp_path / "plain")


def test_a_run_that_stops_writes_what_it_has_and_so_does_its_resume(speech, tmp_path):
    train(speech / "tiny.toml", tmp_path, flags=["--profile", "2:99", "--stop-at", 4], code=75)
    resumed = train(speech / "tiny.toml", tmp_path, flags=["--profile", "2:99"])
    assert "Completed Stage" not in resumed.stdout + resumed.stderr
    names = sorted(file.name for file in (tmp_path / "profile").iterdir())
    assert names == ["steps-2-4-rank-0.json", "steps-5-6-rank-0.json"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [("3:2", "such as 10:12"), ("0:2", "from 1"), ("a:", "not 'a:'"), ("7:8", "the run has 6")],
)
def test_steps_that_the_run_lacks_are_refused(speech, tmp_path, steps, message):
    refused = train(speech / "tiny.toml", tmp_path / "run", flags=["--profile", steps], code=2)
    assert message in refused.stderr
    assert not (tmp_path / "run").exists()
