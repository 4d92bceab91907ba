"""Decode an image with a diffusion VAE, through the backend and after `wn.patch`. It needs diffusers.

The weights are random. Without a GPU, a tiny VAE runs in Triton's interpreter and nothing is compiled.
"""

import os

import torch

import wavenorm as wn


@torch.no_grad()
def main() -> None:
    """Print the backend's decisions, and how far each way's image is from the original's."""
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    # This imports Triton, which reads that variable.
    from diffusers.models.autoencoders.vae import Decoder

    channels, layers, side = ((128, 256, 512, 512), 2, 64) if on_gpu else ((64,), 0, 4)
    # Convolutions are fastest in channels-last, which wavenorm's GroupNorm keeps and torch's does not.
    layout = {"device": "cuda" if on_gpu else "cpu", "memory_format": torch.channels_last}
    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * len(channels), channels, layers).to(**layout).eval()
    latents = torch.randn(1, 4, side, side).to(**layout)
    original = decoder(latents)

    print(wn.explain(decoder, (latents,)))
    images = {"backend": torch.compile(decoder, backend="wavenorm")(latents)} if on_gpu else {}

    report = wn.patch(decoder)
    images["patch"] = decoder(latents)
    print(report)

    for name, image in images.items():
        print(f"{name}: relative difference {(image - original).norm() / original.norm():.1e}")


if __name__ == "__main__":
    main()
