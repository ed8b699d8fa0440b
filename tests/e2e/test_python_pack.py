"""lockstep.pack makes the stores that the command makes, from any Python data set."""

import io
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import lockstep
import numpy as np
import pytest
import soundfile
import torch
from harness import LAUNCHER
from harness import lockstep as run_command
from packing import Store, write_clips
from packing import pack as pack_folder
from PIL import Image


def pack(data, store, kind="audio", **options):
    lockstep.pack(data, store, kind, **options)
    assert {path.name for path in store.glob(".*")} == {".sources"}
    return Store(store)


def refusal(data, store, kind="audio", **options):
    with pytest.raises(lockstep.InputError) as caught:
        lockstep.pack(data, store, kind, **options)
    return str(caught.value)


def wave(seed, shape=400):
    return np.random.default_rng(seed).integers(-9000, 9000, shape, dtype=np.int16)


def pixels(seed, shape=(6, 8, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def clips(count, **more):
    return [{"audio": wave(i), "sample_rate": 8000, **more} for i in range(count)]


def labelled(labels):
    return [{"array": [i], "label": label} for i, label in enumerate(labels)]


def shown(item):
    return np.asarray(Image.open(io.BytesIO(item.data)).convert("RGB"))


def encoded(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.mark.parametrize("form", ["path", "bytes", "array"])
def test_audio_gives_the_store_that_the_command_gives(tmp_path, store, form):
    for word in ("yes", "no"):
        write_clips(tmp_path / "clips" / word, 5)
    expected = pack_folder(
        "audio", tmp_path / "clips", tmp_path / "command", "--labels=folders", "--sample-rate=6000"
    )

    def items():
        for path in sorted((tmp_path / "clips").glob("*/*.wav")):
            media = {
                "path": {"audio": path},
                "bytes": {"audio": path.read_bytes()},
                "array": {"audio": soundfile.read(path)[0], "sample_rate": 8000},
            }[form]
            yield {**media, "name": path.relative_to(tmp_path / "clips"), "label": path.parent.name}

    result = lockstep.pack(items(), store, sample_rate=6000, shard_size=3)
    assert (result.items, result.label_names, result.sample_rate) == (10, ["no", "yes"], 6000)
    made = Store(store)
    assert made.items == expected.items
    assert len(made.manifest["shards"]) == 4
    for key in ("identity", "options", "tallies"):
        assert made.manifest[key] == expected.manifest[key]
    run_command("inspect", store, "--verify")


def test_pictures_give_the_store_that_the_command_gives(tmp_path, store):
    (tmp_path / "art").mkdir()
    for i, suffix in enumerate(["jpg", "png", "webp"]):
        Image.fromarray(pixels(i, (20, 30, 3))).save(tmp_path / "art" / f"{i}.{suffix}")
    expected = pack_folder(
        "images", tmp_path / "art", tmp_path / "command", "--short-side=10", "--quality=80"
    )
    items = [{"image": path, "name": path.name} for path in sorted((tmp_path / "art").iterdir())]
    made = pack(items, store, "images", short_side=10, quality=80)
    assert made.manifest["identity"] == expected.manifest["identity"]


def test_rows_give_the_store_that_the_command_gives(tmp_path, store):
    rows, labels = pixels(0, (12, 5, 5)), np.arange(12) % 3
    np.save(tmp_path / "x.npy", rows)
    np.save(tmp_path / "y.npy", labels)
    expected = pack_folder(
        "arrays", tmp_path / "x.npy", tmp_path / "command", "--labels", tmp_path / "y.npy"
    )
    items = ({"array": x, "label": y} for x, y in zip(rows, torch.tensor(labels), strict=True))
    assert pack(items, store, "arrays").manifest["identity"] == expected.manifest["identity"]


def test_every_form_of_audio_keeps_its_samples(tmp_path, store):
    samples = wave(0)
    floats = samples / np.float32(32768)
    flac = encoded(lambda file: soundfile.write(file, samples, 8000, format="FLAC"))
    (tmp_path / "a.flac").write_bytes(flac)
    stereo = np.stack([samples + 2, samples - 2])
    decoded = SimpleNamespace(data=torch.tensor(floats)[None], sample_rate=8000)
    arrays = [samples, samples.astype(">i2"), floats, floats.tolist(), floats[:, None], stereo]
    arrays += [stereo.T, torch.tensor(floats, requires_grad=True)[None]]
    others = [
        {"array": floats.astype(float), "sampling_rate": 8000, "path": "gone.wav"},
        {"bytes": flac, "path": "gone.flac"},
        {"bytes": None, "path": str(tmp_path / "a.flac")},
        SimpleNamespace(get_all_samples=lambda: decoded),
    ]
    items = [{"audio": array, "sample_rate": np.int64(8000)} for array in arrays]
    made = pack(items + [{"audio": media} for media in others], store)
    assert list(made.items) == [str(i) for i in range(12)]
    for item in made.items.values():
        np.testing.assert_array_equal(item.array, samples[None])
    assert made.manifest["tallies"]["downmixed"] == 2


def test_every_form_of_picture_keeps_its_pixels(store):
    rgb = pixels(0)
    turned = Image.fromarray(np.rot90(rgb))
    exif = Image.Exif()
    exif[0x0112] = 6
    png = encoded(lambda file: turned.save(file, "PNG", exif=exif))
    opaque = np.dstack([rgb, np.full((6, 8), 255, np.uint8)])
    forms = [rgb, torch.tensor(rgb).permute(2, 0, 1), opaque, Image.fromarray(rgb)]
    forms += [Image.open(io.BytesIO(png)), Image.fromarray(rgb).convert("CMYK")]
    grey = [rgb[..., 0], rgb[None, ..., 0], Image.fromarray(rgb[..., 0] * np.uint16(257))]
    made = list(pack([{"image": form} for form in forms + grey], store, "images").items.values())
    assert [item.shape for item in made] == [(3, 6, 8)] * 9
    for item in made[:6]:
        np.testing.assert_array_equal(shown(item), rgb)
    for item in made[6:8]:
        np.testing.assert_array_equal(shown(item), rgb[..., [0, 0, 0]])
    np.testing.assert_array_equal(Image.open(io.BytesIO(made[8].data)), grey[2])


@pytest.mark.parametrize("ends", [(0, 1), (-1, 1), (0, 255)])
def test_a_stated_range_and_layout_are_followed(store, ends):
    rgb = pixels(0, (3, 8, 3))
    scaled = torch.tensor(rgb / 255 * (ends[1] - ends[0]) + ends[0]).float().permute(2, 0, 1)
    made = pack([{"image": scaled}], store, "images", pixel_range=ends, layout="channels_first")
    np.testing.assert_array_equal(shown(made.items["0"]), rgb)


def test_arrays_keep_their_type_shape_and_values(tmp_path, store):
    table = np.arange(6).reshape(2, 3)
    arrays = [table.astype(code) for code in ("?", "u1", ">i4", "u8", "f2", "f8")]
    arrays += [table.T, np.float32(2.5), np.full(3, 10, np.uint8)]
    np.savez(tmp_path / "a.npz", x=table, y=table + 1)
    files = [tmp_path / "a.npz", (tmp_path / "a.npz").read_bytes()]
    forms = [*arrays, *files, torch.tensor([1.5], dtype=torch.bfloat16)]
    made = pack([{"array": form} for form in forms], store, "arrays", key="y")
    expected = [*arrays, table + 1, table + 1, np.float32([1.5])]
    for item, array in zip(made.items.values(), expected, strict=True):
        assert (item.encoding, item.shape) == (array.dtype.name, array.shape)
        np.testing.assert_array_equal(item.array, array)


class Indexed(torch.utils.data.Dataset):
    """It never raises IndexError, so only its length says where it ends."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"array": np.full(2, index)}


class Streamed(torch.utils.data.IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        return (Indexed()[index] for index in range(5))


@pytest.mark.parametrize(
    "data", [Indexed(), Streamed(), torch.utils.data.DataLoader(Indexed(), batch_size=None)]
)
def test_torch_data_sets_are_read_in_order(store, data):
    made = pack(data, store, "arrays")
    assert [item.array.tolist() for item in made.items.values()] == [[i, i] for i in range(5)]


def test_a_generator_may_reuse_its_buffer_and_its_file(tmp_path, store):
    def items():
        buffer = np.empty((6, 8), np.uint8)
        for i in range(40):
            buffer[:] = i
            Image.fromarray(buffer).save(tmp_path / "one.png")
            yield {"image": tmp_path / "one.png" if i % 5 == 4 else buffer}
            (tmp_path / "one.png").unlink()

    made = pack(items(), store, "images", threads=2)
    assert [np.unique(shown(item)).tolist() for item in made.items.values()] == [
        [i] for i in range(40)
    ]


def test_names_and_paths_need_not_be_utf8(tmp_path, store):
    path = tmp_path / os.fsdecode(b"caf\xe9.npy")
    np.save(path, [1])
    items = [{"array": path, "name": path.name, "label": "thé"}]
    made = pack(items, store, "arrays")
    assert made.labels == {path.name: 0} and made.manifest["label_names"] == ["thé"]


def test_bad_items_are_rejected_by_name(tmp_path, store):
    bad = {
        "gone": ({"audio": tmp_path / "gone.wav"}, f"No such file or directory ({tmp_path}/gone"),
        "text": ({"audio": b"not audio at all"}, "unsupported"),
        "void": ({"audio": b""}, "empty"),
        "none": ({"audio": None}, "is None"),
        "short": ({"audio": np.zeros(0), "sample_rate": 8000}, "empty"),
        "nan": ({"audio": [0, np.nan], "sample_rate": 8000}, "not finite: sample 1"),
        "loud": ({"audio": wave(0).astype(float), "sample_rate": 8000}, "out of range"),
        "long": ({"audio": wave(0, 9000), "sample_rate": 8000}, "too large"),
    }
    items = clips(2) + [{**item, "name": name} for name, (item, _) in bad.items()]
    text = refusal(items, store, max_rejects=3, max_item_size="10kB")
    assert "8 of the 10 items" in text and "max_rejects=8 " in text
    assert not (store / "manifest.json").exists()
    result = lockstep.pack(items, store, max_rejects=8, max_item_size=10_000)
    assert result.items == 2 and result.rejected == Store(store).rejected
    Store(store).assert_rejected({name: reason for name, (_, reason) in bad.items()})


def test_damaged_pictures_and_arrays_are_rejects(tmp_path):
    jpeg = encoded(lambda file: Image.fromarray(pixels(0, (64, 64, 3))).save(file, "JPEG"))
    forms = [jpeg, jpeg[:-900], Image.open(io.BytesIO(jpeg[:-900])), np.full((5, 5), np.nan)]
    made = pack([{"image": form} for form in forms], tmp_path / "a", "images", pixel_range=(0, 1))
    made.assert_rejected({"1": "truncated", "2": "truncated", "3": "not finite"})
    assert made.items["0"].data == jpeg
    made = pack([{"array": form} for form in ([1], [np.inf], b"text")], tmp_path / "b", "arrays")
    made.assert_rejected({"1": "not finite", "2": "no NPY"})


@pytest.mark.parametrize(
    ("kind", "item", "options", "cause"),
    [
        ("audio", {"audio": wave(0)}, {"sample_rate": 8000}, "needs the key 'sample_rate'"),
        ("audio", {"audio": b"RIFF", "sample_rate": 8000}, {}, "states its own rate"),
        ("audio", {"audio": wave(0), "sample_rate": 0.5}, {}, "whole number"),
        ("audio", {"audio": wave(0).astype("i4"), "sample_rate": 8000}, {}, "int32"),
        ("audio", {"audio": wave(0, (2, 8)), "sample_rate": 8000}, {}, "first or last"),
        ("audio", {"audio": wave(0, (80, 90)), "sample_rate": 8000}, {}, "not that of one item"),
        ("audio", {"audio": {"array": [0.5], "sampling_rate": 1}, "sample_rate": 2}, {}, "says 1"),
        ("audio", {"audio": {"array": [0.5]}}, {}, "'sampling_rate'"),
        ("audio", {"image": pixels(0)}, {}, "needs the key 'audio'"),
        ("images", {"image": pixels(0) / 255}, {}, "give pixel_range"),
        ("images", {"image": pixels(0) / 1}, {"pixel_range": (0, 1)}, "beyond pixel_range"),
        ("images", {"image": pixels(0, (3, 8, 3))}, {}, "first or last"),
        ("images", {"image": pixels(0)}, {"layout": "channels_first"}, "not that of one item"),
        ("images", {"image": pixels(0, (1, 3, 8, 8))}, {}, "two or three axes"),
        ("images", {"image": Image.new("F", (4, 4))}, {}, "mode F"),
        ("arrays", {"array": [1], "blob": b"hi"}, {}, "ignore=['blob']"),
        ("masks", {"mask": np.full((2, 2), -100)}, {}, "from 0 to 65535"),
        ("masks", {"mask": pixels(0)}, {}, "a class for each pixel"),
        ("arrays", {"array": [1], "label": [1, 2]}, {}, "one whole number or one word"),
        ("arrays", {"array": [1], "label": 0.5}, {}, "one whole number or one word"),
        ("arrays", {"array": [1j]}, {}, "complex128"),
        ("arrays", {"array": [[1], [1, 2]]}, {}, "is no array"),
        ("arrays", {"array": np.ma.masked_equal([1, 2], 2)}, {}, "masked"),
    ],
)
def test_doubt_is_refused_with_the_item_and_the_cause(store, kind, item, options, cause):
    text = refusal([{**item, "name": "odd"}], store, kind, **options)
    assert text.startswith("item 0 (odd): ") and cause in text
    assert not store.exists()


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ([], {}, "the data set is empty"),
        ("clips/", {}, "data is a path"),
        ({"train": [], "test": []}, {}, "choose one"),
        (7, {}, "must be iterable"),
        ([(wave(0), 1)], {}, "item 0: it is of type tuple"),
        (clips(2, name="a"), {}, "items 0 and 1 are both named 'a'"),
        (clips(1, name=""), {}, "item 0: a name is"),
        ([{"audio": None}], {}, "no items: all the audio in the data set had to be rejected"),
        (
            clips(1) + clips(1, sample_rate=9000),
            {},
            "with sample_rate\n  8000 Hz: 1 item, such as 0",
        ),
        (clips(1), {"kind": "video"}, "kind must be"),
        (clips(1), {"short_side": 9}, "short_side does not apply"),
        (clips(1), {"sample_rate": 5}, "sample_rate must be from 100"),
        (clips(1), {"shard_size": "big"}, "shard_size must be"),
        (clips(1), {"layout": "CHW"}, "layout must be"),
        (clips(1), {"missing_labels": [-1]}, "no item of the data set has one"),
    ],
)
def test_a_wrong_data_set_or_argument_is_refused(store, data, options, cause):
    assert cause in refusal(data, store, **options)
    assert not (store / "manifest.json").exists() and not (store / ".lockstep-spool").exists()


def test_ignored_keys_are_left_out(store):
    made = pack(clips(2, text="hi", speaker=3), store, ignore=["speaker"])
    assert [item.fields for item in made.items.values()] == [{"text": "hi"}] * 2


def test_further_keys_are_kept_as_fields(store):
    rows = [
        {"text": 'é "a"\n', "tags": ["x", "é"], "score": np.float32(0.1), "box": torch.arange(2)},
        {"score": float("nan"), "good": np.True_, "text": None},
    ]
    made = pack([{"array": [i], **row} for i, row in enumerate(rows)], store, "arrays")
    assert made.manifest["fields"] == ["text", "tags", "score", "box", "good"]
    assert [list(item.fields.values()) for item in made.items.values()] == [
        ['é "a"\n', '["x", "é"]', "0.1", "[0, 1]", ""],
        ["", "", "", "", "true"],
    ]


def test_masks_and_channels_are_kept(tmp_path):
    classes = np.array([[0, 3], [255, 700]])
    palette = Image.fromarray(np.uint8(classes))
    palette.putpalette(pixels(0, 768).tobytes())
    forms = [torch.from_numpy(classes)[None], Image.fromarray(np.int32(classes)), palette]
    lockstep.pack([{"mask": form} for form in forms], tmp_path / "masks", "masks")
    tallies = Store(tmp_path / "masks").manifest["tallies"]
    assert (tallies["class 255"], tallies["class 700"], tallies["class 188"]) == (3, 2, 1)
    stereo = {"audio": wave(0, (2, 400)), "sample_rate": 8000}
    assert pack([stereo], tmp_path / "stereo", channels=2).items["0"].shape == (2, 400)


def test_items_without_names_are_appended_once(store):
    pack(labelled(["b", "a"]), store, "arrays")
    more = [{"array": [7], "label": "c"}, {"array": [8], "label": "a"}]
    for data in (more, more, labelled(["b", "a"])):
        result = lockstep.pack(data, store, "arrays", append=True)
        assert (result.items, result.label_names) == (4, ["a", "b", "c"])
    assert list(Store(store).labels.values()) == [1, 0, 2, 0]


def test_paired_stores_without_names_stay_paired_as_they_grow(tmp_path):
    for chunk in range(3):
        for name, offset in (("x", 0), ("y", 100)):
            rows = [{"array": [offset + 2 * chunk + i]} for i in range(2)]
            lockstep.pack(rows, tmp_path / name, "arrays", append=chunk > 0)
    x, y = (Store(tmp_path / name).items for name in "xy")
    assert [y[name].array[0] - item.array[0] for name, item in x.items()] == [100] * 6


def test_equal_first_items_do_not_make_a_repeat_but_one_changed_item_does(store):
    chunks = [[0, 1], [0, 3], [0, 5], list(range(10, 40))]
    for number, chunk in enumerate(chunks):
        lockstep.pack([{"array": [n]} for n in chunk], store, "arrays", append=number > 0)
    assert [item.array[0] for item in Store(store).items.values()] == [*itertools.chain(*chunks)]
    with pytest.raises(lockstep.InputError, match="its content differs"):
        lockstep.pack([{"array": [n]} for n in (9, *range(11, 40))], store, "arrays", append=True)


def test_the_manuals_listing_packs_parquet(tmp_path, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    clip = (write_clips(tmp_path / "clips", 1, rate=16000) / "clip000.wav").read_bytes()
    (tmp_path / "data").mkdir()
    for part in range(2):
        row = {"audio": {"bytes": clip, "path": "a.wav"}, "text": f"t{part}", "id": f"u{part}"}
        parquet.write_table(
            pyarrow.Table.from_pylist([row]), tmp_path / f"data/train-{part}.parquet"
        )
    page = (Path(__file__).parents[2] / "docs/datasets.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.split("## Parquet")[1].split("```python")[1].split("```")[0], {})
    items = Store(tmp_path / "stores/speech").items
    assert {name: item.fields["text"] for name, item in items.items()} == {"u0": "t0", "u1": "t1"}
    assert np.array_equal(items["u1"].array[0], wave(0))


@pytest.mark.parametrize(
    ("labels", "options", "numbers", "names"),
    [
        ([7, np.int8(0), 2.0, True], {}, [7, 0, 2, 1], []),
        (["dog", "cat", None, float("nan")], {}, [1, 0], ["cat", "dog"]),
        (["dog", None], {"empty_label": "bird"}, [1, 0], ["bird", "dog"]),
        ([3, -1], {"missing_labels": [-1]}, [3], []),
        (["a", "A"], {"verbatim_labels": True}, [1, 0], ["A", "a"]),
    ],
)
def test_labels_follow_a_tables_rules(store, labels, options, numbers, names):
    made = pack(labelled(labels), store, "arrays", **options)
    assert (list(made.labels.values()), made.manifest["label_names"]) == (numbers, names)
    made.assert_rejected({str(i): "no label" for i in range(len(numbers), len(labels))})


@pytest.mark.parametrize(
    ("labels", "advice"),
    [([3, -1], "missing_labels=['-1'];"), (["Cat", "cat"], "verbatim_labels=True")],
)
def test_a_doubtful_label_is_refused_early_and_in_pythons_terms(store, labels, advice):
    items = iter(labelled(labels * 1000))
    text = refusal(items, store, "arrays")
    assert text.startswith("item 1: ") and advice in text and "--" not in text
    assert len(list(items)) == 1000


def shard_inodes(store):
    return [path.stat().st_ino for path in sorted(store.glob("shard-*.h5"))]


def test_a_finished_store_changes_only_with_overwrite(tmp_path, store):
    items = clips(6)
    before = pack(iter(items), store, shard_size=2).files()
    inodes = shard_inodes(store)
    assert pack(iter(items), store, shard_size=2).files() == before
    assert shard_inodes(store) == inodes

    # Only the samples differ: the name and the size are as they were.
    items[3] = {**items[3], "audio": wave(99)}
    text = refusal(iter(items), store, shard_size=2)
    assert "item 3 has changed" in text and "overwrite=True" in text
    assert Store(store).files() == before
    after = pack(iter(items), store, shard_size=2, overwrite=True)
    assert after.files() == pack(items, tmp_path / "fresh", shard_size=2).files()
    assert [a == b for a, b in zip(inodes, shard_inodes(store), strict=True)] == [True, False, True]


def test_an_unfinished_store_is_resumed_and_never_mixed(tmp_path, store):
    items = clips(6)
    pack(items, store, shard_size=2)
    inodes = shard_inodes(store)
    (store / "manifest.json").unlink()
    (store / "shard-00002.h5").unlink()
    items[2:4] = items[3], items[2]
    made = pack(items, store, shard_size=2)
    assert made.files() == pack(items, tmp_path / "fresh", shard_size=2).files()
    assert shard_inodes(store)[0] == inodes[0]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_data_sets_own_error_is_raised_and_spares_the_store(store, error):
    def items():
        yield from clips(2)
        raise error

    before = pack(clips(3), store).files()
    with pytest.raises(error) as caught:
        lockstep.pack(items(), store, overwrite=True)
    if error is ZeroDivisionError:
        assert caught.value.__notes__ == ["lockstep.pack was reading item 2"]
    assert Store(store).files() == before
    assert [path.name for path in store.glob(".*")] == [".sources"]


PRELUDE = """
import json, os, signal, sys
import numpy as np
import lockstep

rank = int(os.environ.get("PMIX_RANK", 0))

def item(i):
    return {"array": np.full(1 + i, i), "label": "abc"[i % 3]}
"""


def script(folder, text, ranks=None, code=0):
    (folder / "pack_it.py").write_text(PRELUDE + textwrap.dedent(text))
    start = (
        [sys.executable]
        if ranks is None
        else [LAUNCHER, "-n", str(ranks), "--program", sys.executable]
    )
    result = subprocess.run(
        [*start, "pack_it.py"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == code, f"exit {result.returncode}\n{result.stdout}{result.stderr}"
    return result


def test_a_killed_pack_leaves_nothing_in_the_way(tmp_path, store):
    text = """
        def items():
            yield item(0)
            os.kill(os.getpid(), signal.SIGKILL)
        lockstep.pack(items(), "store", "arrays")
    """
    script(tmp_path, text, code=-signal.SIGKILL)
    assert (store / ".lockstep-spool").exists()
    assert len(pack(clips(2), store).items) == 2


def test_ctrl_c_stops_the_making_of_shards(tmp_path, store):
    text = """
        import threading, time
        def press():
            while not os.path.exists("store/shard-00000.h5"):
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=press, daemon=True).start()
        try:
            lockstep.pack(({"array": [i]} for i in range(3000)), "store", "arrays", shard_size=1)
        except KeyboardInterrupt:
            sys.exit(42)
    """
    script(tmp_path, text, code=42)
    assert 0 < len(shard_inodes(store)) < 3000
    assert [path.name for path in store.glob(".*")] == [".sources"]


def test_memory_does_not_hold_the_items(tmp_path):
    text = """
        import re
        def peak_after(count, store):
            items = ({"array": np.full(1 << 20, i % 251, np.uint8)} for i in range(count))
            assert lockstep.pack(items, store, "arrays", threads=2).items == count
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
        small = peak_after(20, "small")
        print(peak_after(300, "large") - small)
    """
    assert float(script(tmp_path, text).stdout) < 40


def test_ranks_share_the_work_and_make_the_same_store(tmp_path):
    text = """
        read = []
        class Rows:
            def __len__(self):
                return 100
            def __getitem__(self, i):
                read.append(i)
                return item(i)
        indexed = lockstep.pack(Rows(), "indexed", "arrays", shard_size=7)
        streamed = lockstep.pack(map(item, range(100)), "streamed", "arrays", shard_size=7)
        with open(f"rank{rank}.json", "w") as file:
            json.dump([indexed.items, streamed.label_names, len(read)], file)
    """
    script(tmp_path, text, ranks=2)
    items = ({"array": np.full(1 + i, i), "label": "abc"[i % 3]} for i in range(100))
    alone = pack(items, tmp_path / "alone", "arrays", shard_size=7).files()
    assert Store(tmp_path / "indexed").files() == Store(tmp_path / "streamed").files() == alone
    assert not list(tmp_path.glob("*/.lockstep-spool"))
    for rank in (0, 1):
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == [
            100,
            list("abc"),
            50 + 16,
        ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("[item(i) for i in range(9)][:: 1 - 2 * rank]", "ranks 0 and 1 differ in item 0"),
        ("map(item, range(rank, 9, 2))", "ranks 0 and 1 differ in item 0"),
        ("[item(i) if i != 97 else {} for i in range(100)]", "item 97: it needs the key 'array'"),
        ("(item(i + 0 // (5 - i)) for i in range(9))", "ZeroDivisionError"),
        ("'clips/'", "data is a path"),
    ],
)
def test_a_fault_on_any_rank_is_reported_once(tmp_path, store, data, cause):
    result = script(tmp_path, f"lockstep.pack({data}, 'store', 'arrays')", ranks=2, code=2)
    assert result.stderr.count(cause) == result.stderr.count("error:") == 1, result.stderr
    assert not store.exists()
