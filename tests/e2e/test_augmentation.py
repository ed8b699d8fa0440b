"""The loader's augmentations, against torchvision and torchaudio.

One step of one run draws them all, each in a table of its own. tests/loader has the rest.
"""

import itertools
import math
import shutil
from collections import Counter

import lockstep
import numpy as np
import pytest
import soundfile
import torch
import torchaudio.functional as audio
from harness import lockstep as command
from own_code import recipe
from PIL import Image
from scipy import stats
from test_python_training import Base
from test_python_transforms import spy
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as vision

SAMPLES = 400
HEIGHT, WIDTH, RATE = 30, 44, 8000
FILL = [0.2, 0.5, 1.0]
MOTION = {"degrees": [25, 25], "scale": [1.2, 1.2], "shear": [10, 10, -5, -5], "fill": FILL}
JITTER = {"brightness": 1.3, "contrast": 0.6, "saturation": 1.7, "hue": -0.35}
MAGNITUDES = [9, 23]
SPEEDS = [0.9, 1.1, 1.125]


def picture(kind, **options):
    return {"store": "photo", "augment": [{"type": kind, **options}]}


def sound(kind, **options):
    return {"store": "clip", "augment": [{"type": kind, **options}]}


def places_of(leader):
    return {"store": "places", "paired_with": leader}


TABLES = {
    "photo": {"store": "photo"},
    "cropped": picture("random_resized_crop") | {"crop": [48, 56], "flip": True},
    "cropped_places": places_of("cropped"),
    "middle": picture("random_resized_crop", scale=1, ratio=0.8) | {"crop": 12},
    "nearest": picture("affine", **MOTION),
    "bilinear": picture("affine", **MOTION, interpolation="bilinear"),
    "shifted": picture("affine", translate=[0.25, 0.1]),
    "shifted_places": places_of("shifted"),
    **{key: picture("color_jitter", **{key: [x, x]}) for key, x in JITTER.items()},
    "jittered": picture("color_jitter", **{key: [x, x] for key, x in JITTER.items()}),
    "brightened": picture("color_jitter", brightness=0.4),
    **{f"rand{m}": picture("rand_augment", num_ops=1, magnitude=m) for m in MAGNITUDES},
    "erased": picture("erasing", value=[7, 8, 9]) | {"normalize": {"mean": 0.5, "std": 0.25}},
    "speckled": picture("erasing", value="random", p=1),
    "clip": {"store": "clip"},
    **{f"speed{i}": sound("speed", range=factor) for i, factor in enumerate(SPEEDS)},
    "gained": sound("gain", gain_db=[-9, 3]),
    "noisy": sound("noise", store="hiss", snr=7),
    "echoing": sound("reverb", store="room"),
}


@pytest.fixture(scope="module")
def media():
    draws = np.random.default_rng(0)
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    waves = [np.sin(x / 7 + phase) * np.cos(y / 5 - phase) for phase in (0, 2, 4)]
    room = draws.normal(size=300) * np.exp(-np.arange(300) / 60) / 8
    room[17] = -0.9
    return {
        "photo": (70 * np.stack(waves, 2) + draws.integers(80, 150, (HEIGHT, WIDTH, 3))),
        "places": np.stack([y, x, np.ones_like(x)], 2),
        "clip": draws.uniform(-0.5, 0.5, 1201),
        "hiss": draws.uniform(-0.1, 0.1, 1201),
        "room": room,
    }


@pytest.fixture(scope="module")
def folder(media, tmp_path_factory):
    folder = tmp_path_factory.mktemp("augmentation")
    for name, values in media.items():
        source = folder / f"{name}-files"
        source.mkdir()
        if values.ndim == 3:
            Image.fromarray(values.astype(np.uint8)).save(source / "a.png")
        else:
            soundfile.write(source / "a.wav", values, RATE, "FLOAT")
        command("pack", "images" if values.ndim == 3 else "audio", source, folder / name)
    return folder


@pytest.fixture(scope="module")
def drawn(folder, store):
    sizes = {"steps": 1, "batch": SAMPLES, "micro_batch": SAMPLES}
    tables, seen = recipe(store, {"factory": Base}, sizes), []
    tables["data"] |= TABLES
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        lockstep.train(spy(tables, seen, list(TABLES)), folder / "run")
    return dict(zip(TABLES, seen[-1][1:], strict=True))


