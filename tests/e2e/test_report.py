"""`lockstep inspect RUN RUN...`, and `lockstep report` in a real browser."""

import json
import re
import select
import shutil
import socket

import numpy as np
import pytest
from browser import firefox, problems
from classifier import RECIPE
from continuity import wait_for
from harness import ROOT, lockstep, metrics
from PIL import Image
from vocoder import Running, all_files, train

HOSTILE = "<img src=x onerror=problems.push(1)>\"'&amp;<!--<script>é"
CLOSING = "</script></td></style>" + HOSTILE  # A file's name can have no slash.
OLD_RUN = ROOT / "tests/fixtures/classifier-0.1.0/run"


def write_worst(run, step, table, names):
    worst = [{"name": name, "score": None, "prediction": CLOSING, "target": ""} for name in names]
    ranking = {"mode": "min", "table": table, "items": 9, "worst": worst}
    (run / "worst").mkdir(exist_ok=True)
    record = json.dumps({"step": step, "metrics": {CLOSING: ranking}})
    (run / f"worst/step-{step:09}.json").write_text(record)


def train_on_pictures(folder):
    for shade, label in enumerate(["dark", HOSTILE]):
        (folder / "pictures" / label).mkdir(parents=True)
        for number in range(4):
            pixels = np.full((300, 400, 3), 200 * shade + number, np.uint8)
            Image.fromarray(pixels).save(folder / "pictures" / label / f"{number}.png")
    lockstep("pack", "images", folder / "pictures", folder / "store", "--labels", "folders")
    data, network = "resize = [2, 2], validation = 0.5", "sizes = [12, 2]"
    (folder / "recipe.toml").write_text(RECIPE.format(data=data, network=network, kind="image"))
    name = f"phases.p.losses.0.name={json.dumps(CLOSING)}"
    train(folder / "recipe.toml", folder / HOSTILE, "run.steps=20", name)
    return folder / HOSTILE


def lengthen(run):
    """20,000 lines with one spike and one NaN, and the torn line of a job that was killed."""
    losses = {step: 10 / step**0.5 for step in range(1, 20_001)} | {12_345: 77.0, 5_000: None}
    lines = ({"kind": "train", "step": s, "time": s, "loss": loss} for s, loss in losses.items())
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"ki')
    return run


