"""A recipe and its lists are UTF-8 unless a byte-order mark says otherwise; nothing is guessed."""

import numpy as np
import pytest
from harness import lockstep

RECIPE = """run = { steps = 1, batch = 1, micro_batch = 1 }
data.x = { store = "données", exclude = "left-out.txt" }
[[phases]]
name = "p"
losses = [{ type = "direct", key = "x", weight = 0 }]
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("café", "thé"):
        np.save(tmp_path / "in" / name, np.ones(2, "f4"))
    lockstep("pack", "arrays", "in", "données", cwd=tmp_path)
    return tmp_path


def check(folder, recipe_encoding, list_encoding, code):
    (folder / "recipe.toml").write_text(RECIPE, recipe_encoding, newline="\r\n")
    (folder / "left-out.txt").write_text("thé.npy\n", list_encoding, newline="\r\n")
    return lockstep("check", "recipe.toml", cwd=folder, code=code).stderr


def test_a_byte_order_mark_is_followed(folder):
    check(folder, "utf-16", "utf-8-sig", 0)
    check(folder, "utf-8-sig", "utf-16", 0)


def test_other_encodings_are_refused_at_their_line(folder):
    assert "recipe.toml:2: the file's encoding is not UTF-8" in check(folder, "cp1252", "utf-8", 2)
    assert "left-out.txt:1: the file's encoding is not UTF-8" in check(folder, "utf-8", "cp1252", 2)