def assert_close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs.expand_as(ours), rtol=0, atol=tolerance)
    assert ours.shape[-1] == theirs.shape[-1]


def assert_drawn_alike(ours, theirs):
    for key in ours[0]:
        samples = ([each[key] for each in side] for side in (ours, theirs))
        assert stats.ks_2samp(*samples).pvalue > 1e-3, key


def their_draws(transform, photo):
    torch.manual_seed(0)
    return [transform.make_params([photo]) for _ in range(1500)]


def differing(ours, theirs):
    """The share of each sample's values that differ. A tie may go to either nearest pixel."""
    return ((ours - theirs).abs() > 1e-5).flatten(-3).float().mean(-1)


def test_random_resized_crop_takes_torchvisions_boxes_and_pixels(drawn):
    photo, boxes, flips = drawn["photo"][0], [], 0
    for ours, places in zip(drawn["cropped"], (drawn["cropped_places"] * 255).round(), strict=True):
        top, left = (int(axis.min()) for axis in places[:2])
        bottom, right = (int(axis.max()) + 1 for axis in places[:2])
        boxes.append({"top": top, "left": left, "height": bottom - top, "width": right - left})
        theirs = vision.resized_crop(photo, **boxes[-1], size=[48, 56])
        flipped = bool(places[1, 0, 0] > places[1, 0, -1])
        assert_close(ours, theirs.flip(2) if flipped else theirs, 1.1 / 255)
        flips += flipped
    assert_drawn_alike(boxes, their_draws(v2.RandomResizedCrop(1), photo))
    assert stats.binomtest(flips, SAMPLES).pvalue > 1e-3
    # No box of this area and ratio fits, so both take the middle.
    theirs = v2.RandomResizedCrop(12, scale=(1, 1), ratio=(0.8, 0.8))(photo)
    assert_close(drawn["middle"], theirs, 1.1 / 255)


def test_affine_moves_pixels_as_torchvision_does(drawn):
    photo, fill = drawn["photo"][0], torch.tensor(FILL).view(3, 1, 1)
    motion = {"angle": 25, "translate": [0, 0], "scale": 1.2, "shear": [10, -5]}
    assert differing(drawn["nearest"], vision.affine(photo, **motion, fill=FILL)).max() < 0.002
    # With a `fill`, torchvision weights the picture's edge twice; without one it blends in zero.
    blended = vision.affine(photo - fill, **motion, interpolation=InterpolationMode.BILINEAR)
    assert_close(drawn["bilinear"], blended + fill)


