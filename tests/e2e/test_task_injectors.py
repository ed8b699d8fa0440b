"""The injectors and losses of recognisers, taggers and segmenters, beside PyTorch's own."""

import json
from unittest import mock

import pytest
import torch
import torchaudio
from devices import on_device
from harness import lockstep, metrics, sets
from safetensors import safe_open
from scipy import stats
from tasks import ALPHABET, CLIP_LENGTHS, SIDE, TEXTS, picture_table, speech_table, watch
from torch import nn
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.transforms import v2

MEL = {"sampling_rate": 8000, "filter_length": 64, "win_length": 64, "hop_length": 20}
MEL |= {"type": "mel_spectrogram", "n_mel_channels": 10, "mel_fmax": 4000, "in": "x", "out": "mel"}
FRAMES = [length // 20 + 1 for length in CLIP_LENGTHS]
MIXED = {"in": "x", "out": "y", "labels": "x_kind", "out_labels": "soft", "classes": 3}


def torchvisions(transform, seen, **parameters):
    parameters |= {"labels": seen["x_kind"], "batch_size": 8}
    return [transform.transform(seen[key], parameters) for key in ("x", "x_kind")]


def test_mixup_is_torchvisions(tasks, tmp_path):
    mixup = {"type": "mixup", "alpha": 0.4, **MIXED}
    keys = ["x", "x_kind", "y", "soft"]
    steps = watch(tmp_path, {"x": picture_table(tasks)}, [mixup], keys, steps=100)
    shares = [seen["soft"][0, 0].item() for seen in steps]
    for seen, share in zip(steps, shares, strict=True):
        expected = torchvisions(v2.MixUp(num_classes=3), seen, lam=share)
        torch.testing.assert_close([seen["y"], seen["soft"]], expected)
    assert stats.kstest(shares, stats.beta(0.4, 0.4).cdf).pvalue > 0.01


def test_cutmix_is_torchvisions(tasks, tmp_path):
    cutmix = {"type": "cutmix", **MIXED, "in": ["x", "m"], "out": ["y", "n"]}
    data = {"x": picture_table(tasks), "m": {"store": tasks / "masks", "paired_with": "x"}}
    steps = watch(tmp_path, data, [cutmix], ["x", "x_kind", "y", "soft", "n"], steps=200)
    transform, areas = v2.CutMix(num_classes=3), []
    for seen in steps:
        rows, columns = (seen["y"][0, 2] != seen["x"][0, 2]).nonzero().T
        box = (
            (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) if len(rows) else [0] * 4
        )
        areas.append(len(rows) / SIDE**2)
        expected = torchvisions(transform, seen, box=box, lam_adjusted=1 - areas[-1])
        torch.testing.assert_close([seen["y"], seen["soft"]], expected)
        assert torch.equal(seen["n"], (seen["y"][:, 0] * 2.55).round().long())
    torch.manual_seed(0)
    theirs = [1 - transform.make_params([steps[0]["x"]])["lam_adjusted"] for _ in range(2000)]
    assert stats.ks_2samp(areas, theirs).pvalue > 0.01


def test_spec_augment_is_torchaudios_on_each_clip_alone(tasks, tmp_path):
    options = {"n_time_masks": 1, "time_mask_param": 12, "n_freq_masks": 1, "freq_mask_param": 5}
    options |= {"p": 0.4}
    masking = {"type": "spec_augment", "in": "mel", "out": "y", **options}
    steps = watch(tmp_path, {"x": speech_table(tasks)}, [MEL, masking], ["mel", "y"], steps=30)
    transform, widths = torchaudio.transforms.SpecAugment(**options), ([], [])
    torch.manual_seed(0)
    for seen in steps:
        for mel, masked, frames in zip(seen["mel"], seen["y"], FRAMES, strict=True):
            assert torch.equal(masked[:, frames:], mel[:, frames:])
            clip, ours, draws = mel[None, :, :frames], masked[None, :, :frames], []
            for other, most, size in ((1, min(12, int(0.4 * frames)), frames), (2, 4, 10)):
                # These are the draws that give torchaudio the same width and start.
                places = (ours != clip).all(other).nonzero()[:, 1].tolist()
                width = len(places) + 1e-3
                draws += [width / most, (min(places, default=0) + 1e-3) / (size - width)]
            with mock.patch("torch.rand", side_effect=[torch.tensor([x]) for x in draws]):
                torch.testing.assert_close(ours, transform(clip))
            for found, result in zip(widths, (ours, transform(clip)), strict=True):
                found.append((result != clip).float().mean().item())
    assert stats.ks_2samp(*widths).pvalue > 0.01


def test_ctc_is_pytorchs_and_text_outlives_a_phase(tasks, tmp_path):
    letters = {"type": "characters", "in": "x_text", "out": "ids", "alphabet": ALPHABET}
    ctc = {"type": "ctc", "logits": "mel", "labels": "ids", "class_dim": 1}
    losses = [{**ctc, "name": name, "reduction": name} for name in ("mean", "per_label")]
    data, keys = {"x": speech_table(tasks)}, ["mel", "x_text"]
    parts = watch(tmp_path, data, [letters, MEL], keys, losses, micro_batch=2)
    assert [text for seen in parts for text in seen["x_text"]] == TEXTS
    scores = nn.utils.rnn.pad_sequence([mel.T for seen in parts for mel in seen["mel"]])
    ids = torch.tensor([ALPHABET.index(letter) + 1 for letter in "".join(TEXTS)])
    operands = (scores.log_softmax(2), ids, FRAMES, [len(text) for text in TEXTS])
    (line,) = metrics(tmp_path, "train")
    assert line["p/loss/mean"] == pytest.approx(F.ctc_loss(*operands).item(), rel=1e-5)
    total = F.ctc_loss(*operands, reduction="sum").item()
    assert line["p/loss/per_label"] == pytest.approx(total / len(ids), rel=1e-5)
    assert line["padding"] == pytest.approx(1 - sum(CLIP_LENGTHS) / (2 * sum(CLIP_LENGTHS[1::2])))


def test_tagging_and_regression_are_pytorchs(tasks, tmp_path):
    injectors = [
        {"type": "mixup", "in": "x", "out": "y", "labels": "x_tags", "out_labels": "soft"},
        {"type": "noise", "shape": [2], "out": "logits"},
        {"type": "noise", "shape": [1], "out": "column"},
        {"type": "squeeze", "in": "column", "dim": 1, "out": "guess"},
    ]
    tags = {"type": "binary_cross_entropy", "logits": "logits", "labels": "soft"}
    score = {"type": "pixel", "fake": "guess", "real": "x_score", "criterion": "l2"}
    losses, keys = [{**tags, "pos_weight": [2, 3]}, score], ["logits", "soft", "guess", "x_tags"]
    (seen,) = watch(tmp_path, {"x": picture_table(tasks)}, injectors, keys, losses)
    share = 1 - seen["soft"][0, 1]  # The first picture has no dog, and its partner has one.
    assert 0 < share < 1
    torch.testing.assert_close(seen["soft"], seen["x_tags"].roll(1, 0).lerp(seen["x_tags"], share))
    weights = torch.tensor([2, 3])
    expected = F.binary_cross_entropy_with_logits(seen["logits"], seen["soft"], pos_weight=weights)
    (line,) = metrics(tmp_path, "train")
    assert line["p/loss/binary_cross_entropy"] == pytest.approx(expected.item())
    assert line["p/loss/pixel"] == pytest.approx(F.mse_loss(seen["guess"], torch.arange(8) / 4))
    assert "padding" not in line


def test_a_transform_changes_fields_and_moves_a_mask_with_its_picture(tasks, tmp_path):
    turn = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomAffine(40), v2.RandomCrop(12)])

    def picture(sample):
        fields = {"x_tags": sample["x_tags"] == 0, "x_score": 3, "x_kind": sample["x_kind"] + 1}
        return {"x": turn(sample["x"]), **fields}

    def mask(sample):
        return {"m": turn(tv_tensors.Mask(sample["m"].to(torch.uint8)))}

    def speech(sample):
        return {**sample, "s_text": sample["s_text"].upper()}

    data = {
        "x": picture_table(tasks, transform=picture),
        "m": {"store": tasks / "masks", "paired_with": "x", "transform": mask},
        "s": speech_table(tasks, transform=speech),
    }
    (seen,) = watch(tmp_path / "run", data, [], ["x", "m", "x_tags", "x_score", "x_kind", "s_text"])
    assert seen["s_text"] == [text.upper() for text in TEXTS]
    assert seen["x_kind"].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    torch.testing.assert_close(seen["x_tags"], torch.tensor([[0.0, 1], [0, 0], [1, 1], [1, 0]] * 2))
    torch.testing.assert_close(seen["x_score"], torch.full([8], 3.0))
    torch.testing.assert_close(seen["m"], (seen["x"][:, 0] * 2.55).round().long())
    assert seen["m"].shape == (8, 12, 12) and seen["m"].unique().tolist() == [0, 1, 2]

    data = {"s": speech_table(tasks, transform=lambda sample: {**sample, "s_text": [1, 2]})}
    with pytest.raises(Exception, match=r"(?s)on 0\.wav.*'s_text' is text, so it must stay a str"):
        watch(tmp_path / "ids", data, [], ["s"])


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.listen, self.look = nn.Conv1d(10, 10, 3, 2, 1), nn.Conv2d(3, 3, 1)

    def forward(self, mel, picture):
        pixels = self.look(picture)
        return self.listen(mel).transpose(1, 2), pixels, pixels.mean((2, 3))[:, :2]


