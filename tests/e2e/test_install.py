"""An installed lockstep, after its prefix has moved. `.ci/install` has the slow checks."""

import re
import shutil
import tarfile
from pathlib import Path

import pytest
from harness import BINARY, ROOT, lockstep
from installing import BUILD, call, install_and_move, setting


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install_and_move(tmp_path_factory.mktemp("install"))


def files_below(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_the_main_job_runs(prefix):
    output = call(prefix / "share/lockstep/smoke-test", PATH=f"{prefix}/bin:/usr/bin:/bin")
    assert f"$ {prefix}/bin/lockstep-run -n 2" in output and "smoke-test: passed" in output


def test_nothing_leads_back_to_the_checkout(prefix):
    for name in files_below(prefix):
        if not name.startswith("bin/lockstep") and not name.endswith(".a"):
            assert f"{ROOT}/".encode() not in (prefix / name).read_bytes(), name
    assert str(BUILD) not in call("ldd", prefix / "bin/lockstep")
    # Exact mode tells builds apart by these bytes.
    assert (prefix / "bin/lockstep").read_bytes() == BINARY.read_bytes()

    own = prefix / "share/lockstep/configs/only-here.toml"
    own.touch()
    assert "only-here" in call(prefix / "bin/lockstep", "list", "recipes").split()
    own.unlink()


def test_the_manual_is_there_with_its_links(prefix):
    manual = prefix / "share/doc/lockstep"
    pages = re.findall(r"\]\((docs/[^)#]+)", (manual / "README.md").read_text())
    assert pages and all((manual / page).is_file() for page in pages)


def test_the_batch_scripts_find_the_installed_programs(prefix, tmp_path):
    scripts = prefix / "share/lockstep/slurm"
    show = {"LOCKSTEP_WRAPPER": "printf [%s]"}
    packing = call(scripts / "pack.sbatch", "audio", "a", "b", **show)
    assert packing.startswith(f"[{prefix}/bin/lockstep][pack]")

    # Slurm runs a copy, and squeue names the original.
    copy = shutil.copy(scripts / "train.sbatch", tmp_path / "slurm_script")
    (tmp_path / "squeue").write_text('#!/bin/sh\necho "$ORIGINAL hyper-mlp run"')
    (tmp_path / "squeue").chmod(0o755)
    job = {"SLURM_JOB_ID": 1, "SLURM_JOB_NUM_NODES": 1, "LOCKSTEP_LAUNCHER": "mpirun"}
    job |= {"ORIGINAL": scripts / "train.sbatch", "PATH": f"{tmp_path}:/usr/bin:/bin"}
    training = call(copy, "no-such-recipe", "run", code=2, cwd=tmp_path, **job)
    assert re.search("error: .*no-such-recipe", training) and "not requeued" in training


def test_the_archive_holds_the_same_and_prefers_the_libraries_beside_it(prefix, tmp_path):
    call(setting("CMAKE_CPACK_COMMAND"), "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (archive,) = tmp_path.glob("lockstep-*-linux-*.tar.gz")
    with tarfile.open(archive) as opened:
        opened.extractall(tmp_path, filter="data")
    unpacked = tmp_path / archive.name.removesuffix(".tar.gz")
    assert files_below(unpacked) == files_below(prefix)

    needs = (unpacked / "share/lockstep/environment.yml").read_text()
    assert "- libtorch=" in needs and "- openmpi=" in needs and "gxx" not in needs
    program = unpacked / "bin/lockstep"
    library = Path(re.search(r"=> (.*/libxxhash\.so\S*)", call("ldd", program))[1])
    shutil.copy(library, unpacked / "lib")
    assert f"=> {unpacked}/bin/../lib/{library.name}" in call("ldd", program)
    assert call(program, "--version") == lockstep("--version").stdout


def test_the_conda_recipe_follows_the_project():
    recipe = (ROOT / "packaging/conda/recipe.yaml").read_text()
    assert f"  version: {lockstep('--version').stdout.split()[1]}\n" in recipe
    elsewhere = {"gxx_linux-64", "gtest", "gmock", "rapidcheck", "python", "numpy"}
    for file in ("environment.yml", "environment-cuda.yml"):
        for name, version in re.findall(
            r"^  - ([\w-]+)=?([\d.]*\d)?", (ROOT / file).read_text(), re.M
        ):
            assert name in elsewhere or f" {name} {version}".strip() in recipe, name


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "flow chart.toml").touch()
    return tmp_path


BASH = """
source "$1"; shift
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
compopt() { echo FILES; }
$(complete -p "$1" | cut -d ' ' -f 3) "$1"
printf '%s\n' "${COMPREPLY[@]}"
"""


def offered_by_bash(prefix, folder, line):
    words = re.sub("=(.)", r"= \1", line.replace("=", " =")).split(" ")  # As bash splits.
    script = prefix / "share/bash-completion/completions" / words[0]
    return set(call("bash", "-uc", BASH, "bash", script, *words, cwd=folder).split("\n")) - {""}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("lockstep in", {"inspect", "infer"}),
        ("lockstep pack a", {"audio", "arrays"}),
        ("lockstep pack audio --sa", {"--sample-rate"}),
        ("lockstep pack images --sa", set()),
        ("lockstep pack audio ", {"FILES"}),
        ("lockstep list sc", {"schedules", "scalars"}),
        ("lockstep doctor --device c", {"cpu", "cuda"}),
        ("lockstep doctor --device=c", {"cpu", "cuda"}),
        ("lockstep train --stop-at ", set()),
        (
            "lockstep train --set a=b flow",
            {"flowavenet", "flowavenet-small", "flow chart.toml", "FILES"},
        ),
        ("lockstep train --run flow", {"FILES"}),
        ("lockstep infer run --input speech=fl", {"FILES"}),
        ("lockstep-run --hostf", {"--hostfile"}),
        ("lockstep-run -n 2 train --acc", {"--accept-changes"}),
    ],
)
def test_bash_completes(prefix, folder, line, expected):
    assert offered_by_bash(prefix, folder, line) == expected


def test_bash_offers_all_that_the_help_names(prefix, folder):
    def named(text):
        return set(re.findall(r"^ +(?:-h, +)?(--[\w-]+)", text, re.M))

    for command in ("pack arrays", "train"):
        options = named(lockstep(*command.split(), "--help").stdout)
        assert len(options) > 3
        assert offered_by_bash(prefix, folder, f"lockstep {command} --") == options
    options = named(call(prefix / "bin/lockstep-run", "--help")) | {"--help", "--version"}
    assert offered_by_bash(prefix, folder, "lockstep-run --") == options


@pytest.mark.skipif(not shutil.which("fish"), reason="needs fish")
def test_fish_completes(prefix, folder):
    def offered(line):
        script = prefix / "share/fish/vendor_completions.d/lockstep.fish"
        words = ("--no-config", "-c", "source $argv[1]; complete -C $argv[2]", script, line)
        output = call(shutil.which("fish"), *words, cwd=folder)
        return {row.split("\t")[0] for row in output.splitlines()}

    assert offered("lockstep pack a") == {"audio", "arrays"}
    assert offered("lockstep doctor --device c") == {"cpu", "cuda"}
    assert offered("lockstep-run -n 2 train --acc") == {"--accept-changes"}
    assert offered("lockstep train --run a flow") == {
        "flowavenet",
        "flowavenet-small",
        "flow chart.toml",
    }
