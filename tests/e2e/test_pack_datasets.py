"""Data sets as they are distributed, through the command. tests/store has the rules' details."""

import io
import json
import tarfile

import numpy as np
import soundfile
from harness import SHARED_DATA, needs_shared
from packing import pack, refusal, write_clips, write_files
from PIL import Image


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def test_segments_give_the_same_bytes_on_any_workers_and_can_be_appended(tmp_path):
    clips = write_clips(tmp_path / "audio", 4, length=4000)
    rows = [
        {
            "audio_filepath": f"audio/clip00{n}.wav",
            "offset": k / 8,
            "duration": 0.1,
            "text": f"{n}{k}",
        }
        for n in range(4)
        for k in range(3)
    ]
    table = tmp_path / "manifest.json"
    options = ["--metadata", table, "--shard-size", "2"]
    made = {}
    for part, more in ((rows[:5], []), (rows, ["--append"])):
        table.write_text("".join(json.dumps(row) + "\n" for row in part))
        for ranks, threads in ((None, 3), (2, 1)):
            store = tmp_path / f"on-{ranks}"
            made[ranks] = pack(
                "audio", clips, store, *options, *more, "--threads", threads, ranks=ranks
            )
        assert made[None].files() == made[2].files()
    assert [item.fields["text"] for item in made[2].items.values()] == [row["text"] for row in rows]
    whole = soundfile.read(clips / "clip003.wav", dtype="int16")[0]
    assert np.array_equal(made[2].items["clip003@0.25+0.1.wav"].array[0], whole[2000:2800])


def test_tars_as_python_writes_them(tmp_path):
    pictures = {}
    (tmp_path / "shards").mkdir()
    for number, form in enumerate((tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)):
        with tarfile.open(tmp_path / f"shards/{number}.tar", "w", format=form) as tar:
            for key in ("a", "é" * 80):
                picture = png(np.full((4, 4, 3), len(pictures), "u1"))
                pictures[f"{number}.tar/{key}.png"] = picture
                for suffix, data in {"png": picture, "cls": b"cat\n", "txt": key.encode()}.items():
                    member = tarfile.TarInfo(f"{key}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    made = pack("images", tmp_path / "shards", tmp_path / "store", "--shard-size", "3", ranks=2)
    assert {name: item.data for name, item in made.items.items()} == pictures
    assert made.manifest["label_names"] == ["cat"]
    assert made.items[f"0.tar/{'é' * 80}.png"].fields == {"txt": "é" * 80}


def test_a_hugging_face_folder_gives_pictures_and_their_masks(tmp_path):
    source = write_files(
        tmp_path / "set",
        {
            "train/photo.png": png(np.zeros((4, 4, 3), "u1")),
            "train/labels/17.png": png(np.full((4, 4), 5, "u1")),
            "train/metadata.csv": b"file_name,mask_file_name\nphoto.png,labels/17.png\n",
        },
    )
    pictures = pack("images", source, tmp_path / "pictures")
    assert "left out: 1" in pictures.log
    assert "--name-key" in refusal("masks", source, tmp_path / "masks")
    masks = pack("masks", source, tmp_path / "masks", "--name-key", "mask_file_name")
    assert list(masks.items) == list(pictures.items) == ["train/photo.png"]
    assert masks.manifest["tallies"]["class 5"] == 1


@needs_shared
def test_ljspeech_keeps_every_sentence_as_it_is_written(tmp_path):
    table = SHARED_DATA / "transcripts/ljspeech.csv"
    options = ["--metadata", table, "--columns", "name,raw,text"]
    made = pack("audio", SHARED_DATA / "speech", tmp_path / "store", *options)
    lines = ["|".join(item.fields.values()) for item in made.items.values()]
    assert lines == table.read_text().splitlines()
