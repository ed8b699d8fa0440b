"""A fault of the file system is retried, is never taken for damage, and costs no store."""

import errno
import gzip
import io
import itertools
import shutil
import signal
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
from harness import lockstep
from lockstep import StoreDataset
from packing import Store, pack, refusal, write_clips, write_files

ROWS = np.arange(600, dtype="f4").reshape(150, 4)


class Disk:
    def __init__(self, library, log):
        self.library, self.log = library, log

    def failing(self, call, path, error=errno.ESTALE, skip=0, times=1):
        """The variables under which that call fails, as faulty_disk.c describes."""
        self.log.write_text("")
        settings = dict(CALL=call, PATH=path, ERRNO=error, SKIP=skip, TIMES=times, LOG=self.log)
        variables = {f"DISK_{key}": str(value) for key, value in settings.items()}
        return variables | {"LD_PRELOAD": str(self.library)}

    @property
    def failures(self):
        return self.log.stat().st_size


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    folder, source = tmp_path_factory.mktemp("disk"), Path(__file__).with_name("faulty_disk.c")
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-o", folder / "disk.so", source, "-ldl"], check=True
    )
    return Disk(folder / "disk.so", folder / "failures")


@pytest.fixture
def store(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    return pack("arrays", tmp_path / "x.npy", tmp_path / "store")


@pytest.mark.parametrize(
    ("call", "path", "error", "skip"),
    [
        ("open", "manifest.json", errno.ETIMEDOUT, 0),
        ("stat", "manifest.json", errno.EIO, 0),
        ("open", "shard-", errno.EAGAIN, 0),
        ("open", "shard-", errno.ESTALE, 1),  # HDF5's own.
        ("stat", "shard-", errno.ESTALE, 0),
        ("read", "shard-", errno.ESTALE, 0),
        ("read", "shard-", errno.EIO, 5),  # HDF5's own.
    ],
)
def test_a_store_is_read_through_a_passing_fault(tmp_path, disk, store, call, path, error, skip):
    faults = disk.failing(call, path, error, skip, times=3)
    lockstep("inspect", store.folder, "--item", 7, "--out", tmp_path / "row.npy", env=faults)
    assert disk.failures == 3
    assert np.load(tmp_path / "row.npy").tolist() == ROWS[7].tolist()


@pytest.mark.parametrize(
    ("call", "error", "skip", "code"),
    [
        ("read", errno.EIO, 5, 1),
        ("open", errno.EMFILE, 0, 1),
        ("open", errno.EMFILE, 1, 1),
        ("open", errno.EACCES, 0, 2),
    ],
)
def test_the_exit_code_follows_the_errno(disk, store, call, error, skip, code):
    faults = disk.failing(call, "shard-", error, skip, times=1000)
    text = lockstep("inspect", store.folder, env=faults, code=code).stderr
    assert "shard-00000.h5" in text and "damaged" not in text
    assert disk.failures <= 10


def array_files():
    plain, zipped, hdf5 = io.BytesIO(), io.BytesIO(), io.BytesIO()
    np.save(plain, ROWS)
    np.savez_compressed(zipped, ROWS)
    with h5py.File(hdf5, "w") as file:
        file["x"] = ROWS
    return {
        "a.npy": plain.getvalue(),
        "b.npy.gz": gzip.compress(plain.getvalue()),
        "c.npz": zipped.getvalue(),
        "d.h5": hdf5.getvalue(),
    }


@pytest.mark.parametrize(
    ("call", "path"),
    [
        ("opendir", "/in"),
        ("stat", "/in/a.npy"),
        ("open", "/in/c.npz"),
        ("read", "/in/b.npy.gz"),
        ("read", "/in/c.npz"),
        ("read", "/in/d.h5"),
        ("fsync", ".writing-shard"),
        ("change", "/packed/"),
    ],
)
def test_no_single_fault_changes_a_pack(tmp_path, disk, call, path):
    """Each call of that kind fails in turn, until the pack makes no further one."""
    source = write_files(tmp_path / "in", array_files())
    clean = pack("arrays", source, tmp_path / "clean")
    assert len(clean.items) == 4
    for skip in itertools.count():
        faults = disk.failing(call, path, errno.EIO, skip)
        assert pack("arrays", source, tmp_path / "packed", env=faults).files() == clean.files()
        shutil.rmtree(tmp_path / "packed")
        if not disk.failures:
            break
    assert skip > 0


def test_python_reads_through_a_passing_fault(store, monkeypatch):
    faults, real_open = itertools.cycle([True, True, False]), Path.open

    def flaky_open(path, *args, **options):
        if next(faults):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real_open(path, *args, **options)

    monkeypatch.setattr(Path, "open", flaky_open)
    assert StoreDataset(store.folder)[7][0].tolist() == ROWS[7].tolist()


FOREIGN = {"notes.txt": b"a", "shard-notes.h5": b"b", "shard-00009.h5": b"c", ".writing-tips": b"d"}


def hidden_names(folder):
    return {path.name for path in folder.glob(".*")} - FOREIGN.keys()


def test_an_overwrite_killed_at_any_point_leaves_a_whole_store(tmp_path, disk):
    clips = write_clips(tmp_path / "clips", 7)
    old = pack("audio", clips, tmp_path / "old", "--shard-size", 2)
    write_files(old.folder, FOREIGN)
    for name in ("clip002.wav", "clip003.wav"):
        (clips / name).unlink()
    new = pack("audio", clips, tmp_path / "new", "--shard-size", 2)
    write_files(new.folder, FOREIGN)

    survivors = []
    for skip in itertools.count():
        folder = shutil.copytree(old.folder, tmp_path / f"store{skip}")
        words = ("audio", clips, folder, "--shard-size", 2, "--overwrite")
        faults = disk.failing("change", f"/{folder.name}/", 0, skip)
        try:
            lockstep("pack", *words, env=faults, code=-signal.SIGKILL)
        except AssertionError:
            assert not disk.failures
            break
        data = StoreDataset(folder)  # It checks each shard against the manifest.
        survivors.append(
            {old.manifest["identity"]: "old", new.manifest["identity"]: "new"}[data.identity]
        )
        assert Store(folder).items == {"old": old, "new": new}[survivors[-1]].items
        assert pack(*words).files() == new.files()
        assert hidden_names(folder) == {".sources"}
        assert (folder / ".writing-tips").exists()
    assert survivors == sorted(survivors, reverse=True) and set(survivors) == {"old", "new"}


def test_an_overwrite_needs_no_hard_links(tmp_path, disk):
    clips = write_clips(tmp_path / "clips", 2)
    pack("audio", clips, tmp_path / "store")
    faults = disk.failing("change", "/store/shard-", errno.EPERM, skip=1)
    options = ("--sample-rate", 4000, "--overwrite")
    copied = pack("audio", clips, tmp_path / "store", *options, env=faults)
    assert disk.failures == 1
    assert copied.files() == pack("audio", clips, tmp_path / "fresh", *options).files()


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_failed_overwrite_leaves_the_store(tmp_path, ranks):
    clips, folder = write_clips(tmp_path / "clips", 5), tmp_path / "store"
    whole = pack("audio", clips, folder, "--shard-size", 2).files()
    options = ("--shard-size", 2, "--overwrite")
    strays = write_files(tmp_path / "strays", {"notes.txt": b"hello"})
    assert "no items" in refusal("audio", strays, folder, *options, ranks=ranks)
    assert Store(folder).files() == whole and hidden_names(folder) == {".sources"}

    write_files(clips, {"clip003.wav": b"RIFF"})
    assert "rejects" in refusal("audio", clips, folder, *options, "--max-rejects", 0, ranks=ranks)
    assert Store(folder).files() == whole
    staged = (folder / ".next-shard-00001.h5").stat().st_ino
    updated = pack("audio", clips, folder, *options, ranks=ranks)
    assert (folder / "shard-00001.h5").stat().st_ino == staged
    assert updated.files() == pack("audio", clips, tmp_path / "fresh", *options).files()


def test_the_wrong_source_costs_an_unfinished_store_no_shard(tmp_path):
    clips, folder = write_clips(tmp_path / "clips", 3), tmp_path / "store"
    pack("audio", clips, folder)
    (folder / "manifest.json").unlink()
    shard = (folder / "shard-00000.h5").read_bytes()
    assert "no items" in refusal("images", clips, folder)
    assert (folder / "shard-00000.h5").read_bytes() == shard


@pytest.mark.parametrize("name", ["shard-00000.h5", ".sources", "manifest.json"])
def test_a_foreign_file_in_the_way_is_named_and_kept(tmp_path, name):
    files = {"shard-00001.h5": b"theirs", name: b"theirs"}
    theirs, clips = write_files(tmp_path / "theirs", files), write_clips(tmp_path / "clips", 1)
    assert f"{name} that is not a store's" in refusal("audio", clips, theirs, "--overwrite")
    assert {path.name: path.read_bytes() for path in theirs.iterdir()} == files


def test_inspect_replaces_only_its_own_files(tmp_path):
    clips = write_clips(tmp_path / "clips", 2)
    store, original = pack("audio", clips, tmp_path / "store"), (clips / "clip000.wav").read_bytes()
    for name in store.items:
        lockstep("inspect", store.folder, "--item", name, "--out", tmp_path / "heard.wav")
    lockstep("inspect", store.folder, "--item", "clip001", "--out", clips / "clip000.wav", code=2)
    assert (clips / "clip000.wav").read_bytes() == original