def test_affine_draws_torchvisions_shifts(drawn):
    photo = drawn["photo"][0]
    centres = (drawn["shifted_places"][:, :2, HEIGHT // 2, WIDTH // 2] * 255).round().int().tolist()
    shifts = [{"x": WIDTH // 2 - x, "y": HEIGHT // 2 - y} for y, x in centres]
    for ours, shift in zip(drawn["shifted"][:20], shifts, strict=False):
        assert_close(ours, vision.affine(photo, 0, list(shift.values()), 1, [0, 0]))
    theirs = their_draws(v2.RandomAffine(0, translate=(0.25, 0.1)), photo)
    assert_drawn_alike(shifts, [dict(zip("xy", each["translate"], strict=True)) for each in theirs])


def adjusted(image, keys):
    for key in keys:
        image = getattr(vision, f"adjust_{key}")(image, JITTER[key])
    return image


@pytest.mark.parametrize("key", JITTER)
def test_each_part_of_color_jitter_is_torchvisions(drawn, key):
    assert_close(drawn[key], adjusted(drawn["photo"][0], [key]))


def count_matches(samples, candidates):
    """Finds each sample among the candidates. Those that are alike count as the first of them."""
    misses = torch.stack([differing(samples, each) for each in candidates])
    assert misses.min(0).values.max() < 0.002
    return Counter((misses < 0.002).int().argmax(0).tolist())


def assert_equally_likely(samples, candidates):
    found, due = (count_matches(each, candidates) for each in (samples, torch.stack(candidates)))
    expected = [count * len(samples) / len(candidates) for count in due.values()]
    assert stats.chisquare([found[index] for index in due], expected).pvalue > 1e-3
    assert len(found) == len(due) > 5


def test_color_jitter_draws_its_order_and_factors(drawn):
    photo = drawn["photo"][0]
    orders = itertools.permutations(JITTER)
    assert_equally_likely(drawn["jittered"], [adjusted(photo, order) for order in orders])
    factors = drawn["brightened"].flatten(1).min(1).values / photo.min()
    assert stats.kstest(factors, stats.uniform(0.6, 0.8).cdf).pvalue > 1e-3


@pytest.mark.parametrize("magnitude", MAGNITUDES)
def test_rand_augment_has_torchvisions_operations(drawn, magnitude):
    theirs, candidates = v2.RandAugment(), []
    for name, (strengths, signed) in theirs._AUGMENTATION_SPACE.items():
        bins = strengths(31, HEIGHT, WIDTH)
        strength = 0 if bins is None else float(bins[magnitude])
        candidates += [
            theirs._apply_image_or_video_transform(
                drawn["photo"][0], name, sign * strength, theirs.interpolation, theirs._fill
            )
            for sign in (1, -1 if signed else 1)
        ]
    assert_equally_likely(drawn[f"rand{magnitude}"], candidates)


def test_erasing_takes_torchvisions_boxes_after_normalising(drawn):
    photo, boxes = (drawn["photo"][0] - 0.5) / 0.25, []
    for ours in drawn["erased"]:
        rows, columns = (ours[0] == 7).nonzero().T.tolist()
        theirs = photo
        if rows:
            i, j = rows[0], columns[0]
            boxes.append({"i": i, "j": j, "h": rows[-1] + 1 - i, "w": columns[-1] + 1 - j})
            theirs = vision.erase(photo, **boxes[-1], v=torch.tensor([7, 8, 9]).view(3, 1, 1))
        assert_close(ours, theirs)
    assert stats.binomtest(len(boxes), SAMPLES).pvalue > 1e-3
    assert_drawn_alike(boxes, their_draws(v2.RandomErasing(), photo))
    noise = drawn["speckled"][drawn["speckled"] != drawn["photo"]]
    assert stats.kstest(noise[:20000], "norm").pvalue > 1e-3


@pytest.mark.parametrize(("index", "factor"), list(enumerate(SPEEDS)))
def test_speed_is_torchaudios(drawn, index, factor):
    assert_close(drawn[f"speed{index}"], audio.speed(drawn["clip"][0], RATE, factor)[0])


def test_gain_is_torchaudios_and_uniform_in_decibels(drawn):
    clip = drawn["clip"][0]
    decibels = [20 * math.log10(ours.norm() / clip.norm()) for ours in drawn["gained"]]
    assert_close(drawn["gained"], torch.stack([audio.gain(clip, each) for each in decibels]))
    assert stats.kstest(decibels, stats.uniform(-9, 12).cdf).pvalue > 1e-3


def test_noise_and_reverb_are_torchaudios(drawn, media):
    clip = drawn["clip"][0]
    hiss, room = (torch.tensor(media[name]).float()[None] for name in ("hiss", "room"))
    assert_close(drawn["noisy"], audio.add_noise(clip, hiss, torch.tensor([7.0])))
    echoing = audio.fftconvolve(clip, room / room.norm())
    assert_close(drawn["echoing"], echoing[:, 17 : 17 + clip.shape[1]])


def test_a_resume_draws_the_same_and_needs_the_same_noises(folder, store, tmp_path):
    def train(run, noises, threads, stop_at=None):
        tables, seen = recipe(store, {"factory": Base}, {"loader_threads": threads}), []
        noise = {"type": "noise", "store": noises, "snr": [0, 20]}
        speed = {"type": "speed", "range": [0.9, 1.1]}
        tables["data"]["sound"] = {"store": folder / "clip", "augment": [speed, noise]}
        lockstep.train(spy(tables, seen, ["sound"]), tmp_path / run, stop_at=stop_at)
        return [sound for _, sound in seen[-8:]]

    whole = train("whole", folder / "hiss", 0)
    train("parted", folder / "hiss", 3, stop_at=3)
    with pytest.raises(lockstep.InputError, match=r"data\.sound"):
        train("parted", folder / "room", 3)
    command("pack", "audio", folder / "hiss-files", tmp_path / "fast", "--sample-rate", 2 * RATE)
    with pytest.raises(lockstep.InputError, match="holds 16000 Hz; pack it again with --sample-"):
        train("unlike", tmp_path / "fast", 0)
    moved = shutil.copytree(folder / "hiss", tmp_path / "moved")
    torch.testing.assert_close(train("parted", moved, 3), whole, rtol=0, atol=0)
