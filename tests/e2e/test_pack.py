"""Packing a folder as it really is: strays, labels, shared work, interruptions and changes."""

import gzip
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from harness import ROOT, command
from packing import Store, idx_bytes, pack, png_bytes, refusal, write_clips, write_files

PICTURE = png_bytes(1, 1, 8, 0, [b"\x80"])
SMALL_SHARDS = ("--shard-size", "3kB")


@pytest.fixture
def clips(tmp_path):
    return write_files(write_clips(tmp_path / "clips", 17), {"clip005-bad.wav": b"RIFF"})


def stamps(store):
    return {path.name: path.stat().st_mtime_ns for path in store.glob("shard-*")}


def sbatch(*args, index=None, **variables):
    if index is not None:  # As --array=2-6:2.
        array = {"ID": index, "MIN": 2, "MAX": 6, "STEP": 2, "COUNT": 3}
        variables = {f"SLURM_ARRAY_TASK_{key}": value for key, value in array.items()} | variables
    return subprocess.run(
        [ROOT / "slurm" / "pack.sbatch", *args],
        env=os.environ | {key: str(value) for key, value in variables.items()},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def test_a_folder_as_it_really_is(tmp_path):
    names = ["A.PNG", "deep/er/bär 猫.jpg", "no extension", "odd\n\x1b[0m.png", "latin\udce9.png"]
    strays = {".DS_Store": b"\0\0\0\1Bud1", "deep/._x.jpg": b"\0\5\x16\7", "notes.txt": b"hello"}
    source = write_files(tmp_path / "in", dict.fromkeys(names, PICTURE) | strays)
    write_files(tmp_path / "elsewhere", {"far.png": PICTURE})
    (source / "deep" / "loop").symlink_to(source)
    (source / "again").symlink_to("deep")
    (source / "out").symlink_to(tmp_path / "elsewhere")
    (source / "link.png").symlink_to("A.PNG")
    (source / "broken.png").symlink_to("nowhere")
    os.mkfifo(source / "pipe.png")
    store = pack("images", source, source / "store")
    assert sorted(store.items) == sorted([*names, "out/far.png", "link.png"])
    store.assert_rejected({"broken.png": "broken link"})
    assert store.manifest["tallies"]["stray files"] == 6
    assert pack("images", source, source / "store").manifest == store.manifest


def test_the_bytes_do_not_depend_on_the_workers_or_the_place(tmp_path, clips):
    alone = pack("audio", clips, tmp_path / "alone", *SMALL_SHARDS, "--threads", 1)
    assert len(alone.manifest["shards"]) == 5
    copy = shutil.copytree(clips, tmp_path / "copy", copy_function=shutil.copyfile)
    threads = pack("audio", copy, tmp_path / "threads", *SMALL_SHARDS, "--threads", 7)
    ranks = pack("audio", clips, tmp_path / "ranks", *SMALL_SHARDS, ranks=3)
    assert threads.files() == ranks.files() == alone.files()
    assert ranks.log.count("clip005-bad.wav") == 1

    for index in (6, 2, 4):
        assert not (tmp_path / "array" / "manifest.json").exists()
        result = sbatch("audio", clips, tmp_path / "array", *SMALL_SHARDS, index=index)
        assert result.returncode == 0, result.stderr
    assert Store(tmp_path / "array").files() == alone.files()

    one_shard = pack("audio", clips, tmp_path / "one", ranks=2)
    assert one_shard.manifest["identity"] == alone.manifest["identity"]


def test_the_batch_script_uses_the_site_file_and_refuses_gaps(tmp_path):
    (tmp_path / "site.sh").write_text("LOCKSTEP_WRAPPER='printf [%s]'\nLOCKSTEP_BINARY=ls")
    result = sbatch("audio", "a $b", "c", index=4, LOCKSTEP_SITE=tmp_path / "site.sh")
    assert result.stdout == "[ls][pack][audio][a $b][c][--task][1][--tasks][3]"
    result = sbatch("audio", "a", "c", index=4, SLURM_ARRAY_TASK_MAX=9)
    assert result.returncode == 2 and "gaps" in result.stderr


def test_a_killed_pack_makes_only_the_missing_shards(tmp_path):
    source, store = write_clips(tmp_path / "in", 100, length=20000), tmp_path / "store"
    options = ("--shard-size", 1, "--sample-rate", 11025, "--threads", 1)
    with subprocess.Popen(command("pack", "audio", source, store, *options)) as process:
        while process.poll() is None and not (store / "shard-00002.h5").exists():
            time.sleep(0.001)
        process.kill()
    before = stamps(store)
    assert len(before) >= 3
    (store / ".writing-0123").touch()
    resumed = pack("audio", source, store, *options)
    assert before.items() <= stamps(store).items()
    assert not list(store.glob(".writing-*"))
    assert resumed.files() == pack("audio", source, tmp_path / "fresh", *options).files()


def test_a_damaged_shard_is_made_again(tmp_path, clips):
    whole = pack("audio", clips, tmp_path / "store", *SMALL_SHARDS).files()
    os.truncate(tmp_path / "store" / "shard-00003.h5", 5000)
    again = pack("audio", clips, tmp_path / "store", *SMALL_SHARDS)
    assert "shard-00003.h5 is damaged" in again.log
    assert again.files() == whole


def test_a_changed_source_is_never_mixed_in(tmp_path, clips):
    store = tmp_path / "store"
    places = (clips, store, *SMALL_SHARDS)
    whole, before = pack("audio", *places).files(), stamps(store)
    assert "--sample-rate is new" in refusal("audio", *places, "--sample-rate", 8000)
    assert "--shard-size has changed" in refusal("audio", clips, store)
    clip = clips / "clip009.wav"
    clip.write_bytes(clip.read_bytes()[:-2] + b"\1\2")  # Of the same size.
    assert "clip009.wav has changed" in refusal("audio", *places)
    assert "job array" in refusal("audio", *places, "--overwrite", "--task=0", "--tasks=2")
    assert Store(store).files() == whole

    updated = pack("audio", *places, "--overwrite")
    assert len(before.items() - stamps(store).items()) == 1
    assert updated.files() == pack("audio", clips, tmp_path / "fresh", *SMALL_SHARDS).files()

    clip.rename(clips / "a.wav")
    assert "a.wav is new" in refusal("audio", *places)
    (clips / "a.wav").unlink()
    (store / "manifest.json").unlink()  # An unfinished store needs no flag.
    resumed = pack("audio", *places)
    assert "clip009.wav is gone" in resumed.log
    assert resumed.files() == pack("audio", clips, tmp_path / "fewer", *SMALL_SHARDS).files()


def test_too_many_rejects_cost_no_work(tmp_path, clips):
    store = tmp_path / "store"
    assert "clip005-bad.wav" in refusal("audio", clips, store, "--max-rejects", 0)
    write_files(clips, {f"empty{i}.wav": b"" for i in range(10)})
    assert "--max-rejects 11" in refusal("audio", clips, store)
    assert not (store / "manifest.json").exists()
    before = stamps(store)
    assert len(pack("audio", clips, store, "--max-rejects", 11).rejected) == 11
    assert stamps(store) == before


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read every file")
def test_a_closed_file_is_rejected_and_later_tried_again(tmp_path):
    source, store = write_clips(tmp_path / "in", 2), tmp_path / "store"
    (source / "clip001.wav").chmod(0)
    text = refusal("audio", source, store, "--max-rejects", 0)
    assert "clip001.wav: cannot read the file: Permission denied" in text
    (source / "clip001.wav").chmod(0o600)
    assert len(pack("audio", source, store, "--max-rejects", 0).items) == 2


def test_a_source_without_items_is_refused_and_leaves_nothing(tmp_path, clips):
    store = tmp_path / "store"
    (tmp_path / "empty").mkdir()
    assert "is empty" in refusal("audio", tmp_path / "empty", store, ranks=2)
    assert "No such file" in refusal("audio", tmp_path / "missing", store)
    assert "did you mean `pack audio`" in refusal("images", clips, store)
    assert "clip005-bad.wav" in refusal("audio", clips / "clip005-bad.wav", store)
    assert not store.exists()


@pytest.mark.parametrize(
    "option", ["--shard-size=0", "--shard-size=3 parsecs", "--sample-rate=16", "--task=1"]
)
def test_a_wrong_option_is_named(tmp_path, clips, option):
    assert option.split("=")[0] in refusal("audio", clips, tmp_path / "store", option)


def test_other_folders_are_not_overwritten(tmp_path, clips):
    assert "both the source and the store" in refusal("audio", clips, clips)
    other = write_files(tmp_path / "other", {"manifest.json": b"{}"})
    assert "not a store's" in refusal("audio", clips, other, "--overwrite")
    assert (other / "manifest.json").read_text() == "{}"


def test_labels_from_folders(tmp_path):
    files = dict.fromkeys(["dog/a.png", "cat/young/b.png", "loose.png"], PICTURE)
    source = write_files(tmp_path / "in", files | {"docs/notes.txt": b"hello"})
    store = pack("images", source, tmp_path / "store", "--labels", "folders")
    assert store.manifest["label_names"] == ["cat", "dog"]
    assert store.labels == {"cat/young/b.png": 0, "dog/a.png": 1}
    store.assert_rejected({"loose.png": "no label"})


def test_a_table_from_excel_gives_the_same_store(tmp_path):
    source = write_files(tmp_path / "in", dict.fromkeys(["x/ä.png", "x/b.png", "c.png"], PICTURE))
    clean = "x/ä.png,Hund\nx/b.png,Bär\nc.png,Hund\n".encode()
    excel = "Tiere;\r\n;\r\nDatei;Art\r\nx\\ä.png;Hund\r\n\r\nx\\b.png;Bär\r\nc.png;Hund\r\n;\r\n"
    stores = []
    for i, table in enumerate([clean, excel.encode("utf-8-sig"), excel.encode("cp1252")]):
        (source / "labels.csv").write_bytes(table)
        options = ["--labels", source / "labels.csv", "--files", source / "labels.csv"]
        if i == 2:
            assert "labels.csv:4" in refusal("images", source, tmp_path / "2", *options)
            options += ["--encoding", "windows-1252"]
        stores.append(pack("images", source, tmp_path / str(i), *options))
    assert stores[0].labels == {"c.png": 1, "x/b.png": 0, "x/ä.png": 1}
    assert stores[0].files() == stores[1].files() == stores[2].files()


def test_numbers_in_a_table_are_the_labels(tmp_path):
    source = write_files(tmp_path / "in", {f"{name}.png": PICTURE for name in "abcd"})
    table = tmp_path / "labels.csv"
    table.write_text("a,1.00E+01\nb,2.0\nc,NA\n")
    store = pack("images", source, tmp_path / "store", "--labels", table)
    assert store.labels == {"a.png": 10, "b.png": 2}
    store.assert_rejected({"c.png": "no label", "d.png": "no label"})
    table.write_text("a,0.5\n")
    assert "'0.5'" in refusal("images", source, tmp_path / "other", "--labels", table)


def prepare(name, download, store, *options, code=0):
    script = ROOT / "data" / f"prepare_{name}.py"
    result = subprocess.run(
        [sys.executable, script, download, store, *options], capture_output=True, text=True
    )
    assert result.returncode == code, result.stderr
    return Store(store) if code == 0 else result.stderr


def test_the_public_data_sets(tmp_path):
    download = tmp_path / "down load"
    write_clips(download / "LJSpeech-1.1" / "wavs", 3, rate=22050)
    digits = np.zeros((3, 28, 28), np.uint8)
    files = {
        "LJSpeech-1.1/metadata.csv": b'clip000|"A, b|a\nclip001|c"|c\nclip002|d|d\n',
        "coco/train2017/1.jpg": PICTURE,
        "coco/val2017/2.jpg": PICTURE,
        "wikiart/Baroque/a.jpg": png_bytes(1200, 600, 8, 0, [bytes(1200)] * 600),
        "wikiart/Cubism/b.jpg": PICTURE,
        "MNIST/raw/t10k-images-idx3-ubyte.gz": gzip.compress(idx_bytes(digits)),
        "MNIST/raw/t10k-labels.idx1-ubyte": idx_bytes(np.array([7, 2, 1], np.uint8)),
    }
    write_files(download, files)
    assert len(prepare("ljspeech", download, tmp_path / "speech").items) == 3
    assert list(prepare("coco", download, tmp_path / "coco", "--split=val").items) == ["2.jpg"]
    art = prepare("wikiart", download, tmp_path / "art", "--short-side", "300")
    assert art.items["Baroque/a.jpg"].shape == (3, 300, 600)
    assert art.manifest["label_names"] == ["Baroque", "Cubism"]
    mnist = prepare("mnist", download, tmp_path / "mnist", "--split=test")
    assert mnist.labels == {"0": 7, "1": 2, "2": 1}

    assert "train-images-idx3-ubyte" in prepare("mnist", download, tmp_path / "x", code=2)
    shutil.copytree(download / "MNIST", download / "FashionMNIST")
    both = prepare("mnist", download, tmp_path / "x", "--split=test", code=2)
    assert "/FashionMNIST/raw" in both and "/MNIST/raw" in both
    for missing in ("clip002", "clip000"):
        (download / "LJSpeech-1.1" / "wavs" / f"{missing}.wav").unlink()
        assert "no item is named" in prepare("ljspeech", download, tmp_path / "x", code=2)
