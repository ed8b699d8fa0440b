"""The wheel's commands, around the built program or a script. `.ci/wheel` builds a real wheel."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from harness import BINARY, ROOT
from installing import call

BUILT_FOR = "2.11.0+cu130"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def write_script(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    file.write_text(text)
    file.chmod(0o755)


class Environment:
    """A virtual environment as pip leaves it, with a PyTorch that must never be imported."""

    def __init__(self, prefix):
        venv.create(prefix, symlinks=True)
        self.bin = prefix / "bin"
        (self.site,) = prefix.glob("lib/python3.*[0-9][0-9]/site-packages")
        self.engine = self.site / "lockstep" / "_engine"
        shutil.copytree(ROOT / "python" / "lockstep", self.engine.parent)
        (self.engine / "bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(BINARY.with_name("lockstep-run"), self.engine / "bin")
        (self.engine / "pytorch.txt").write_text(f"{BUILT_FOR}\n")
        for name, target in PROJECT["scripts"].items():
            module, function = target.split(":")
            code = f"from {module} import {function}\nraise SystemExit({function}())\n"
            write_script(self.bin / name, f"#!{self.bin / 'python'}\n{code}")
        self.set_pytorch(BUILT_FOR)

    def set_pytorch(self, version, cuda=None):
        write_script(self.site / "torch" / "__init__.py", "raise RuntimeError('imported')")
        facts = f"__version__ = {version!r}\ncuda: 'str | None' = {cuda!r}\n"
        write_script(self.site / "torch" / "version.py", facts)

    def set_program(self, script):
        write_script(self.engine / "bin" / "lockstep", f"#!/bin/bash\n{script}\n")


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It would put the checkout first.
    return Environment(tmp_path / "venv")


def test_both_packages_need_the_same():
    alone = tomllib.loads((ROOT / "python" / "pyproject.toml").read_text())["project"]
    for key in ("name", "requires-python", "dependencies"):
        assert PROJECT[key] == alone[key]
    assert alone["scripts"].items() < PROJECT["scripts"].items()


def test_the_real_program_finds_its_recipes_and_runs_on_two_ranks(environment):
    shutil.copy(BINARY, environment.engine / "bin")
    write_script(environment.engine / "share/lockstep/configs/only-here.toml", "")
    assert "only-here" in call(environment.bin / "lockstep", "list", "recipes").split()

    mpi = (ROOT / "build" / "environment").read_text().strip()
    output = call(environment.bin / "lockstep-run", "-n", 2, "doctor", LOCKSTEP_MPI=mpi)
    assert "all-reduce  correct" in output


@pytest.mark.parametrize("command", [["lockstep"], ["lockstep-run", "-n", "2"]])
@pytest.mark.parametrize("other", ["2.16.0+cu132", "2.11.0+cpu", "2.11.0", None])
def test_another_pytorch_is_named_with_the_command_that_rebuilds(environment, command, other):
    if other:
        environment.set_pytorch(other)
    else:
        shutil.rmtree(environment.site / "torch")
    output = call(environment.bin / command[0], *command[1:], "doctor", code=2)
    assert output.count("error:") == 1
    assert f"built for PyTorch {BUILT_FOR}" in output and f"has {other or 'none'}." in output
    assert output.endswith(f"launch/setup --python {environment.bin / 'python'}\n")


def test_the_program_takes_over_the_process_with_its_arguments_and_signals(environment):
    environment.set_program('echo $$; grep SigIgn /proc/$$/status; printf "[%s]" "$@"; exit 75')
    words = [b"a b", b"", b"caf\xe9", b"--help"]
    with subprocess.Popen([environment.bin / "lockstep", *words], stdout=subprocess.PIPE) as job:
        process, ignored, arguments = job.communicate()[0].splitlines()
    assert job.returncode == 75 and int(process) == job.pid
    assert arguments == b"[a b][][caf\xe9][--help]"
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        assert not int(ignored.split()[1], 16) >> (number - 1) & 1


def test_libraries_come_from_pytorch_and_one_mpi(environment, tmp_path):
    def folders(**variables):
        return list(map(Path, call(environment.bin / "lockstep", **variables).strip().split(":")))

    environment.set_program('echo "$LD_LIBRARY_PATH"')
    own, torch = environment.engine / "mpi" / "lib", environment.site / "torch" / "lib"
    assert folders(LD_LIBRARY_PATH="/theirs") == [own, torch, Path("/theirs")]

    site = tmp_path / "site mpi"
    assert "has no lib/libmpi.so.40" in call(
        environment.bin / "lockstep", code=2, LOCKSTEP_MPI=site
    )
    write_script(site / "lib64" / "libmpi.so.40", "")
    assert folders(LOCKSTEP_MPI=site) == [torch, site / "lib64"]

    write_script(site / "bin" / "mpirun", '#!/bin/sh\necho "$@"')
    started = call(environment.bin / "lockstep-run", "-n", 3, "doctor", LOCKSTEP_MPI=site)
    assert "-x LOCKSTEP_MPI" in started and f"-n 3 {environment.engine}/bin/lockstep-run" in started
    assert started.endswith(f" {environment.bin}/lockstep doctor\n")


def test_a_conda_pytorch_is_found_in_its_environment():
    import torch

    found = json.loads(call(sys.executable, "-P", ROOT / "python" / "lockstep" / "pytorch.py"))
    assert found["build"].startswith(torch.__version__)
    assert found["cuda"] == (torch.version.cuda or "")
    assert not Path(found["prefix"], "lib", "libtorch.so").is_symlink()
    assert Path(found["prefix"], "include", "ATen", "ATen.h").is_file()


def test_conda_builds_for_the_cpu_and_for_cuda_are_told_apart(environment):
    (environment.engine / "pytorch.txt").write_text("2.10.0\n")
    environment.set_pytorch("2.10.0", cuda="12.9")
    assert "has 2.10.0+cuda12.9" in call(environment.bin / "lockstep", code=2)


def test_setup_refuses_what_it_cannot_build_for_before_it_installs_anything(environment, tmp_path):
    def refusal(*words):
        return call(ROOT / "launch" / "setup", *words, code=2, LOCKSTEP_ENVS=tmp_path / "envs")

    python = environment.bin / "python"
    assert "needs the path" in refusal("--python")
    assert "cannot run" in refusal("--python", environment.bin)
    assert "is not Python 3.11" in refusal("--python", "/bin/true")
    assert "no other argument" in refusal("cuda", "--python", python)
    environment.set_pytorch("2.9.1+cu128")
    assert f"2.10 or later, but {python} has 2.9.1+cu128" in refusal("--python", python)
    shutil.rmtree(environment.site / "torch")
    assert "has no PyTorch" in refusal(f"--python={python}")
    assert not (tmp_path / "envs").exists()


def test_the_kit_lists_stages_that_exist_and_refuses_others(tmp_path):
    run = ROOT / "packaging" / "kit" / "run"
    stages = call(run, "--list").split()
    assert stages[:2] == ["doctor", "tests-1"] and "compiled-flowavenet" in stages
    for stage in stages:
        kind, _, name = stage.partition("-")
        if kind not in ("doctor", "tests"):
            source = (ROOT / "bench" / "benchmarks" / f"{name.replace('-', '_')}.py").read_text()
            assert '"--device"' in source and (kind != "compiled" or '"--compile"' in source)
    assert "no stage 'test'" in call(run, "test", code=2, cwd=tmp_path)
    assert "cuda or cpu" in call(run, "--device", "gpu", code=2, cwd=tmp_path)
    assert not os.listdir(tmp_path)
