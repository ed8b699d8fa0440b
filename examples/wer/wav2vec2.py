"""What transformers' processor does before and after the model."""

from torch import Tensor
from transformers import AutoTokenizer


def normalise(speech: Tensor) -> Tensor:
    wave = speech[:, 0]
    variance = wave.var(1, correction=0, keepdim=True)
    return (wave - wave.mean(1, keepdim=True)) / (variance + 1e-7).sqrt()


class Decoder:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def __call__(self, logits: Tensor) -> dict[str, list[str]]:
        return {"decoded": self.tokenizer.batch_decode(logits.argmax(-1))}