EVERYTHING = """
run = {{ steps = 4, batch = 4, micro_batch = 2, exact = true }}
log.every = 3
data.x = {{ store = "{0}/speech", fields = {{ text = "text" }}, validation = "{0}/speech" }}
data.p = {{ store = "{0}/pictures", fields = {{ tags = "classes" }} }}
data.m = {{ store = "{0}/masks", paired_with = "p" }}
networks.net = {{ type = "torchscript", file = "net.pt" }}
[[phases]]
name = "p"
trains = ["net"]
optimizer = {{ type = "sgd", lr = 0.01 }}
injectors = [
  {{ type = "characters", in = "x_text", out = "ids", alphabet = "{1}" }},
  {{ {2} }},
  {{ type = "spec_augment", in = "mel", out = "masked", time_mask_param = 5, freq_mask_param = 3 }},
  {{ type = "cutmix", in = ["p", "m"], out = ["pasted", "target"] }},
  {{ type = "mixup", in = "pasted", out = "mixed", labels = "p_tags", out_labels = "soft" }},
  {{ type = "generator", generator = "net", in = ["masked", "mixed"], out = ["a", "b", "c"] }},
  {{ type = "ctc_decode", in = "a", out = "decoded", alphabet = "{1}", eval = true }},
]
losses = [
  {{ type = "ctc", logits = "a", labels = "ids" }},
  {{ type = "cross_entropy", logits = "b", labels = "target" }},
  {{ type = "binary_cross_entropy", logits = "c", labels = "soft" }},
]
"""


