"""Public architectures, unmodified but tiny, each with its inputs and its loss.

A builder takes `p`, the rate of every kind of randomness that its model has. It imports its own
library, because that takes seconds and pytest needs only the names.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.functional import cross_entropy, interpolate, mse_loss

CLASSES = 4
SAMPLE_SIZE = 3 * 16 * 16
VOCABULARY = 32


@dataclass(frozen=True)
class Case:
    builder: Callable
    inputs: Callable  # Makes a tuple of arguments, or a dict of keywords, from (x, label).
    out: tuple = ("loss",)
    loss: Callable | None = None  # Takes (*out, x, label). None takes the model's own loss.
    lr: float = 0.02
    drift: float = 0.01  # A tensor may differ from PyTorch's by this fraction of its movement.
    random: bool = True  # Whether the model can draw random numbers at all.
    random_args: dict = field(default_factory=dict)  # Keywords that make a call draw them.

    def build(self, random):
        """Gives the same weights on every call, with randomness on or off."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.builder(0.25 if random else 0.0)


ZOO = {}


def case(*args, **options):
    def register(builder):
        ZOO[builder.__name__] = Case(builder, *args, **options)
        return builder

    return register


def samples(count):
    """Rows of noise and their labels, from which every kind of input below is made."""
    random = np.random.default_rng(0)
    # The classes are uneven, so that five steps can learn something.
    labels = random.choice(CLASSES, count, p=[0.55, 0.25, 0.1, 0.1])
    return random.normal(size=(count, SAMPLE_SIZE)).astype("f4"), labels


def picture(x, side=16):
    return interpolate(x.view(-1, 3, 16, 16), size=side, mode="bilinear")


def tokens(x, length=8):
    """Tokens 0 to 2 are left out, since models keep them for padding and the like."""
    return (x[:, :length].abs() * 1000).long() % (VOCABULARY - 3) + 3


def frames(x):
    return x.view(-1, 48, 16)


def pictures(side):
    return lambda x, label: (picture(x, side),)


def text(x, label):
    return {"input_ids": tokens(x), "labels": tokens(x)}


def transcribed(x, label):
    return {"input_features": frames(x).mT, "labels": tokens(x)}


def noisy(x, label):
    return {"sample": picture(x, 8), "timestep": label * 100}


def classify(logits, x, label):
    return cross_entropy(logits, label)


def classify_each_place(scores, x, label):
    return cross_entropy(scores.flatten(2).mean(2), label)


def reconstruct(made, x, label):
    return mse_loss(made.flatten(1), x[:, : made[0].numel()])


def classifier(side, **options):
    return case(pictures(side), ("logits",), classify, **options)


# torchvision


def classify_thrice(logits, second, first, x, label):
    return sum(cross_entropy(scores, label) for scores in (logits, second, first)) / 3


# Rounding flips a few of its many ReLUs, and a late channel has only 40 values in all five steps.
@case(pictures(32), ("logits", "aux_logits2", "aux_logits1"), classify_thrice, drift=0.25)
def googlenet(p):
    from torchvision.models import GoogLeNet

    model = GoogLeNet(CLASSES, init_weights=False, dropout=p, dropout_aux=p)
    # Normalising two values, 20 layers deep, would make even PyTorch's order of summation matter.
    # At an eps of 0.1, a change of 1e-7 in the first weights still moves its fifth loss by 1e-3.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps = 0.3
    return model


@classifier(16)
def efficientnet(p):
    from torchvision.models.efficientnet import EfficientNet, FusedMBConvConfig, MBConvConfig

    stages = [FusedMBConvConfig(1, 3, 1, 8, 8, 1), MBConvConfig(2, 3, 2, 8, 16, 2)]
    return EfficientNet(stages, p, p, CLASSES, last_channel=32)


@classifier(16)
def densenet_checkpointed(p):
    from torchvision.models import DenseNet

    return DenseNet(4, (2, 2), 8, 2, p, CLASSES, memory_efficient=True)


@classifier(16)
def swin(p):
    from torchvision.models import SwinTransformer

    return SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], 2.0, p, p, p, CLASSES)