@pytest.fixture(scope="module")
def runs(speech, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    voice = folder / "voice"
    train(speech / "tiny.toml", voice, flags=["--stop-at", 4], code=75)
    write_worst(voice, 3, "speech", ["7.wav", "gone.wav"])
    return [voice, train_on_pictures(folder), lengthen(shutil.copytree(OLD_RUN, folder / "long"))]


def test_inspect_shows_what_differs_and_the_results(runs, speech, tmp_path):
    other = tmp_path / "other"
    train(speech / "tiny.toml", other, "phases.likelihood.optimizer.lr=0.002", "run.seed=1")
    shown = json.loads(lockstep("inspect", runs[0], other, "--json").stdout)
    assert shown["differences"] == {"phases.likelihood.optimizer.lr": [0.001, 0.002]}
    alone = json.loads(lockstep("inspect", other, "--json").stdout)
    assert shown["runs"][1] == {"name": "other", "path": str(other), **alone}

    text = lockstep("inspect", runs[0], other, env={"LC_ALL": "C"}).stdout
    losses = [
        f"{metrics(run, 'validation')[-1]['validation/loss']:.6g}" for run in (runs[0], other)
    ]
    for row in [
        ["run", "voice", "other"],
        ["status", "stopped", "finished"],
        ["step", "4 of 6", "6 of 6"],
        ["phases.likelihood.optimizer.lr", "0.001", "0.002"],
        ["validation/loss", *losses],
    ]:
        assert row in [re.split(r"  +", line.strip()) for line in text.splitlines()], text
    assert lockstep("inspect", *runs, env={"LC_ALL": "C"}).stdout.isascii()
    assert "not the folder of a run" in lockstep("inspect", other, speech / "store", code=2).stderr


def test_a_run_of_epochs_that_stopped_early_is_finished(runs, tmp_path):
    recipe = (runs[1].parent / "recipe.toml").read_text().replace("steps = 60", "epochs = 400")
    (runs[1].parent / "epochs.toml").write_text(recipe.replace("3e-2", "1e-30"))
    early = ["validation.every=2", 'run.early_stop={metric="validation/loss",patience=2}']
    train(runs[1].parent / "epochs.toml", tmp_path, *early)
    shown = json.loads(lockstep("inspect", tmp_path, runs[1], "--json").stdout)
    summary = shown["runs"][0]
    assert (summary["status"], summary["stopped_early"], summary["step"]) == ("finished", True, 6)
    assert summary["steps"] == metrics(tmp_path, "event")[0]["steps"] > 6
    assert "seconds_left" not in summary and "run.epoch_items" not in shown["differences"]


def test_a_report_reads_running_and_old_runs_and_keeps_to_its_size(runs, speech, tmp_path):
    def media_bytes(*flags):
        said = lockstep("report", *runs, "--out", tmp_path / "r.html", *flags).stderr
        return sum(
            map(len, re.findall(r'src="(data:[^"]*)', (tmp_path / "r.html").read_text()))
        ), said

    before = all_files(runs[0].parent)
    whole, said = media_bytes()
    assert whole > 20_000 and "left out" not in said and all_files(runs[0].parent) == before
    part, said = media_bytes("--media-mb", 0.02)
    assert 0 < part <= 20_000 and "left out" in said

    lost = shutil.copytree(runs[0], tmp_path / "lost")
    (lost / "recipe.toml").write_text(
        (lost / "recipe.toml").read_text().replace(str(speech), str(tmp_path))
    )
    with Running(speech / "tiny.toml", tmp_path / "live") as job:
        lockstep("report", job.run, OLD_RUN, lost, "--out", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert ">running<" in page and "The items cannot be shown" in page and "<b>7.wav</b>" in page


@pytest.fixture(scope="module")
def driver():
    with firefox() as driver:
        yield driver


@pytest.fixture(scope="module")
def report(runs):
    lockstep("report", *runs, "--out", runs[0].parent / "report.html")
    return runs[0].parent / "report.html"


@pytest.fixture
def page(driver, report):
    driver.get(report.as_uri())
    yield driver
    assert problems(driver) == []


def find(parent, selector):
    return parent.find_elements("css selector", selector)


def texts(parent, selector):
    return [element.get_property("textContent") for element in find(parent, selector)]


def test_hostile_text_is_shown_as_text(page):
    assert texts(page, "#legend .run") == ["voice", HOSTILE, "long"]
    assert f"p/loss/{CLOSING}" in texts(page, ".chart b")
    assert any(CLOSING in key for key in texts(page, "#recipes th"))
    assert CLOSING in texts(page, "#worst h3") and CLOSING in texts(page, "#worst dd")
    assert HOSTILE in texts(page, "#worst dd")
    assert any(name.startswith(f"{HOSTILE}/") for name in texts(page, "#worst b"))
    assert len(find(page, "script")) == 3 and not find(page, "[onerror]")


def test_the_policy_stops_other_scripts_and_requests(page):
    with socket.create_server(("127.0.0.1", 0)) as own:
        page.execute_script(
            """const script = document.createElement("script");
            script.textContent = "document.title = 'ran'";
            document.body.append(script);
            document.body.insertAdjacentHTML("beforeend", `<img src="${arguments[0]}">`);""",
            f"http://127.0.0.1:{own.getsockname()[1]}/a.png",
        )
        wait_for(lambda: {"script-src-elem", "img-src"} <= set(problems(page)), "two refusals", 20)
        assert select.select([own], [], [], 0)[0] == []
    assert page.title != "ran"
    page.refresh()


def test_pictures_decode_and_sounds_have_their_length(page):
    sizes = [
        (p.get_property("naturalWidth"), p.get_property("naturalHeight")) for p in find(page, "img")
    ]
    assert len(find(page, "#samples img")) == 1 and min(sizes) > (0, 0) and sizes[-1] == (256, 192)
    clips = find(page, "audio")
    wait_for(lambda: all(clip.get_property("readyState") for clip in clips), "the sounds", 30)
    seconds = [clip.get_property("duration") for clip in clips]
    assert len(seconds) > 1 and min(seconds) > 0
    assert seconds[-1] == pytest.approx((5000 + 333 * 7) / 22050, abs=1e-3)
    assert "no longer in the store" in texts(page, "#worst li .note")


def test_the_controls_work(page):
    from selenium.webdriver import ActionChains

    [chart] = [chart for chart in find(page, ".chart") if texts(chart, "b") == ["loss"]]
    [plot] = find(chart, ":scope > svg")
    page.execute_script("arguments[0].scrollIntoView({block: 'center'})", plot)

    def to_step(step):
        width = plot.rect["width"]
        offset = 54 + step / 20_000 * (width - 68) - width / 2
        return ActionChains(page, duration=0).move_to_element_with_offset(plot, round(offset), 0)

    assert texts(chart, ".step") == ["0", "5k", "10k", "15k", "20k"]
    assert "60" in texts(chart, ".value") and "× not finite" in texts(chart, ".note")[0]
    to_step(12_345).perform()
    assert re.search(
        r"long\s.*\ssteps 12,3\d\d to 12,3\d\d, from .* to 77", find(page, "#tip")[0].text
    )
    to_step(5_000).perform()
    assert "1 not finite" in find(page, "#tip")[0].text

    find(chart, "button")[0].click()
    assert {"0.1", "1", "10"} <= set(texts(chart, ".value"))
    find(chart, "button")[0].click()
    to_step(14_000).click_and_hold().perform()
    to_step(18_000).release().perform()
    assert "16k" in texts(chart, ".step") and "0.08" in texts(chart, ".value")
    find(page, "#all-steps")[0].click()
    find(page, "#outliers")[0].click()
    assert "60" not in texts(chart, ".value") and "∧ above the axis" in texts(chart, ".note")[0]

    line = find(chart, "[data-line='2'] .line")[0].get_attribute("d")
    find(page, "#smoothing")[0].click()
    assert find(chart, "[data-line='2'] .line")[0].get_attribute("d") != line
    find(page, "#legend input")[2].click()
    assert not find(chart, "[data-line='2']") and texts(chart, ".step")[-1] == "20"
    assert [cell.is_displayed() for cell in find(page, "#results thead th")] == [True, True, False]