@pytest.fixture(scope="module")
def everything(tasks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    torch.manual_seed(0)
    torch.jit.script(Tiny()).save(folder / "net.pt")
    mel = ", ".join(f"{key} = {json.dumps(value)}" for key, value in MEL.items())
    (folder / "recipe.toml").write_text(EVERYTHING.format(tasks, ALPHABET, mel))
    lockstep("train", folder / "recipe.toml", "--run", folder / "run", *sets("run.device=cpu"))
    return folder


def logged(run):
    lines = metrics(run, "train") + metrics(run, "validation")
    return [value for line in lines for key, value in line.items() if "loss" in key or "pad" in key]


def test_a_device_gives_the_same_in_exact_mode_and_is_not_waited_for(everything, tmp_path):
    on_device("train", everything / "recipe.toml", "--run", tmp_path)
    assert logged(tmp_path) == pytest.approx(logged(everything / "run"), rel=1e-4)


def test_neither_ranks_nor_a_resume_change_a_loss_or_the_padding(everything, tmp_path):
    words = ("train", everything / "recipe.toml", "--run", tmp_path, *sets("run.device=cpu"))
    lockstep(*words, "--stop-at", 2, code=75)
    lockstep(*words, ranks=2)
    assert logged(tmp_path) == logged(everything / "run")
    assert all(0 < line["padding"] < 0.5 for line in metrics(tmp_path, "train"))


def test_check_lists_text_and_names_the_item_of_a_mistake(everything):
    recipe = everything / "recipe.toml"
    report = lockstep("check", recipe).stdout
    assert "x_text text [2]" in report and "decoded text [2]" in report
    short = sets("data.x.shuffle=false", "phases.p.injectors.mel.hop_length=60")
    assert "has, for x: 1.wav" in lockstep("check", recipe, *short, code=2).stderr
    unknown = sets("data.x.shuffle=false", "phases.p.injectors.ids.alphabet='ab'")
    message = lockstep("check", recipe, *unknown, code=2).stderr
    assert "'<' (U+003C)" in message and "(for x: 1.wav)" in message


def test_replay_keeps_the_texts_of_a_failing_micro_batch(everything, tmp_path):
    broken = sets("run.device=cpu", "data.x.shuffle=false", "data.x.scale=1e38")
    out = tmp_path / "state.safetensors"
    lockstep("replay", everything / "run", "--step", 1, "--out", out, *broken)
    with safe_open(out, "pt") as state:
        assert json.loads(state.metadata()["text.x_text"]) == TEXTS[:2]
