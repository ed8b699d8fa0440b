"""The two examples of examples/python, in short runs on real data and pretrained models."""

import runpy
import shutil

import pytest
import soundfile
import torch
from harness import ROOT, SHARED_DATA, lockstep, metrics, needs_shared, sets
from PIL import Image
from safetensors.torch import load_file
from torchaudio.functional import resample
from torchvision.transforms import v2

EXAMPLES = ROOT / "examples" / "python"


def require_model(name):
    from huggingface_hub import hf_hub_download

    try:
        for file in ("config.json", "model.safetensors"):
            hf_hub_download(name, file)
    except OSError as error:
        pytest.skip(f"needs the model {name}, which could not be downloaded: {error}")


def train(name, run, *settings):
    options = sets("run.threads=1", *settings)
    lockstep("train", EXAMPLES / f"{name}.toml", "--run", run, *options)
    return metrics(run, "validation")[-1]


@pytest.mark.parametrize("name", ["pictures", "digits"])
def test_an_example_has_under_40_lines(name):
    files = [EXAMPLES / f"{name}.toml", EXAMPLES / f"{name}.py"]
    assert sum(len(file.read_text().splitlines()) for file in files) < 40


@needs_shared
def test_resnet18_learns_to_tell_paintings_from_photos(tmp_path):
    import timm

    require_model("timm/resnet18.a1_in1k")
    pictures, store, held_out = (tmp_path / name for name in ("pictures", "store", "held-out.txt"))
    for kind in ("paintings", "photos"):
        shutil.copytree(SHARED_DATA / kind, pictures / kind)
    files = sorted(pictures.glob("*/*.jpg"))[::3]
    held_out.write_text("".join(f"{file.relative_to(pictures)}\n" for file in files))
    lockstep("pack", "images", pictures, store, "--labels", "folders")
    data = [f"data.image.store={store}", f"data.image.validation={held_out}"]
    last = train("pictures", tmp_path / "run", *data)
    lockstep("export", tmp_path / "run", "--out", tmp_path / "model.safetensors")

    prepare = runpy.run_path(str(EXAMPLES / "pictures.py"))["prepare"]
    crop = v2.Compose([v2.Resize(176), v2.CenterCrop(160), v2.PILToTensor()])
    crops = [crop(Image.open(file).convert("RGB")) / 255 for file in files]
    images = torch.stack([prepare({"image": image}, training=False)["image"] for image in crops])
    labels = torch.tensor([file.parent.name == "photos" for file in files])
    model = timm.create_model("resnet18.a1_in1k", num_classes=2).eval()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
    # Before training the classifier is new, so that it can at best name the commoner class.
    assert accuracy > 0.75 > labels.float().mean() > 0.5
    # Pillow resizes a little differently, which may turn a picture or two.
    assert last["validation/accuracy"] == pytest.approx(accuracy, abs=0.05)


@needs_shared
def test_whisper_with_lora_learns_the_digits(tmp_path):
    from peft import PeftModel
    from transformers import WhisperForConditionalGeneration

    require_model("openai/whisper-tiny")
    digits = SHARED_DATA / "digits"
    store, labels, held_out = (tmp_path / name for name in ("store", "labels.csv", "held-out.txt"))
    speakers = ["george", "jackson", "lucas", "nicolas", "theo"]
    files = [digits / f"{digit}_{speakers[digit % 5]}_0.wav" for digit in range(10)]
    held_out.write_text("".join(f"{file.name}\n" for file in files))
    labels.write_text("".join(f"{file.name},{file.name[0]}\n" for file in digits.iterdir()))
    lockstep("pack", "audio", digits, store, "--sample-rate", 16000, "--labels", labels)
    data = [f"data.speech.store={store}", f"data.speech.validation={held_out}"]
    last = train("digits", tmp_path / "run", *data, "run.steps=10", "run.batch=2")
    lockstep("export", tmp_path / "run", "--out", f"{tmp_path}/adapter/")

    example = runpy.run_path(str(EXAMPLES / "digits.py"))
    clips = [torch.from_numpy(soundfile.read(file, dtype="float32")[0]) for file in files]
    clips = [resample(clip, 8000, 16000) for clip in clips]
    speech = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True).unsqueeze(1)
    mel, tokens = example["prepare"](speech, torch.arange(10))
    base = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    model = PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
    with torch.no_grad():
        encoded = base.get_encoder()(mel)  # It has no adapters, and takes nearly all the time.

        def measure():
            heard = model.generate(encoder_outputs=encoded, language="en", max_length=4)
            loss = model(encoder_outputs=encoded, labels=tokens).loss
            return loss.item(), example["errors"](heard, tokens)[0]

        loss, errors = measure()
        with model.disable_adapter():
            first_loss, first_errors = measure()
    assert loss < first_loss / 2
    assert errors < first_errors
    # torchaudio resamples a little differently, which may turn a clip.
    assert abs(round(10 * last["validation/loss"]) - errors) <= 1
