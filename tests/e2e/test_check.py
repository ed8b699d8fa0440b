"""`check`, and the reference pages that `list` writes."""

import pytest
from harness import CONFIGS, ROOT, lockstep, sets

KINDS = ["keys", "networks", "injectors", "losses", "optimizers", "schedules", "scalars"]


@pytest.mark.parametrize("recipe", sorted(path.stem for path in CONFIGS.glob("*.toml")))
def test_every_shipped_recipe_passes_without_its_files(recipe):
    report = lockstep("check", CONFIGS / f"{recipe}.toml", "--no-files").stdout
    assert "Skipped" in report and "the shapes:" not in report and "Exact mode" in report


def test_the_report_has_shapes_and_counts(speech):
    store = f"data.speech.store={speech / 'store'}"
    report = lockstep("check", "flowavenet-small", *sets(store), "--ranks", 2).stdout
    assert "917,540 parameters" in report and "mel float32 [2, 80, 17]" in report


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("phases.likelihood.injectors.mel.before=100000", "nothing has made at step 100,000"),
        ("phases.likelihood.injectors.log_p.no_grad=true", "no gradient of its losses"),
        ("phases.likelihood.injectors.mel.sampling_rate=16000", "16000"),
        ("infer.vocode.injectors.audio.method=synthesise", "did you mean 'synthesize'?"),
        ("networks.vocoder.freeze=['upsampler']", "matches no parameter"),
        ("samples.synthesis={kind='image',key='log_p'}", "samples.synthesis"),
        (
            "phases=[{name='late',after=150000,"
            "injectors=[{type='concatenate',in=['speech','mel'],dim=1,out='both'}]}]",
            "(at step 150,000)",
        ),
    ],
)
def test_what_would_stop_the_run_is_found(speech, override, message):
    result = lockstep("check", speech / "tiny.toml", *sets("run.steps=200000", override), code=2)
    assert message in result.stderr


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_pages_are_current(kind):
    page = ROOT / "docs" / "reference" / f"{kind}.md"
    cure = f"build/bin/lockstep list {kind} --markdown > docs/reference/{kind}.md"
    assert lockstep("list", kind, "--markdown").stdout == page.read_text(), f"run: {cure}"
