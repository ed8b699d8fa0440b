"""Models of other libraries are fine-tuned, resumed, exported and loaded in their own library.

This file is also the script that does all the training, so that the libraries are imported once.
"""

import copy
import sys
import traceback
from pathlib import Path

import pytest
import torch
from harness import lockstep, metrics
from own_code import losses, pack_rows
from safetensors.torch import load_file
from test_python_zoo import LABELS, ROWS, STEPS, recipe, run_script
from zoo import ZOO, llama, with_lora

BACKBONE = ["conv1.*", "bn1.*", "layer*"]
LAST = Path("checkpoints", f"step-{STEPS:09}")


def load_llama(base):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(base)


def make_lora(base):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return with_lora(load_llama(base), 0.25)


def make_resnet(base):
    model = ZOO["resnet"].build(random=True)
    model.load_state_dict(torch.load(base))
    return model


def pretrained(name, folder):
    """Saves a base model, and returns the table of a network that starts from it."""
    base = str(folder / "base")
    if name == "resnet":
        torch.save(ZOO[name].build(random=True).state_dict(), base)
        return {"factory": make_resnet, "args": {"base": base}, "freeze": BACKBONE}
    if name == "lora_llama":
        llama(0.25).save_pretrained(base)
        return {"factory": make_lora, "args": {"base": base}}
    ZOO[name].build(random=True).save_pretrained(base)
    loader = {"bert_tied": "transformers:AutoModelForMaskedLM", "unet": "diffusers:UNet2DModel"}
    args = {"pretrained_model_name_or_path": base}
    return {"factory": f"{loader[name]}.from_pretrained", "args": args}


def load(name, folder, export=None):
    """Loads the base model, or an export, as its library's users do."""
    base = folder / "base"
    if name == "bert_tied":
        from transformers import AutoModelForMaskedLM

        return AutoModelForMaskedLM.from_pretrained(export or base)
    if name == "unet":
        from diffusers import UNet2DModel

        return UNet2DModel.from_pretrained(export or base)
    if name == "lora_llama":
        from peft import PeftModel

        return PeftModel.from_pretrained(load_llama(base), export) if export else make_lora(base)
    if export is None:
        model = make_resnet(base).requires_grad_(False)
        model.fc.requires_grad_(True)
        return model
    model = ZOO[name].build(random=False)
    model.load_state_dict(load_file(export))
    return model


@torch.no_grad()
def output(name, model):
    inputs = ZOO[name].inputs(ROWS[:4], LABELS[:4])
    if name == "resnet":
        return model.eval()(*inputs)
    return model.eval()(**inputs)["sample" if name == "unet" else "logits"]


def train(name, run, table=None, module=None, steps=STEPS):
    import lockstep

    tables = recipe(ZOO[name], run.parents[1] / "store", random=True)
    tables["run"]["steps"] = steps
    if module is None:
        lockstep.train({**tables, "networks": {"model": {"type": "python", **table}}}, run)
    else:
        lockstep.train(tables, run, networks={"model": module})


def fine_tune(folder, name):
    """Trains a factory's model, and also a given module, whose outputs are what to expect."""
    train(name, folder / "factory", pretrained(name, folder))
    module = load(name, folder)
    before = output(name, module)
    train(name, folder / "module", module=module)
    torch.save({"before": before, "after": output(name, module)}, folder / "outputs.pt")


def change_base(name, base):
    """Moves one number of one frozen weight."""
    model = make_resnet(base) if name == "resnet" else load_llama(base)
    with torch.no_grad():
        next(model.parameters()).view(-1)[-1] += 1e-3
    if name == "resnet":
        torch.save(model.state_dict(), base)
    else:
        model.save_pretrained(base)


def resume(folder, name):
    import lockstep

    table = pretrained(name, folder)
    train(name, folder / "whole", table)
    for run, steps in (("resumed", 2), ("resumed", STEPS), ("changed", 2)):
        train(name, folder / run, table, steps=steps)
    change_base(name, folder / "base")
    try:
        train(name, folder / "changed", table)
    except lockstep.InputError as error:
        (folder / "refusal").write_text(str(error))


