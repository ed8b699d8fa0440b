"""Each metric agrees with its usual library, with the same bits on one to three ranks."""

import json

import jiwer
import numpy as np
import pytest
import scipy
import soundfile
from harness import lockstep, sets
from skimage import color
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from sklearn import metrics as sk

ITEMS = 37
draws = np.random.default_rng(0)
LABELS = draws.permutation(np.arange(ITEMS) % 4)  # The fifth class is never a target.
# Rounding makes ties, within a row and between rows.
SCORES = (draws.normal(size=(ITEMS, 5)) + np.eye(5)[LABELS]).round()
LOGITS = draws.normal(size=(12, 4)).astype("f4")[draws.integers(12, size=ITEMS)]
TAGS = draws.random((ITEMS, 6)) < 0.4
TAG_SCORES = (draws.normal(size=TAGS.shape) + TAGS).round(1).astype("f4")
MASKS = draws.choice([0, 1, 2, 255], size=(ITEMS, 6, 7))
PIXELS = (
    draws.normal(size=(ITEMS, 4, 6, 7)) + 2 * np.eye(4)[MASKS % 4].transpose(0, 3, 1, 2)
).round()
CLEAN = draws.random((ITEMS, 3, 14, 17)).astype("f4")
NOISY = (CLEAN + draws.normal(size=CLEAN.shape) * draws.random((ITEMS, 1, 1, 1)) / 4).astype("f4")
WORDS = ["the", "The", "cat,", "cat", "naïve", "日本", "it's", "a\tb", " ", "—"]
SAID, HEARD = (
    [" ".join(draws.choice(WORDS, size=draws.integers(1, 9))) for _ in range(ITEMS)] for _ in "ab"
)
HEARD[3] = SAID[5] = ""
ARRAYS = {
    "scores": SCORES.astype("f4"),
    "logits": LOGITS,
    "chances": scipy.special.softmax(LOGITS, 1),
    "tags": TAGS.astype("f4"),
    "tag_scores": TAG_SCORES,
    "tag": TAGS[:, :1].astype("f4"),
    "tag_score": TAG_SCORES[:, :1],
    "masks": MASKS,
    "pixels": PIXELS.astype("f4"),
    "clean": CLEAN,
    "noisy": NOISY,
    "wide": draws.normal(size=(ITEMS, 6)).astype("f4") * 2,
}


def frechet(a, b):
    a, b = a.astype("f8"), b.astype("f8")
    first, second = np.cov(a.T), np.cov(b.T)
    root = scipy.linalg.sqrtm(first @ second).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second - 2 * root)


def each_picture(measure, change=lambda x: x, **options):
    pairs = zip(CLEAN.astype("f8"), NOISY.astype("f8"), strict=True)
    return np.mean([measure(change(a), change(b), data_range=1, **options) for a, b in pairs])


def luma(picture):
    return color.rgb2ycbcr(picture, channel_axis=0)[0, 2:-2, 2:-2] / 255