@case(pictures(16), ("out",), classify_each_place, random=False)
def lraspp(p):
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation import LRASPP

    backbone = IntermediateLayerGetter(efficientnet(0.0).features, {"1": "low", "3": "high"})
    return LRASPP(backbone, 8, 32, CLASSES, inter_channels=8)


def boxed(x, label):
    box = torch.tensor([[1.0, 2.0, 9.0, 10.0]])
    targets = [{"boxes": box + one, "labels": one[None]} for one in label]
    return {"images": list(picture(x)), "targets": targets}


def detect(classification, regression, x, label):
    return classification + regression


@case(boxed, ("classification", "bbox_regression"), detect, lr=2e-3, random=False)
def retinanet(p):
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = efficientnet(0.0).features
    backbone.out_channels = 32
    return RetinaNet(backbone, CLASSES, 16, 16, anchor_generator=AnchorGenerator(((8,),)))


# timm


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=CLASSES, **options)


@classifier(16)
def resnet(p):
    sizes = dict(channels=(8, 8, 16, 16), stem_width=8, output_stride=8)
    return from_timm("resnet10t", **sizes, drop_rate=p, drop_path_rate=p)


@classifier(16)
def vit(p):
    sizes = dict(img_size=16, patch_size=4, embed_dim=16, depth=2, num_heads=2)
    return from_timm("vit_tiny_patch16_224", **sizes, drop_path_rate=p, patch_drop_rate=p)


@classifier(16)
def eva(p):
    sizes = dict(img_size=16, patch_size=4, embed_dim=16, depth=2, num_heads=2)
    return from_timm("eva02_tiny_patch14_224", **sizes, proj_drop_rate=p, drop_rate=p)


@classifier(32)
def convnext_checkpointed(p):
    sizes = dict(depths=(1, 1, 2, 1), dims=(8, 8, 16, 16))
    model = from_timm("convnextv2_atto", **sizes, drop_path_rate=p, drop_rate=p)
    model.set_grad_checkpointing()
    return model


@classifier(32)
def nfnet(p):
    return from_timm("test_nfnet", drop_path_rate=p, drop_rate=p)


# torchaudio


def reconstruct_first(made, lengths, x, label):
    return reconstruct(made, x, label)


def padded_frames(x, label):
    return frames(x), 48 - 4 * (label - label.min())


@case(padded_frames, ("encoded", "lengths"), reconstruct_first)
def conformer(p):
    from torchaudio.models import Conformer

    return Conformer(16, 2, 32, 2, 3, dropout=p)


@case(lambda x, label: (frames(x)[:, None, :12],), ("scores",), reconstruct)
def deepspeech(p):
    from torchaudio.models import DeepSpeech

    return DeepSpeech(16, 16, CLASSES, dropout=p)


def wave_and_mel(x, label):
    return {"waveform": x[:, None, :16], "specgram": frames(x)[:, None, :8, :6]}


@case(wave_and_mel, ("scores",), reconstruct, lr=0.1, random=False)
def wavernn(p):
    from torchaudio.models import WaveRNN

    return WaveRNN([2, 2], 8, 4, 1, 16, 16, kernel_size=3, n_freq=8, n_hidden=8, n_output=8)


@case(lambda x, label: (x[:, None, :128],), ("sources",), reconstruct, random=False)
def conv_tasnet(p):
    from torchaudio.models import ConvTasNet

    return ConvTasNet(2, 8, 16, 3, 8, 16, msk_num_layers=2, msk_num_stacks=1)


# transformers

ENCODER = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
WORDS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def from_transformers(name, reentrant=None, **options):
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**options))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@case(text)
def bert_tied(p):
    rates = dict(hidden_dropout_prob=p, attention_probs_dropout_prob=p)
    return from_transformers("BertForMaskedLM", **ENCODER, **WORDS, **rates)


@case(text)
def gpt2_reentrant(p):
    sizes = dict(n_embd=16, n_layer=2, n_head=2, n_positions=8)
    rates = dict(resid_pdrop=p, embd_pdrop=p, attn_pdrop=p)
    return from_transformers("GPT2LMHeadModel", reentrant=True, **sizes, **WORDS, **rates)


def llama(p, **options):
    return from_transformers("LlamaForCausalLM", **ENCODER, **WORDS, attention_dropout=p, **options)


