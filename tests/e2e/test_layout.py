"""Each folder of src/ includes only those before it in LOCKSTEP_FOLDERS, and tests/ mirrors it."""

import re

import pytest
from harness import ROOT

# A folder with no C++ tests of its own names a file of tests/e2e that covers it.
TESTED_END_TO_END = {
    "train": "test_train.py",
    "cli": "test_check.py",
    "python": "test_python_training.py",
}
# These folders of tests/ mirror nothing in src/.
OTHER_TEST_FOLDERS = {"e2e", "fixtures", "fuzz", "golden", "standin", "support"}

SOURCE_SUFFIXES = {".h", ".cpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def listed_folders(root):
    text = (root / "CMakeLists.txt").read_text()
    return re.search(r"set\(LOCKSTEP_FOLDERS\s([^)]*)\)", text)[1].split()


def sources(folder):
    return sorted(file for file in folder.rglob("*") if file.suffix in SOURCE_SUFFIXES)


def folders_with_sources(parent):
    return {folder.name for folder in parent.iterdir() if folder.is_dir() and sources(folder)}


def unlisted_folders(root):
    return sorted(folders_with_sources(root / "src") - set(listed_folders(root)))


def backward_includes(root):
    order, src = listed_folders(root), (root / "src").resolve()
    found = []
    for index, folder in enumerate(order):
        for file in sources(src / folder):
            for header in INCLUDE.findall(file.read_text()):
                # The compiler looks beside the file first, and then in src/.
                beside = (file.parent / header).resolve()
                target = beside if beside.is_file() else src / header
                if any(target.is_relative_to(src / later) for later in order[index + 1 :]):
                    found.append(f"{file.relative_to(src)} includes {header}")
    return found


def untested_folders(root):
    def is_tested(folder):
        cover = TESTED_END_TO_END.get(folder)
        has_own = any((root / "tests" / folder).glob("*_test.cpp"))
        return has_own or (cover is not None and (root / "tests" / "e2e" / cover).is_file())

    return [folder for folder in listed_folders(root) if not is_tested(folder)]


def stray_test_folders(root):
    known = {*listed_folders(root), *OTHER_TEST_FOLDERS}
    return sorted(folders_with_sources(root / "tests") - known)


CHECKS = [unlisted_folders, backward_includes, untested_folders, stray_test_folders]


@pytest.mark.parametrize("check", CHECKS)
def test_the_layout_holds(check):
    assert check(ROOT) == []


def test_the_quick_tier_names_tests_that_exist():
    folder = ROOT / "tests" / "e2e"
    lines = (folder / "quick.txt").read_text().splitlines()
    for line in (line for line in lines if line and not line.startswith("#")):
        file, _, test = line.partition("::")
        assert (f"def {test}(" if test else "def test_") in (folder / file).read_text(), line


SOUND_TREE = {
    "CMakeLists.txt": "set(LOCKSTEP_FOLDERS low\n  high)",
    "src/low/a.h": "#include <vector>",
    "src/high/b.h": '#include "low/a.h"',
    "tests/low/a_test.cpp": "",
    "tests/high/b_test.cpp": "",
}


@pytest.mark.parametrize(
    ("file", "text", "finding"),
    [
        ("src/low/deep/c.cu", '#include "high/b.h"', "low/deep/c.cu includes high/b.h"),
        ("src/low/c.cpp", "#  include <high/b.h>", "low/c.cpp includes high/b.h"),
        ("src/low/c.cpp", '#include "../high/b.h"', "low/c.cpp includes ../high/b.h"),
        ("src/unlisted/c.cpp", "", "unlisted"),
        ("tests/stray/c_test.cpp", "", "stray"),
        ("CMakeLists.txt", "set(LOCKSTEP_FOLDERS low high untested)", "untested"),
    ],
)
def test_a_broken_layout_is_found(tmp_path, file, text, finding):
    def findings_with(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return [found for check in CHECKS for found in check(tmp_path)]

    assert findings_with(SOUND_TREE) == []
    assert findings_with({file: text}) == [finding]