def recompute(folder, name):
    """The decoder keeps its default of filling a cache, which a second call must not disturb."""
    first = llama(0.25)
    for run in ("kept", "recomputed"):
        calls = []

        def factory(calls=calls):
            model = copy.deepcopy(first)
            model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
            return model

        train(name, folder / run, {"factory": factory, "recompute": run == "recomputed"})
        (folder / f"{run}.calls").write_text(str(len(calls)))


EXPORTED = ["bert_tied", "unet", "resnet", "lora_llama"]
PARTLY_FROZEN = ["resnet", "lora_llama"]
JOBS = {fine_tune: EXPORTED, resume: PARTLY_FROZEN, recompute: ["llama_checkpointed"]}


def main(root):
    torch.manual_seed(0)
    for job, names in JOBS.items():
        for name in names:
            folder = Path(root, f"{job.__name__}-{name}")
            folder.mkdir()
            try:
                job(folder, name)
            except Exception:
                (folder / "failure").write_text(traceback.format_exc())


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    pack_rows(root, ROWS, LABELS)
    script = run_script(__file__, root)
    assert script.returncode == 0, script.stdout + script.stderr

    def look_up(job, name):
        folder = root / f"{job.__name__}-{name}"
        if (folder / "failure").exists():
            pytest.fail((folder / "failure").read_text(), pytrace=False)
        return folder

    return look_up


@pytest.mark.parametrize("run", ["factory", "module"])
@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_loads_in_its_own_library(result, name, run, tmp_path):
    folder = result(fine_tune, name)
    export = f"{tmp_path}/model" + (".safetensors" if name == "resnet" else "/")
    lockstep("export", folder / run, "--out", export)
    expected = torch.load(folder / "outputs.pt")
    assert (expected["after"] - expected["before"]).abs().max() > 1e-2
    # Libraries load weights at other addresses, where some kernels round differently.
    loaded = output(name, load(name, folder, export))
    torch.testing.assert_close(loaded, expected["after"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", PARTLY_FROZEN)
def test_a_checkpoint_holds_no_frozen_weights(result, name):
    folder = result(fine_tune, name)
    model, run = load(name, folder), folder / "factory"
    frozen = {key for key, value in model.named_parameters() if not value.requires_grad}
    assert frozen
    kept = load_file(run / LAST / "network.model.safetensors")
    assert kept.keys() == model.state_dict().keys() - frozen
    for file in run.glob("checkpoints/*/*.safetensors"):
        assert not [key for key in load_file(file) if any(one in key for one in frozen)], file
    copies = [file.name for file in run.glob("*.safetensors")]
    assert copies == (["frozen.model.safetensors"] if name == "resnet" else [])


@pytest.mark.parametrize("name", PARTLY_FROZEN)
def test_a_resume_gives_the_same_bits(result, name):
    folder = result(resume, name)
    whole, resumed = folder / "whole", folder / "resumed"
    assert [line["step"] for line in metrics(resumed, "event") if line["event"] == "resume"] == [2]
    assert losses(resumed) == losses(whole)
    for file in ("network.model.safetensors", "optimizer.learn.safetensors"):
        assert (resumed / LAST / file).read_bytes() == (whole / LAST / file).read_bytes(), file


@pytest.mark.parametrize("name", PARTLY_FROZEN)
def test_a_resume_over_changed_base_weights_is_refused(result, name):
    folder = result(resume, name)
    assert len(losses(folder / "changed")) == 2
    assert "frozen" in (folder / "refusal").read_text()


def test_recomputing_a_decoder_gives_the_same_losses(result):
    folder = result(recompute, "llama_checkpointed")
    kept, recomputed = (
        int((folder / f"{run}.calls").read_text()) for run in ("kept", "recomputed")
    )
    assert recomputed >= 1.5 * kept > 0
    assert losses(folder / "recomputed") == losses(folder / "kept")


if __name__ == "__main__":
    main(*sys.argv[1:])
