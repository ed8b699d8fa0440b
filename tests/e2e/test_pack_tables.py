"""However a table of labels is spelt, it gives the clean store or a refusal that names why."""

import csv
import io
import os
import random
import re
import subprocess

import numpy as np
import pytest
from harness import command
from packing import Store, pack, png_bytes, refusal, write_files

PICTURE = png_bytes(1, 1, 8, 0, [b"\x80"])
COUNT = 14
WORDS = ["cat", "Bär", "coat, long", 'the "other" one', "a;b"]
SENTENCES = ['"Opened here', "plain", 'closed here"', "one, two", '"Whole"', "", 'a 7" disc', "3"]


def pictures(folder, count=COUNT):
    return write_files(folder, {f"{number}.png": PICTURE for number in range(count)})


def named_labels(store):
    names = store.manifest["label_names"]
    return {item: names[label] if names else label for item, label in store.labels.items()}


class Spelling:
    """One table of (name, label) rows, saved in a way drawn at random."""

    def __init__(self, draw, rows, for_array):
        self.draw, self.options = draw, []
        self.causes = []  # The refusals that this spelling may earn.
        rows = draw.sample(rows, len(rows))
        table = self.add_columns([list(row) for row in rows], for_array)
        self.text = self.join(table)
        encoding = draw.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
        self.data = self.text.encode(encoding)
        if encoding == "cp1252" and draw.random() < 0.7:
            self.options += ["--encoding", "windows-1252"]
        elif encoding == "cp1252" and not self.text.isascii():
            self.causes.append("--encoding")

    def add_columns(self, rows, for_array):
        draw = self.draw
        title = draw.choice(["name", "filename", "id", "Datei"])
        header = [title, draw.choice(["label", "class"])]
        if not for_array:
            form = draw.choice(["{}.png", "{}.png", "{}", "./{}.png", "C:\\data\\{}.png"])
            rows = [[form.format(name.removesuffix(".png")), label] for name, label in rows]
        table = [header, *rows]
        are_numbers = rows[0][0].isdigit()
        if draw.random() < 0.3:
            table = [row[::-1] for row in table]
        has_sentences = draw.random() < 0.4
        if has_sentences:
            place = draw.randrange(3)
            for number, row in enumerate(table):
                row.insert(place, draw.choice(SENTENCES) if number else "sentence")
        index = draw.choice([None, None, "", "Unnamed: 0", "index"])
        if index is not None:
            start = draw.randrange(2)
            table = [[str(start + n - 1) if n else index, *row] for n, row in enumerate(table)]
            if for_array and title in ("id", "Datei"):
                self.causes.append("two columns could hold the names")
        if draw.random() < 0.8:
            case = draw.choice([str, str.upper, str.title])
            return [[cell if cell == index else case(cell) for cell in table[0]], *table[1:]]
        if has_sentences:
            self.causes.append("several columns could hold the labels")
        if are_numbers and index is not None:
            self.causes.append("two columns could hold the names")
        return table[1:]

    def join(self, table):
        draw = self.draw
        separator = draw.choice(",,;\t|")
        is_plain = separator in "\t|" and draw.random() < 0.6
        quoting = draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        lines = []
        for row in table:
            line = io.StringIO()
            csv.writer(line, delimiter=separator, quoting=quoting, lineterminator="").writerow(row)
            lines.append(separator.join(row) if is_plain else line.getvalue())
        padding = separator * (len(table[0]) - 1)
        for _ in range(draw.choice([0, 0, 1, 3])):
            lines.insert(draw.randrange(len(lines) + 1), draw.choice(["", padding]))
        title = draw.choice([None, None, "Pets", "Pets of 2024" + padding, "3", "# by hand"])
        end = draw.choice(["\n", "\r\n", "\r"])
        return end.join([title, *lines] if title else lines) + draw.choice(["", end])


@pytest.mark.parametrize("for_array", [False, True], ids=["files", "rows"])
@pytest.mark.parametrize("labels", [WORDS, ["0", "1", "2", "7"]], ids=["words", "numbers"])
def test_one_table_in_many_spellings(tmp_path, for_array, labels):
    np.save(tmp_path / "x.npy", np.arange(COUNT * 2.0).reshape(COUNT, 2))
    source = ("arrays", tmp_path / "x.npy") if for_array else ("images", pictures(tmp_path / "in"))
    names = [str(n) if for_array else f"{n}.png" for n in range(COUNT)]
    rows = [(name, labels[n % len(labels)]) for n, name in enumerate(names)]
    table = tmp_path / "labels.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("name", "label"), *rows])
    clean = pack(*source, tmp_path / "clean", "--labels", table)
    assert {name: str(label) for name, label in named_labels(clean).items()} == dict(rows)

    spellings, accepted = int(os.environ.get("LOCKSTEP_TEST_SPELLINGS", "20")), 0
    for seed in range(spellings):
        spelling = Spelling(random.Random(f"{seed} {for_array} {labels}"), rows, for_array)
        table.write_bytes(spelling.data)
        store = tmp_path / str(seed)
        words = command("pack", *source, store, "--labels", table, *spelling.options)
        done = subprocess.run(words, capture_output=True, text=True)
        report = f"seed {seed}:\n{spelling.text!r}\n{done.stderr}"
        if done.returncode == 0:
            assert Store(store).files() == clean.files(), report
            accepted += 1
        else:
            assert done.returncode == 2, report
            assert any(cause in done.stderr for cause in spelling.causes), report
    assert accepted >= spellings / 2