@case(text, lr=0.1)
def llama_checkpointed(p):
    return llama(p, reentrant=False, num_key_value_heads=1)


@case(text, lr=0.1)
def mixtral(p):
    experts = dict(num_local_experts=4, num_key_value_heads=2, output_router_logits=True)
    rates = dict(attention_dropout=p, router_jitter_noise=p)
    return from_transformers("MixtralForCausalLM", **ENCODER, **WORDS, **experts, **rates)


@case(text, random=False)
def mamba(p):
    sizes = dict(hidden_size=16, state_size=4, num_hidden_layers=2, use_cache=False)
    return from_transformers("MambaForCausalLM", **sizes, **WORDS)


@case(text)
def t5_tied(p):
    sizes = dict(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    return from_transformers("T5ForConditionalGeneration", **sizes, **WORDS, dropout_rate=p)


@case(lambda x, label: {"input_values": x[:, :256], "labels": tokens(x)}, lr=5e-3)
def wav2vec2(p):
    """Has weight norm. It draws only for SpecAugment, from NumPy, and for LayerDrop."""
    sizes = dict(conv_dim=(8, 8), conv_kernel=(8, 4), conv_stride=(4, 4))
    sizes |= dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
    rates = {f"{part}_dropout": 0.0 for part in ("hidden", "activation", "attention", "final")}
    rates |= dict(layerdrop=p, apply_spec_augment=p > 0, mask_time_prob=0.3, mask_time_length=2)
    options = dict(**ENCODER, **WORDS, **sizes, **rates, ctc_loss_reduction="mean")
    return from_transformers("Wav2Vec2ForCTC", **options)


@case(transcribed)
def whisper(p):
    sizes = dict(d_model=16, num_mel_bins=16, max_source_positions=24, max_target_positions=8)
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}
    rates = dict(dropout=p, decoder_layerdrop=p, apply_spec_augment=p > 0, mask_time_length=2)
    options = dict(**sizes, **WORDS, **rates, decoder_start_token_id=1)
    return from_transformers("WhisperForConditionalGeneration", **options)


def captioned(x, label):
    return {"input_ids": tokens(x), "pixel_values": picture(x), "return_loss": True}


@case(captioned, lr=1e-3)
def clip(p):
    words = dict(**ENCODER, **WORDS, attention_dropout=p)
    vision = dict(**ENCODER, image_size=16, patch_size=8, attention_dropout=p)
    return from_transformers("CLIPModel", text_config=words, vision_config=vision, projection_dim=8)


# diffusers

UNET = dict(block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=2)


@case(noisy, ("sample",), reconstruct)
def unet(p):
    from diffusers import UNet2DModel

    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    return UNet2DModel(8, down_block_types=down, up_block_types=up, dropout=p, **UNET)


def noisy_with_class(x, label):
    return {"hidden_states": picture(x, 8), "timestep": label * 100, "class_labels": label}


@case(noisy_with_class, ("sample",), reconstruct)
def dit(p):
    from diffusers import DiTTransformer2DModel

    sizes = dict(num_layers=2, sample_size=8, num_embeds_ada_norm=CLASSES)
    model = DiTTransformer2DModel(2, 8, 3, 3, dropout=p, **sizes)
    for block in model.transformer_blocks:  # The rate of dropping labels has no argument.
        block.norm1.emb.class_embedder.dropout_prob = p
    return model


@case(pictures(8), ("sample",), reconstruct, random_args={"sample_posterior": True})
def autoencoder_kl(p):
    from diffusers import AutoencoderKL

    down, up = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
    return AutoencoderKL(down_block_types=down, up_block_types=up, **UNET)


# peft


def with_lora(base, p):
    from peft import LoraConfig, get_peft_model

    options = dict(r=2, lora_dropout=p, init_lora_weights=False, modules_to_save=["lm_head"])
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **options))


@case(text, lr=0.2)
def lora_llama(p):
    return with_lora(llama(p), p)


@case(transcribed, lr=0.2)
def dora_whisper(p):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, lora_dropout=p, target_modules=["v_proj", "fc2"], use_dora=True)
    return get_peft_model(whisper(p), config)
