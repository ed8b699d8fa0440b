"""transformers' ViT and wav2vec2, unmodified, which lockstep and its peer both train.

Their weights are random, since the arithmetic is the same whatever they hold.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import ViTConfig, ViTForImageClassification, Wav2Vec2Config, Wav2Vec2ForCTC

SAMPLES_PER_LETTER = 1280  # This is 12.5 letters a second at 16 kHz, as in read speech.


def vit(**options: Any) -> nn.Module:
    return ViTForImageClassification(ViTConfig(**options))


def wav2vec2(**options: Any) -> nn.Module:
    """Has its convolutions frozen, as is usual in fine-tuning."""
    model = Wav2Vec2ForCTC(Wav2Vec2Config(**options))
    model.freeze_feature_encoder()
    return model


def with_transcript(speech: Tensor) -> tuple[Tensor, Tensor]:
    """From audio [B, 1, T], makes the input [B, T] and letters [B, L] of a likely length."""
    letters = torch.arange(speech.shape[-1] // SAMPLES_PER_LETTER) % 26 + 1
    wave = nn.functional.layer_norm(speech[:, 0], speech.shape[-1:])
    return wave, letters.repeat(len(speech), 1)
