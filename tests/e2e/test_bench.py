"""The benchmarks' arithmetic and errors. Nothing here is timed."""

import os
import subprocess
import sys

import pytest
from benchkit.blas import using_blas
from benchkit.measure import (
    BenchError,
    Context,
    Measurement,
    Steps,
    add_compiled,
    compare,
    training_rate,
)
from harness import ROOT


def test_the_ratio_is_the_median_of_rounds_run_in_turn():
    results = iter([(6, 10), (2, 30), (4, 12), (4, 31), (10, 11), (5, 29)])

    def side():
        return Measurement(*next(results))

    assert compare(side, side, rounds=3, peer_name="other") == {
        "ratio": 2,
        "spread": [1, 3],
        "rounds": 3,
        "unit": "samples/s",
        "lockstep": {"rate": 6, "peak_memory": 12},
        "peer": {"name": "other", "rate": 4, "peak_memory": 31},
    }


def test_a_machine_that_slows_while_the_peer_compiles_does_not_raise_the_ratio():
    speed = 16

    def compiled():
        nonlocal speed
        speed /= 2
        return Measurement(speed, 7)

    result = {"rounds": 3, "unit": "samples/s", "lockstep": {"rate": 1.5 * speed}}
    add_compiled(result, lambda: Measurement(1.5 * speed, 5), compiled)
    assert result["compiled"] == {"ratio": 1.5, "spread": [1.5, 1.5], "rate": 4, "peak_memory": 7}


def test_a_peer_that_does_not_compile_gives_its_reason():
    def compiled():
        raise BenchError("out of time")

    result = {"rounds": 2, "unit": "samples/s"}
    add_compiled(result, lambda: Measurement(1, 1), compiled)
    assert result["compiled"] == {"ratio": None, "reason": "out of time"}


def test_the_rate_leaves_out_the_warm_up_and_refuses_a_diverged_run():
    lines = [
        {"kind": "train", "step": step, "time": time, "loss": 1.0, "peak_memory": step}
        for step, time in enumerate([0, 100, 101, 104], 1)
    ]
    lines.append({"kind": "validation", "step": 4, "time": 200})
    assert training_rate(lines, Steps(warm_up=2, timed=2), batch=6) == Measurement(3, 4)
    lines[2]["loss"] = None
    with pytest.raises(BenchError, match="not finite"):
        training_rate(lines, Steps(warm_up=2, timed=2), batch=6)


def test_data_is_made_up_once_and_only_without_a_folder_of_it(tmp_path):
    (tmp_path / "given" / "photos").mkdir(parents=True)
    given = Context(tmp_path / "given", tmp_path, None)
    assert given.folder("photos") == tmp_path / "given" / "photos"
    assert not given.made_up.exists()

    context = Context(None, tmp_path, None)
    files = [
        file
        for name in ("speech", "photos", "paintings")
        for file in context.folder(name).iterdir()
    ]
    assert len({file.read_bytes() for file in files}) == 3 * 32
    assert context.folder("speech") == files[0].parent


@pytest.mark.parametrize("name", ["mkl", "openblas"])
def test_the_peer_multiplies_with_the_chosen_library(monkeypatch, name):
    monkeypatch.setenv("MKL_VERBOSE", "1")  # MKL then reports each call.
    before = dict(os.environ)
    program = "import torch; x = torch.ones(64, 64); print(int((x @ x).sum()))"
    with using_blas(name):
        output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert str(64**3) in output.splitlines()
    assert ("MKL_VERBOSE SGEMM" in output) == (name == "mkl")
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "flowavenet-small"),
        (["flowavenet-small", "--rounds", "0"], "positive whole number"),
        (["startup", "--blas", "mkl"], "takes no --blas"),
        (["flowavenet-small", "--data", "missing"], "missing/speech is not a folder"),
    ],
)
def test_a_wrong_command_is_explained(tmp_path, arguments, message):
    result = subprocess.run(
        [sys.executable, "-m", "benchkit", *arguments],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'bench'}"},
    )
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
