from functools import partial

import peft
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

WORDS = [" zero", " one", " two", " three", " four", " five", " six", " seven", " eight", " nine"]
processor = AutoProcessor.from_pretrained("openai/whisper-tiny", language="en", task="transcribe")


def whisper_with_lora() -> torch.nn.Module:
    whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return peft.get_peft_model(whisper, peft.LoraConfig(target_modules=".*decoder.*[qv]_proj"))


def prepare(speech: torch.Tensor, digits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    audio, text = list(speech[:, 0].cpu().numpy()), [WORDS[digit] for digit in digits]
    made = processor(audio=audio, text=text, sampling_rate=16000, return_tensors="pt")
    return made["input_features"], made["labels"][:, 1:]  # The model adds the first token itself.


def errors(heard: torch.Tensor, tokens: torch.Tensor) -> tuple[int, int]:
    read = partial(processor.decode, skip_special_tokens=True, normalize=True)
    return sum(read(a) != read(b) for a, b in zip(heard, tokens, strict=True)), len(heard)
