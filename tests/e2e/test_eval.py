"""`lockstep eval`, and the metrics of a run."""

import csv
import json
import os
from pathlib import Path

import harness
import lockstep as package
import numpy as np
import pytest
import torch
from classifier import ANIMALS, lockstep, pack_rows, write_recipe
from devices import on_device
from harness import ROOT, SHARED_DATA, metrics, needs_shared
from safetensors.numpy import load_file, save_file

F1 = 'metrics.errors={ type = "f1", prediction = "scores", target = "x_label" }'
AUC = 'metrics.auc={ type = "auc", prediction = "scores", target = "x_label" }'
SLOWLY = ("run.steps=12", "validation.every=4", "phases.p.optimizer.lr=0.01")


def evaluate(line, *overrides, **options):
    return json.loads(lockstep(f"eval {line} --json", *overrides, **options).stdout)


def figures(line):
    return {key: value for key, value in line.items() if key.startswith("validation/")}


def contents(folder):
    return {
        file: (file.stat().st_mtime_ns, file.stat().st_size) for file in Path(folder).rglob("*")
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        pack_rows("store")
        pack_rows("test", [None, "dog", None, "owl"], count=46)
        write_recipe("validation = 0.215", "sizes = [16, 8, 4], ema = true")
        keep = ("checkpoint.keep_every=4", "checkpoint.best.metric=validation/errors")
        lockstep("train recipe.toml --run run", F1, AUC, *SLOWLY, *keep, ranks=2)
    return folder


@pytest.fixture
def run(trained, monkeypatch):
    monkeypatch.chdir(trained)


def test_it_repeats_what_the_run_logged_and_leaves_the_run_alone(run):
    before, lines = contents("run"), metrics("run", "validation")
    for line, ranks in zip(lines, (None, 3, None), strict=True):
        found = evaluate(f"run@{line['step']}", ranks=ranks)
        assert figures(found) == figures(line)
        assert (found["items"], found["weights"]) == (43, {"net": "ema"})
    assert figures(evaluate("run --raw")) != figures(lines[-1])
    assert contents("run") == before


def test_the_best_step_follows_the_metric_s_type_and_not_its_name(run):
    lines = metrics("run", "validation")
    best = max(lines, key=lambda line: line["validation/errors"])
    assert best["validation/errors"] > lines[0]["validation/errors"]
    assert evaluate("run@best")["step"] == best["step"]


def test_a_plateau_and_an_early_stop_see_a_rising_metric_as_a_gain(run, tmp_path):
    followed = 'metric = "validation/errors", patience'
    stop = f"run.early_stop={{ {followed} = 1 }}"
    plateau = f'phases.p.schedule={{ type = "plateau", {followed} = 0 }}'
    lockstep(f"train recipe.toml --run {tmp_path}/run", F1, *SLOWLY, stop, plateau)
    values = [line["validation/errors"] for line in metrics(tmp_path / "run", "validation")]
    assert values[0] < values[1] < values[2]
    assert "plateau" not in [line["event"] for line in metrics(tmp_path / "run", "event")]


def test_another_store_keeps_the_run_s_classes_and_needs_no_other(run, tmp_path):
    os.rename("store", "away")
    try:
        file = tmp_path / "items.csv"
        # Two of the three ranks have no micro-batch.
        line = f"run --raw --data x=test --predictions {file}"
        found = evaluate(line, "run.micro_batch=50", ranks=3)
    finally:
        os.rename("away", "store")
    rows = list(csv.DictReader(file.open()))
    assert found["items"] == len(rows) == 23
    assert [(row["item"], row["target"]) for row in rows] == [
        (str(i), ("dog", "owl")[i % 2]) for i in range(23)
    ]
    right = np.mean([row["prediction"] == row["target"] for row in rows])
    assert found["validation/accuracy"] == pytest.approx(right) and right > 0.5
    losses = [float(row["cross_entropy"]) for row in rows]
    assert found["validation/loss"] == pytest.approx(np.mean(losses))
    classes = found["classes"]["validation/errors"]["rows"]
    assert [(row["class"], row["support"]) for row in classes] == list(
        zip(ANIMALS, (0, 12, 0, 11), strict=True)
    )

    # A recipe that names the run's weights numbers the classes in the same way.
    named = 'networks.net.weights={ from = "run", ema = false }'
    again = evaluate("recipe.toml --data x=test", named)
    assert again["validation/loss"] == pytest.approx(found["validation/loss"])
    assert set(again["classes"]) == set(again["intervals"]) == {"validation/accuracy"}


@pytest.mark.parametrize("labels", ["x_label", "x_animal"])
def test_weights_that_record_no_classes_take_those_of_the_recipe_s_store(run, tmp_path, labels):
    for name in ("store", "test"):
        table = f"--labels {name}.csv --metadata {tmp_path}/{name}.csv"
        rows = Path(f"{name}.csv").read_text().replace("name,label", "name,animal")
        (tmp_path / f"{name}.csv").write_text(rows)
        lockstep(f"pack arrays {name}.npy {tmp_path / name} {table}")
    lockstep(f"export run --raw --out {tmp_path}/export.safetensors")
    save_file(load_file(tmp_path / "export.safetensors"), tmp_path / "plain.safetensors")
    line = f"recipe.toml --data x={tmp_path}/test"
    settings = (
        f"networks.net.weights={tmp_path}/plain.safetensors",
        "networks.net.ema=false",
        "data.x.fields.animal=class",
        f"phases.p.losses.cross_entropy.labels={labels}",
    )
    found = evaluate(line, *settings, f"data.x.store={tmp_path}/store", "data.x.validation=lost")
    wanted = evaluate("run --raw --data x=test")
    assert found["validation/loss"] == pytest.approx(wanted["validation/loss"])
    lost = lockstep(f"eval {line}", *settings, "data.x.store=lost", code=2)
    assert "know them only by number" in lost.stderr


def test_the_text_has_the_figures_the_classes_and_the_matrix(run):
    found, text = evaluate("run"), lockstep("eval run").stdout
    lines = [line.split() for line in text.splitlines()]
    low, high, _ = found["intervals"]["validation/errors"].values()
    shown = [f"{found['validation/errors']:.4f}", f"{low:.4f}", "to", f"{high:.4f}"]
    assert ["validation/errors", *shown] in lines
    matrix = found["classes"]["validation/errors"]["confusion"]
    assert ["dog", *(str(count or ".") for count in matrix[1])] in lines


def test_each_validation_keeps_its_worst_items(run, tmp_path):
    lockstep(f"eval run@4 --predictions {tmp_path}/all.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "all.jsonl").open()]
    rows.sort(key=lambda row: (row["errors/score"], -row["cross_entropy"]))
    kept = json.loads(Path("run/worst/step-000000004.json").read_text())["metrics"]
    assert [(item["name"], item["prediction"]) for item in kept["validation/errors"]["worst"]] == [
        (row["item"], row["prediction"]) for row in rows[:32]
    ]


def test_a_metric_takes_a_name_from_a_loss_aloud(classifier):
    top3 = F1.replace("errors", "accuracy").replace('"f1"', '"accuracy", top_k = 3')
    log = lockstep("train recipe.toml --run run", top3, "run.steps=1").stderr
    line = metrics("run", "validation")[0]
    assert line["validation/accuracy"] > line["validation/p/accuracy"]
    assert "phase p's own is validation/p/accuracy" in log

    # A best value of top-3 accuracy is no match for top-1 accuracy.
    follow = "checkpoint.best.metric=validation/accuracy"
    lockstep("train --run run", follow, "run.steps=2")
    lockstep("train --run run", "metrics.accuracy.top_k=1", "run.steps=3")
    first, second = (line["validation/accuracy"] for line in metrics("run", "validation")[1:])
    assert second < first
    assert evaluate("run@best")["step"] == 3


@pytest.mark.parametrize(
    ("line", "overrides", "message"),
    [
        ("eval run --data y=test", [], "no data table 'y'"),
        ("eval run --data test", [], "must be written KEY=STORE"),
        ("eval run --predictions test.csv", [], "is not a file of predictions"),
        ("eval run --predictions items.xlsx", [], "must end in .csv, .tsv or .jsonl"),
        ("eval run", ["networks.net.weights=run@4"], "the weights are the run's"),
        ("eval recipe.toml", [], "'net' has no weights"),
        ("eval run", ["metrics.auc.prediction=score"], "did you mean 'scores'"),
        ("check recipe.toml", [F1, "metrics.errors.target=y"], "metrics.errors: reads 'y'"),
        ("check recipe.toml", [F1, "metrics.errors.type=wer"], "must be a list of texts"),
        ("train recipe.toml --run new", [F1, "metrics.errors.target=y"], "reads 'y'"),
    ],
)
def test_a_mistake_is_named(run, line, overrides, message):
    assert message in lockstep(line, *overrides, code=2).stderr
    assert not Path("new").exists()


def test_a_device_gives_the_same_figures(run):
    found = json.loads(on_device("eval", "run", "--json", ranks=2).stdout)
    assert figures(found) == pytest.approx(figures(metrics("run", "validation")[-1]), rel=1e-5)


def test_a_script_evaluates_its_own_module_and_then_a_run_of_it(run, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 4)

    def margin(scores, labels):
        return scores.gather(1, labels[:, None]).mean()

    recipe = {
        "run": {"steps": 3, "batch": 8, "micro_batch": 8, "threads": 1},
        "data": {"x": {"store": "store", "validation": 0.1}},
        "phases": [
            {
                "name": "p",
                "trains": ["net"],
                "optimizer": {"type": "sgd", "lr": 0.1},
                "injectors": [{"type": "generator", "generator": "net", "in": "x", "out": "y"}],
                "losses": [{"type": "cross_entropy", "logits": "y", "labels": "x_label"}],
            }
        ],
        "metrics": {
            "margin": {"type": "python", "function": margin, "prediction": "y", "target": "x_label"}
        },
    }
    given = {"networks": {"net": model}}
    found = package.evaluate(recipe, data={"x": "store"}, resamples=0, **given)
    wanted = margin(model(torch.from_numpy(np.load("store.npy"))), torch.arange(200) % 4)
    assert (found["items"], found["intervals"]) == (200, {})
    assert found["validation/margin"] == pytest.approx(wanted.item(), abs=1e-6)

    best = {"checkpoint.best.metric": "validation/margin"}
    with pytest.raises(package.InputError, match="must say which is better"):
        package.train(recipe, tmp_path / "run", set=best, **given)
    result = package.train(
        recipe, tmp_path / "run", set=best | {"metrics.margin.mode": "max"}, **given
    )
    fresh = {"net": torch.nn.Linear(16, 4)}
    found = package.evaluate(
        tmp_path / "run", networks=fresh, set={"metrics.margin.function": margin}
    )
    assert figures(found) == result.validation


@needs_shared
@pytest.mark.skipif("LOCKSTEP_SLOW_TESTS" not in os.environ, reason="needs LOCKSTEP_SLOW_TESTS=1")
def test_wav2vec2_has_the_word_error_rate_of_transformers_and_jiwer(tmp_path):
    import jiwer
    import transformers
    from test_python_examples import require_model

    name, table = "facebook/wav2vec2-base-960h", SHARED_DATA / "transcripts" / "ljspeech.csv"
    require_model(name)
    options = ("--sample-rate", 16000, "--metadata", table, "--columns", "name,raw,text")
    harness.lockstep("pack", "audio", SHARED_DATA / "speech", tmp_path / "lj", *options)
    recipe = ROOT / "examples" / "wer" / "recipe.toml"
    found = evaluate(f"{recipe} --data speech={tmp_path / 'lj'}", "run.threads=1", timeout=1200)

    torch.set_num_threads(1)
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForCTC.from_pretrained(name).eval()
    clips, said, heard = package.StoreDataset(tmp_path / "lj"), [], []
    for clip, _, text in (line.split("|") for line in table.read_text().splitlines()):
        wave = clips[clips.index(f"{clip}.wav")][0][0].numpy()
        inputs = processor(wave, sampling_rate=16000, return_tensors="pt")
        with torch.no_grad():
            heard += processor.batch_decode(model(**inputs).logits.argmax(-1))
        said.append(text)
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    print(found)
    assert found["items"] == len(said)
    assert found["validation/wer"] == pytest.approx(jiwer.wer(plain(said), plain(heard)), abs=1e-9)
