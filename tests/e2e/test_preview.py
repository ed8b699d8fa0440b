"""`check --preview` shows what the network gets, and replaces only its own files."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile
from harness import lockstep, sets
from PIL import Image
from tasks import SIDE, TEXTS, made_mask

RECIPE = """
run = {{ steps = 1, batch = 8, micro_batch = 4 }}
{data}
networks.net = {{ type = "mlp", sizes = [{inputs}, 3] }}
[[phases]]
name = "p"
trains = ["net"]
optimizer = {{ type = "sgd", lr = 0 }}
injectors = [{injectors}, {{ type = "generator", generator = "net", in = "y", out = "out" }}]
losses = [{{ type = "direct", key = "out" }}, {losses}]
"""
PICTURES = """
data.m = {{ store = "{0}/masks", paired_with = "x" }}
[data.x]
store = "{0}/pictures"
shuffle = false
fields = {{ kind = "class", tags = "classes", score = "number" }}
normalize = {{ mean = [0.4, 0.5, 0.6], std = [0.1, 0.2, 0.3] }}
[networks]
"""


class Page(HTMLParser):
    """Has each sample's pictures by title, and its captions."""

    def __init__(self, folder):
        super().__init__()
        self.samples, self.tags = [], set()
        self.feed((folder / "preview.html").read_text().partition("</main>")[0])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        if tag == "section":
            self.samples.append({"captions": []})
        if tag == "img":
            png = base64.b64decode(attributes["src"].partition(",")[2])
            self.samples[-1][attributes["alt"]] = np.array(Image.open(io.BytesIO(png)))
        if tag == "audio":
            self.samples[-1]["sound"] = attributes["src"]

    def handle_data(self, data):
        if self.lasttag == "p" and data.strip():
            self.samples[-1]["captions"].append(data)


def picture_recipe(tasks, folder, injectors, losses=""):
    text = RECIPE.format(
        data=PICTURES.format(tasks), inputs=3 * SIDE**2, injectors=injectors, losses=losses
    )
    (folder / "recipe.toml").write_text(text.replace("networks.net", "net"))


def source(tasks, number):
    return np.array(Image.open(tasks / f"png/{number % 8}.png")).astype(float)


def test_pictures_come_back_from_normalisation_with_their_masks_and_fields(tasks, tmp_path):
    normalize = '{ type = "normalize", in = "x", out = "y", shift = [1, 2, 3], scale = 7 }'
    picture_recipe(tasks, tmp_path, normalize, '{ type = "direct", key = "m", weight = 0 }')
    report = lockstep("check", "recipe.toml", "--preview", cwd=tmp_path).stdout
    assert "Preview of 16 training samples: preview/preview.png" in report
    samples = Page(tmp_path / "preview").samples
    assert samples[1]["captions"] == ["1.png", "x_kind: y", "x_score: 0.25", "x_tags: cat, dog"]
    sheet = np.array(Image.open(tmp_path / "preview/preview.png"))
    for number, sample in enumerate(samples):
        picture, laid = (sample[key][::16, ::16].astype(int) for key in "ym")
        assert np.array_equal(picture, source(tasks, number))
        is_grey = np.ptp(laid, axis=2) == 0
        assert np.array_equal(is_grey, made_mask(number % 8) == 0)
        assert (laid[~is_grey].argmax(1) == number % 2).all()  # Class 1 is red, and 2 green.
        assert sample["y"][100].tobytes() in sheet.tobytes()


def test_mixed_pictures_have_the_shares_that_their_captions_state(tasks, tmp_path):
    mixup = '{ type = "mixup", in = "x", out = "y", labels = "x_kind", out_labels = "soft", '
    mixup += "classes = 3, alpha = 4 }"
    loss = '{ type = "cross_entropy", logits = "out", labels = "soft" }'
    picture_recipe(tasks, tmp_path, mixup, loss)
    lockstep("check", "recipe.toml", "--preview", ".", cwd=tmp_path)
    sample = Page(tmp_path).samples[1]
    _, first, share, second, _ = sample["captions"][-1].replace(",", "").split()
    assert (first, second) == ("x", "y") and 0.05 < float(share) < 0.95
    expected = float(share) * source(tasks, 0) + (1 - float(share)) * source(tasks, 1)
    assert np.abs(sample["y"][::16, ::16] - expected).max() < 2


@pytest.fixture
def speech_recipe(tasks, tmp_path):
    data = f'data.x = {{ store = "{tasks}/speech", shuffle = false, fields = {{ text = "text" }} }}'
    crop = '{ type = "random_audio_crop", in = "x", out = "y", crop_size = 2000 }'
    text = RECIPE.format(data=data, inputs=2000, injectors=crop, losses="")
    (tmp_path / "recipe.toml").write_text(text)
    return tmp_path / "recipe.toml"


def test_sounds_have_no_padding_and_text_stays_text(tasks, speech_recipe, tmp_path):
    lockstep("check", speech_recipe, "--preview", tmp_path / "a/b")
    page = Page(tmp_path / "a/b")
    assert [sample["captions"][1] for sample in page.samples] == [f"x_text: {t}" for t in TEXTS * 2]
    assert "b" not in page.tags
    for number, sample in enumerate(page.samples[:8]):
        heard, rate = soundfile.read(tmp_path / "a/b" / sample["sound"])
        assert rate == 8000
        np.testing.assert_allclose(heard, soundfile.read(tasks / f"wav/{number}.wav")[0], atol=1e-6)


def test_only_its_own_files_are_replaced(speech_recipe, tmp_path):
    def preview(path, *more, code=0):
        return lockstep("check", speech_recipe, "--preview", path, *more, code=code, cwd=tmp_path)

    folder = tmp_path / "out"
    preview("out", *sets("run.batch=20", "run.micro_batch=20"))
    assert len(list(folder.glob("*.wav"))) == 20
    (folder / "preview-19-0-y.wav").write_text("mine")
    preview("out")
    assert len(list(folder.glob("*.wav"))) == 17
    (folder / "preview.png").unlink()
    (folder / "preview.html").write_text("mine")
    assert "preview.html exists and is not lockstep's own" in preview("out", code=2).stderr
    assert not (folder / "preview.png").exists()

    preview("one/sheet.png")
    assert [file.name for file in (tmp_path / "one").iterdir()] == ["sheet.png"]
    Image.open(tmp_path / "one/sheet.png").save(tmp_path / "saved.png")
    assert "is not replaced" in preview("saved.png", code=2).stderr
    assert "takes a folder" in preview("sheet.jpg", code=2).stderr
    assert "leave out --no-files" in preview("out", "--no-files", code=2).stderr