PLAIN = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
DECIDED, CHANCES = SCORES.argmax(1), scipy.special.softmax(LOGITS.astype("f8"), 1)
COUNTED = MASKS != 255
WANG = {"gaussian_weights": True, "use_sample_covariance": False}
# Each has its type, prediction and target, then its options, then the library's value.
CASES = {
    "accuracy": ("accuracy scores scores_label", "", sk.accuracy_score(LABELS, DECIDED)),
    "top2": (
        "accuracy scores scores_label",
        "top_k = 2",
        sk.top_k_accuracy_score(LABELS, SCORES, k=2, labels=range(5)),
    ),
    "pixels": (
        "accuracy pixels masks",
        "ignore_label = 255",
        sk.accuracy_score(MASKS[COUNTED], PIXELS.argmax(1)[COUNTED]),
    ),
    "f1": ("f1 scores scores_label", "", sk.f1_score(LABELS, DECIDED, average="macro")),
    "f1_weighted": (
        "f1 scores scores_label",
        'average = "weighted"',
        sk.f1_score(LABELS, DECIDED, average="weighted"),
    ),
    "f1_tags": ("f1 tag_scores tags", "", sk.f1_score(TAGS, TAG_SCORES > 0, average="macro")),
    "f1_micro": (
        "f1 tag_scores tags",
        'average = "micro"\nthreshold = 0.5',
        sk.f1_score(TAGS, TAG_SCORES > 0.5, average="micro"),
    ),
    "f1_binary": ("f1 tag_score tag", "", sk.f1_score(TAGS[:, 0], TAG_SCORES[:, 0] > 0)),
    "map": ("map tag_scores tags", "", sk.average_precision_score(TAGS, TAG_SCORES)),
    "map_classes": ("map logits scores_label", "", sk.average_precision_score(LABELS, CHANCES)),
    "map_absent": (
        "map scores scores_label",
        "softmax = false",
        sk.average_precision_score(np.eye(4)[LABELS], SCORES[:, :4]),
    ),
    "auc": ("auc tag_scores tags", "", sk.roc_auc_score(TAGS, TAG_SCORES)),
    "auc_binary": ("auc tag_score tag", "", sk.roc_auc_score(TAGS[:, 0], TAG_SCORES[:, 0])),
    "auc_logits": (
        "auc logits scores_label",
        "",
        sk.roc_auc_score(LABELS, CHANCES, multi_class="ovr"),
    ),
    "auc_chances": (
        "auc chances scores_label",
        "",
        sk.roc_auc_score(LABELS, ARRAYS["chances"], multi_class="ovr"),
    ),
    "miou": (
        "miou pixels masks",
        "ignore_label = 255",
        sk.jaccard_score(MASKS[COUNTED], PIXELS.argmax(1)[COUNTED], average="macro"),
    ),
    "wer": ("wer text_heard text_said", "", jiwer.wer(SAID, HEARD)),
    "wer_plain": (
        "wer text_heard text_said",
        "lowercase = true\nremove_punctuation = true",
        jiwer.wer(PLAIN(SAID), PLAIN(HEARD)),
    ),
    "cer": ("cer text_heard text_said", "", jiwer.cer(SAID, HEARD)),
    "psnr": ("psnr noisy clean", "", each_picture(peak_signal_noise_ratio)),
    "psnr_y": (
        "psnr noisy clean",
        "luma = true\nborder = 2",
        each_picture(peak_signal_noise_ratio, luma),
    ),
    "ssim": ("ssim noisy clean", "", each_picture(structural_similarity, channel_axis=0)),
    "ssim_wang": (
        "ssim noisy clean",
        "gaussian = true",
        each_picture(structural_similarity, channel_axis=0, **WANG),
    ),
    "frechet": ("frechet wide tag_scores", "", frechet(ARRAYS["wide"], TAG_SCORES)),
}


def table(name, keys, options=""):
    kind, prediction, target = keys.split()
    return (
        f'[metrics.{name}]\ntype = "{kind}"\nprediction = "{prediction}"\ntarget = "{target}"\n'
        f"{options}\n"
    )


