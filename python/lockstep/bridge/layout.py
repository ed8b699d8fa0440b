"""Describes how a model's own library saves it, so that an export needs no code.

The keys are those of `Layout` in src/run/layout.h.
"""

import copy
import re
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lockstep.bridge.module_state import ModuleState
from lockstep.bridge.watcher import warn


def _is(model: object, library: str, name: str) -> bool:
    return library in sys.modules and any(
        base.__name__ == name and base.__module__.startswith(f"{library}.")
        for base in type(model).__mro__
    )


def _saved_files(config: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return {file.name: file.read_text("utf-8") for file in Path(folder).iterdir()}


def _peft(model: Any, state: ModuleState, trainable: Collection[str]) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    if len(model.peft_config) > 1:
        return {}
    [(name, config)] = model.peft_config.items()
    keys = {x.data_ptr(): key for key, x in (state.parameters | state.buffers()).items()}
    adapter = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    if any(tensor.data_ptr() not in keys for tensor in adapter.values()):
        return {}  # It is computed, as a prompt's embedding is.
    exported = {key: keys[tensor.data_ptr()] for key, tensor in adapter.items()}
    # peft would leave out the base's own weights and statistics that train, but it loads them.
    rest = {*trainable, *state.buffers()} - set(exported.values())
    config = copy.deepcopy(config)
    config.inference_mode = True
    return {
        "library_weights": "adapter_model.safetensors",
        "library_keys": exported | {key: key for key in rest},
        "library_files": _saved_files(config),
        "is_adapter": True,
    }


def _transformers(model: Any, state: ModuleState) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    files = {"config.json": config.to_json_string()}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    # The library ties these again as it loads, and would not if the file had them.
    tied = getattr(model, "all_tied_weights_keys", None) or model._tied_weights_keys or ()
    keys = {k: v for k, v in state.state_dict.items() if not any(re.search(p, k) for p in tied)}
    kept = set(keys.values())
    keys |= {k: v for k, v in state.state_dict.items() if v not in kept}
    return {"library_weights": "model.safetensors", "library_keys": keys, "library_files": files}


def _library(model: Any, state: ModuleState, trainable: Collection[str]) -> dict[str, Any]:
    if _is(model, "peft", "PeftModel"):
        return _peft(model, state, trainable)
    if any("peft_config" in vars(part) for part in model.modules()):
        return {}  # Its library would load the folder without the adapter's layers.
    if _is(model, "transformers", "PreTrainedModel"):
        return _transformers(model, state)
    if not _is(model, "diffusers", "ModelMixin"):
        return {}
    return {
        "library_weights": "diffusion_pytorch_model.safetensors",
        "library_keys": state.state_dict,
        "library_files": {"config.json": model.to_json_string()},
    }


def layout(model: Any, state: ModuleState, trainable: Collection[str]) -> dict[str, Any]:
    try:
        library = _library(model, state, trainable)
    except Exception as error:  # A model that its library cannot save can still be trained.
        warn(
            f"{type(model).__name__} can be exported as a state_dict, but not as a folder: {error}"
        )
        library = {}
    return {"state_dict": state.state_dict, **library}
