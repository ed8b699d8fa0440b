"""pip installs python/ from a wheel and from a git URL, with no network.

The repository's root gives the wheel with the trainer: see test_wheel.py and `.ci/wheel`.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT

PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]


def call(*words, cwd, **env):
    result = subprocess.run(
        list(map(str, words)), cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's Python files, committed; the tree itself need not be."""
    folder = tmp_path_factory.mktemp("repository")
    litter = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT / "python", folder / "python", ignore=litter)
    shutil.copy(ROOT / "pyproject.toml", folder)  # It builds the trainer, and must not be taken.
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        call(*git, *words, cwd=folder)
    return folder


def modules(package):
    return {file.relative_to(package) for file in package.rglob("*.py")}


@pytest.mark.parametrize("source", ["wheel", "#subdirectory=python"])
def test_pip_installs_the_whole_package_and_its_command(repository, tmp_path, source):
    if source == "wheel":
        call(*PIP, "wheel", *OFFLINE, repository / "python", cwd=tmp_path)
        (wanted,) = tmp_path.glob("lockstep-*-py3-none-any.whl")
    else:
        wanted = f"git+{repository.as_uri()}{source}"
    site = tmp_path / "site"
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, wanted, cwd=tmp_path)

    version = re.search(r"project\(lockstep VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[
        1
    ]
    assert set(os.listdir(site)) == {"bin", "lockstep", f"lockstep-{version}.dist-info"}
    assert modules(site / "lockstep") == modules(ROOT / "python" / "lockstep")
    assert (site / "lockstep" / "py.typed").exists()
    assert os.listdir(site / "bin") == ["lockstep-py"]
    there = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert call(site / "bin" / "lockstep-py", "--version", **there) == f"{version}\n"
    # -S hides PyTorch, which the help must not wait for.
    assert "--key" in call(sys.executable, "-S", "-m", "lockstep", "convert", "--help", **there)