def evaluate(recipe, *words, **options):
    return json.loads(lockstep("eval", recipe, "--json", *words, **options).stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a store for each array, and `data.toml`, which pairs them all."""
    folder = tmp_path_factory.mktemp("metrics")
    np.save(folder / "labels.npy", LABELS)
    rows = [{"name": str(i), "said": SAID[i], "heard": HEARD[i]} for i in range(ITEMS)]
    (folder / "texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    more = {"scores": ["--labels", "labels.npy"], "text": ["--metadata", "texts.jsonl"]}
    recipe = "run = { micro_batch = 5, threads = 1 }\n"
    for name, array in {**ARRAYS, "text": LOGITS}.items():
        np.save(folder / f"{name}.npy", array)
        lockstep("pack", "arrays", f"{name}.npy", name, *more.get(name, []), cwd=folder)
        recipe += f'[data.{name}]\nstore = "{name}"\n'
        recipe += "" if name == "scores" else 'paired_with = "scores"\n'
    recipe += 'fields = { said = "text", heard = "text" }\n'
    (folder / "data.toml").write_text(recipe)
    tables = [table(name, keys, options) for name, (keys, options, _) in CASES.items()]
    (folder / "all.toml").write_text(recipe + "".join(tables))
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return evaluate(folder / "all.toml", "--predictions", folder / "1.jsonl")


@pytest.mark.parametrize("name", CASES)
def test_a_metric_agrees_with_its_library(results, name):
    assert results["items"] == ITEMS
    assert results[f"validation/{name}"] == pytest.approx(CASES[name][2], abs=1e-9)
    interval = results["intervals"][f"validation/{name}"]
    assert interval["low"] < CASES[name][2] < interval["high"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_figure_has_the_same_bits_on_more_ranks(folder, results, ranks):
    file = folder / f"{ranks}.jsonl"
    assert evaluate(folder / "all.toml", "--predictions", file, ranks=ranks) == results
    assert file.read_text() == (folder / "1.jsonl").read_text()


def test_the_classes_and_their_confusion_are_those_of_scikit_learn(results):
    classes = results["classes"]["validation/f1"]
    assert classes["confusion"] == sk.confusion_matrix(LABELS, DECIDED).tolist()
    theirs = sk.precision_recall_fscore_support(LABELS, DECIDED, zero_division=0)
    for column, values in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
        assert [row[column] or 0 for row in classes["rows"]] == pytest.approx(values)
    areas = [row["ap"] for row in results["classes"]["validation/map"]["rows"]]
    assert areas == pytest.approx(sk.average_precision_score(TAGS, TAG_SCORES, average=None))


def test_the_interval_is_that_of_scipy_s_bootstrap(results):
    pairs = zip(CLEAN, NOISY, strict=True)
    each = np.array([peak_signal_noise_ratio(a, b, data_range=1) for a, b in pairs])
    low, high = scipy.stats.bootstrap(
        [each], np.mean, method="percentile", rng=0
    ).confidence_interval
    ours = results["intervals"]["validation/psnr"]
    assert (ours["low"], ours["high"]) == pytest.approx((low, high), abs=0.08 * (high - low))


def test_a_python_metric_gets_the_whole_set_and_the_same_resamples(folder, results):
    (folder / "own.py").write_text(
        "def exact(heard, said, words):\n"
        "    return sum(a.split()[:words] == b.split()[:words] for a, b in zip(heard, said))\n"
        "def auc(scores, tags):\n"
        "    above = scores[tags == 1][:, None] - scores[tags == 0]\n"
        "    return (above.sign().double().mean() + 1) / 2\n"
    )
    tables = [
        table("auc", "python tag_score tag", 'function = "own.py:auc"'),
        table("first", "python text_heard text_said", 'function = "own.py:exact"\nargs.words = 1'),
    ]
    (folder / "own.toml").write_text((folder / "data.toml").read_text() + "".join(tables))
    ours = evaluate(folder / "own.toml", ranks=2)
    assert ours["validation/auc"] == pytest.approx(CASES["auc_binary"][2], abs=1e-9)
    native = results["intervals"]["validation/auc_binary"]
    assert ours["intervals"]["validation/auc"] == pytest.approx(native)
    same = sum(a.split()[:1] == b.split()[:1] for a, b in zip(HEARD, SAID, strict=True))
    assert ours["validation/first"] == same > 0


def test_an_item_counts_once_however_its_crops_fall_and_another_table_goes_round(folder, tmp_path):
    """Each crop of four samples is taken as the scores of four classes."""
    random, crops = np.random.default_rng(1), [1, 3, 14, 2, 1, 4, 2]
    clips = [random.uniform(-0.9, 0.9, size=(count, 4)).astype("f4") for count in crops]
    for i, clip in enumerate(clips):
        (tmp_path / "clips" / "abcd"[i % 4]).mkdir(parents=True, exist_ok=True)
        soundfile.write(
            tmp_path / "clips" / "abcd"[i % 4] / f"{i}.wav", clip.ravel(), 8000, "FLOAT"
        )
    lockstep("pack", "audio", "clips", "store", "--labels", "folders", cwd=tmp_path)
    squeeze = 'injectors = [{ type = "squeeze", in = "clip", out = "logits", dim = 1 }]'
    (tmp_path / "recipe.toml").write_text(
        'run.micro_batch = 4\ndata.clip = { store = "store", crop = 4 }\n'
        f'data.scores.store = "{folder / "scores"}"\n'
        + table("clips", "auc logits clip_label", squeeze)
        + table("rows", "accuracy scores scores_label")
    )
    ours = evaluate(tmp_path / "recipe.toml", "--predictions", tmp_path / "items.jsonl", ranks=3)
    pooled = scipy.special.softmax([clip.astype("f8").mean(0) for clip in clips], 1)
    wanted = sk.roc_auc_score(np.arange(7) % 4, pooled, multi_class="ovr")
    assert ours["validation/clips"] == pytest.approx(wanted, abs=1e-9)
    assert ours["validation/rows"] == pytest.approx(CASES["accuracy"][2], abs=1e-9)
    assert len((tmp_path / "items.jsonl").read_text().splitlines()) == len(clips) + ITEMS

    cut = sets("data.clip.crop=8", "metrics.clips.type=f1")
    longer = lockstep("eval", tmp_path / "recipe.toml", *cut)
    assert "2 item(s) are left out" in longer.stderr
    assert "(2 left out)" in longer.stdout
