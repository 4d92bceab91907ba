"""Whole models with random weights, each as a step of training or inference."""

import dataclasses
from collections.abc import Callable

import torch

from wavenorm._cli.bench.diffusion_models import flux, unet, vae, wan
from wavenorm._cli.bench.image_models import convnext, resnet
from wavenorm._cli.bench.language_models import bert, gemma, qwen, qwen_8b


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model from `package`. Given `sizes` and whether to shrink it, `build` returns it and its input."""

    description: str
    package: str
    build: Callable[[int, int, bool], tuple[torch.nn.Module, torch.Tensor]]
    # The batch, and an image's side or the length of a sequence or video.
    sizes: tuple[int, int]
    trains: bool = True
    # The classes that torch.compile takes one at a time. With none, it takes the whole model.
    blocks: tuple[str, ...] = ()
    # Whether images are channels-last.
    channels_last: bool = True
    # Whether it stays in float32, and autocast brings in the dtype.
    autocasts: bool = False


WORKLOADS = {
    "vae-decode": Workload("a VAE decoder on one 1,024-pixel image", "diffusers", vae, (1, 1024), False),
    "vae-decode-default": Workload(
        "the same in the default layout", "diffusers", vae, (1, 1024), False, channels_last=False
    ),
    "vae-train": Workload("the decoder, training on 4 images of 512 pixels", "diffusers", vae, (4, 512)),
    "unet": Workload(
        "Stable Diffusion 1.5's UNet on 8 latents",
        "diffusers",
        unet,
        (8, 64),
        False,
        blocks=("ResnetBlock2D", "Transformer2DModel"),
    ),
    "flux": Workload(
        "2 double and 4 single blocks of FLUX on 4,096 + 512 tokens",
        "diffusers",
        flux,
        (1, 64),
        False,
        blocks=("FluxTransformerBlock", "FluxSingleTransformerBlock"),
    ),
    "wan": Workload(
        "4 blocks of Wan 1.3B on 2 x 7,800 tokens",
        "diffusers",
        wan,
        (2, 5),
        False,
        blocks=("WanTransformerBlock",),
    ),
    "resnet50": Workload("ResNet-50, training on 256 images", "torchvision", resnet, (256, 224)),
    "resnet50-64": Workload("the same on 64, where the host sets the pace", "torchvision", resnet, (64, 224)),
    "convnext": Workload("ConvNeXt-T, training on 128 images", "timm", convnext, (128, 224)),
    "bert-train": Workload(
        "BERT-base, training on 64 x 512 with dropout and autocast",
        "transformers",
        bert,
        (64, 512),
        blocks=("BertLayer",),
        autocasts=True,
    ),
    "qwen3-train": Workload(
        "Qwen3-0.6B's layers, training on 8 x 2,048",
        "transformers",
        qwen,
        (8, 2048),
        blocks=("Qwen3DecoderLayer",),
    ),
    "qwen3-token": Workload("the same, on one token", "transformers", qwen, (1, 1), False),
    "qwen3-8b-train": Workload(
        "4 layers of Qwen3 8B, training on 4 x 2,048",
        "transformers",
        qwen_8b,
        (4, 2048),
        blocks=("Qwen3DecoderLayer",),
    ),
    "gemma3-train": Workload(
        "12 layers of Gemma 3 1B, training on 8 x 1,024",
        "transformers",
        gemma,
        (8, 1024),
        blocks=("Gemma3DecoderLayer",),
    ),
}