class Packing:
    def __init__(self, folder):
        self.folder, self.stores = folder, 0

    def words(self, cells, *options):
        """For a table that gives the pictures these labels."""
        self.stores += 1
        source = pictures(self.folder / f"in{self.stores}", len(cells))
        table = self.folder / "labels.csv"
        rows = "".join(f'{n}.png,"{cell}"\n' for n, cell in enumerate(cells))
        table.write_text("name,label\n" + rows, encoding="utf-8")
        return ("images", source, self.folder / str(self.stores), "--labels", table, *options)

    def labels(self, cells, *options):
        found = named_labels(pack(*self.words(cells, *options)))
        return [found.get(f"{n}.png") for n in range(len(cells))]


@pytest.mark.parametrize(
    ("cells", "places"),
    [
        (["a", "A", "b"], {2, 3}),
        (["Ärmel", "hat", "ärmel"], {2, 4}),
        (["sea lion", "sea_lion"], {2, 3}),
        (["2", "10", "unknown"], {3, 4}),
        (["EU", "NA"], {3}),
        (["none", "mild"], {2}),
        (["-1", "1"], {2}),
    ],
)
def test_doubtful_labels_are_refused_unless_they_are_meant(tmp_path, cells, places):
    packing = Packing(tmp_path)
    text = refusal(*packing.words(cells))
    assert {int(line) for line in re.findall(r"labels\.csv:(\d+)", text)} == places
    assert "--verbatim-labels" in text
    assert packing.labels(cells, "--verbatim-labels") == cells


def test_missing_labels_make_no_class(tmp_path):
    packing = Packing(tmp_path)
    store = pack(*packing.words(["cat", "", "#N/A", "n/a"]))
    assert store.manifest["label_names"] == ["cat"]
    store.assert_rejected({"1.png": "gives it none", "2.png": "'#N/A'", "3.png": "'n/a'"})
    assert packing.labels(["2", "unknown", "NA"], "--missing-label", "unknown") == [2, None, None]
    assert packing.labels(["cat", ""], "--empty-label", "none") == ["cat", "none"]
    assert packing.labels(["B", "B-", "1-2a", "12a"]) == ["B", "B-", "1-2a", "12a"]


def test_separators_of_thousands(tmp_path):
    packing = Packing(tmp_path)
    cells = ["1 000", "1'001", "1\u202f002", "1,003.0", "1.000.004", "5,0"]
    assert packing.labels(cells) == [1000, 1001, 1002, 1003, 1000004, 5]
    assert "may be 1 or 1000" in refusal(*packing.words(["2", "1.000"]))
    assert "may be 1.234 or 1234" in refusal(*packing.words(["2", "1,234"]))


def test_class_folders_that_differ_in_case(tmp_path):
    source = write_files(tmp_path / "in", {"a/1.png": PICTURE, "A/2.png": PICTURE})
    words = ("images", source, tmp_path / "store", "--labels", "folders")
    assert "letter case" in refusal(*words)
    assert pack(*words, "--verbatim-labels").manifest["label_names"] == ["A", "a"]


def test_a_label_array_needs_one_order_of_the_files(tmp_path):
    source, listed = pictures(tmp_path / "in", 11), tmp_path / "list.txt"
    np.save(tmp_path / "y.npy", np.arange(11))
    listed.write_text("".join(f"{number}.png\n" for number in reversed(range(11))))
    labels = ("--labels", tmp_path / "y.npy")
    assert "10.png comes before 2.png" in refusal("images", source, tmp_path / "store", *labels)
    for order, expected in {"names": 2, "numbers": 10, "list": 0}.items():
        options = (*labels, "--label-order", order, "--files", listed)
        assert pack("images", source, tmp_path / order, *options).labels["10.png"] == expected

    listed.write_text("1.png\n0.png\n")
    np.save(tmp_path / "y.npy", [5, 6])
    assert "--files" in refusal("images", source, tmp_path / "store", *labels, "--files", listed)


@pytest.mark.parametrize(
    "option", ["--encoding=latin1", "--name-key=1", "--empty-label=x", "--label-order=names"]
)
def test_an_option_without_effect_is_refused(tmp_path, option):
    text = refusal("images", pictures(tmp_path / "in", 1), tmp_path / "store", option)
    assert f"{option.split('=')[0]} needs" in text
