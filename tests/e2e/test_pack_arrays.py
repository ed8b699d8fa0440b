"""Arrays keep their type, shape and values, from whichever kind of file."""

import gzip
import io

import h5py
import numpy as np
import pytest
from packing import idx_bytes, pack, refusal, write_files

TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
ROWS = np.random.default_rng(0).integers(0, 256, (150, 4, 3), dtype=np.uint8)
LABELS = np.arange(150, dtype=np.uint8) % 10


def npy(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


def hdf5(options=None, **arrays):
    file = io.BytesIO()
    with h5py.File(file, "w") as out:
        for name, array in arrays.items():
            out.create_dataset(name, data=array, **(options or {}))
    return file.getvalue()


def claiming(shape):
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + bytes(64)


def assert_rows(store, rows):
    assert list(store.items) == [str(i) for i in range(len(rows))]
    np.testing.assert_array_equal([item.array for item in store.items.values()], rows, strict=True)


def test_a_folder_gives_an_item_a_file(tmp_path):
    files, expected = {}, {}
    for i, code in enumerate(TYPES):
        array = (np.arange(6 * (i + 1)) % 100).astype(code).reshape(2, 3, -1)
        swapped = array.astype(array.dtype.newbyteorder(">"))
        forms = {
            "npy": npy(array),
            "fortran": npy(np.asfortranarray(swapped)),
            "npz": npy(array, np.savez_compressed),
            "gz": gzip.compress(npy(array)),
            "h5": hdf5(**{"group/x": swapped}),
        }
        if code in ("u1", "i1", "i2", "i4", "f4", "f8"):
            forms["idx"] = idx_bytes(array)
        files |= {f"{i}-{form}": data for form, data in forms.items()}
        expected |= {f"{i}-{form}": array for form in forms}
    files |= {"scalar": npy(np.float32(3)), "scalar.h5": hdf5(x=np.float32(3))}
    expected |= {"scalar": np.float32(3), "scalar.h5": np.float32(3)}
    store = pack("arrays", write_files(tmp_path / "in", files), tmp_path / "store")
    assert store.items.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(store.items[name].array, array, name, strict=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda array: npy(np.asfortranarray(array)),
        lambda array: npy(array, np.savez),
        lambda array: gzip.compress(idx_bytes(array)),
        lambda array: hdf5({"compression": "gzip"}, x=array),
    ],
    ids=["npy", "npz", "idx.gz", "hdf5"],
)
def test_one_file_gives_an_item_a_row(tmp_path, write):
    write_files(tmp_path, {"x": write(ROWS), "y": write(LABELS)})
    options = ("--labels", tmp_path / "y", "--shard-size", 70)
    store = pack("arrays", tmp_path / "x", tmp_path / "store", *options)
    assert_rows(store, ROWS)
    assert list(store.labels.values()) == LABELS.tolist()
    (tmp_path / "store" / "shard-00001.h5").unlink()  # So that reading starts in the middle.
    assert pack("arrays", tmp_path / "x", tmp_path / "store", *options).items == store.items


def test_items_overrides_the_default(tmp_path):
    source = write_files(tmp_path / "in", {"a.npy": npy(ROWS[:2]), "b.npy": b"", "c.txt": b"hi"})
    whole = pack("arrays", source / "a.npy", tmp_path / "files", "--items", "files")
    assert whole.items["a.npy"].shape == (2, 4, 3)
    rows = pack("arrays", source, tmp_path / "rows", "--items", "rows")
    assert list(rows.items) == ["a.npy/0", "a.npy/1"]
    rows.assert_rejected({"b.npy": "empty"})


def test_keys_choose_among_several_arrays(tmp_path):
    np.savez(tmp_path / "set.npz", images=ROWS, labels=LABELS[:, None].astype(float))
    (tmp_path / "set.h5").write_bytes(hdf5(images=ROWS, labels=LABELS))
    for source in (tmp_path / "set.npz", tmp_path / "set.h5"):
        places = (source, f"{source}.store")
        assert "2 arrays (images, labels)" in refusal("arrays", *places)
        assert "did you mean 'images'" in refusal("arrays", *places, "--key", "image")
        store = pack("arrays", *places, "--key=images", "--labels", source, "--label-key=labels")
        assert_rows(store, ROWS)
        assert list(store.labels.values()) == LABELS.tolist()


def test_bad_arrays_are_rejected_by_name_and_reason(tmp_path):
    zipped, gzipped = npy(ROWS, np.savez), gzip.compress(idx_bytes(ROWS), 0)
    huge = {"shape": (10**6, 10**6), "dtype": "f4"}
    bad = {
        "cut npy": (npy(ROWS)[:-1], "truncated"),
        "cut npz": (zipped[:-99], "truncated"),
        "cut gz": (gzipped[:-4], "truncated"),
        "cut h5": (hdf5(x=ROWS)[:-99], "truncated"),
        "flipped npz": (zipped[:999] + bytes([zipped[999] ^ 1]) + zipped[1000:], "damaged"),
        "flipped gz": (gzipped[:999] + bytes([gzipped[999] ^ 1]) + gzipped[1000:], "damaged"),
        "terabytes": (claiming((10**6, 10**6)), "4.0 TB"),
        "gzipped terabytes": (gzip.compress(claiming((10**6, 10**6))), "4.0 TB"),
        "overflow": (claiming((2**40, 2**40)), "too large"),
        "unwritten": (hdf5(huge, x=None), "never written"),
        "unwritten chunks": (hdf5(huge | {"chunks": True}, x=None), "only 0 of"),
        "nan": (npy(np.array([1, np.nan], "f2")), "element 1 is nan"),
        "inf": (npy(np.array([-np.inf])), "element 0 is -inf"),
        "no elements": (npy(np.zeros((0, 3))), "empty"),
        "pickle": (npy(np.array([{}])), "unsupported"),
        "complex": (npy(np.array([1j])), "unsupported"),
        "records": (npy(np.zeros(2, [("a", "f4")])), "records"),
        "text h5": (hdf5(x=["a"]), "unsupported"),
    }
    files = {name: data for name, (data, _) in bad.items()} | {"good": npy(ROWS)}
    source = write_files(tmp_path / "in", files)
    store = pack("arrays", source, tmp_path / "store", "--max-rejects", len(bad))
    store.assert_rejected({name: reason for name, (_, reason) in bad.items()})
    assert "HDF5-DIAG" not in store.log
    for name in ("gzipped terabytes", "unwritten chunks", "flipped gz"):
        assert bad[name][1] in refusal("arrays", source / name, tmp_path / name)


def test_a_bad_row_is_rejected_and_the_labels_stay_aligned(tmp_path):
    write_files(tmp_path, {"x": npy(np.array([[1], [np.nan], [3]])), "y": npy([7, 8, 9])})
    store = pack("arrays", tmp_path / "x", tmp_path / "store", "--labels", tmp_path / "y")
    assert store.labels == {"0": 7, "2": 9}
    store.assert_rejected({"1": "not finite"})


@pytest.mark.parametrize(
    ("labels", "text"),
    [(LABELS[1:], "149 labels, but"), (LABELS / 2, "label 1 is 0.5"), (np.eye(150), "[150, 150]")],
)
def test_wrong_labels_are_refused(tmp_path, labels, text):
    write_files(tmp_path, {"x": npy(ROWS), "y": npy(labels)})
    assert text in refusal("arrays", tmp_path / "x", tmp_path / "store", "--labels", tmp_path / "y")
