"""The calls on a GPU that are so small that `patch` would cost the host more than it saves the GPU.

torch's own norm modules are one op each, whose backward pass runs no Python. wavenorm's does, which costs up
to 250 µs more. And a fused block's guards cost about 100 µs.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from wavenorm._dispatch import modes
from wavenorm._runtime.torch_private import BatchNorm

TORCH_NORMS = tuple(f"torch.nn.modules.{name}" for name in ("normalization", "batchnorm", "instancenorm"))
TOO_SMALL = "in training, its input is so small that the kernels would cost the host more than they save"
BLOCK_TOO_SMALL = "its input is so small that fusing would cost the host more than it saves"

# The fewest values on which the kernels save the GPU about 60 µs. By docs/performance.md, they save about
# 4 ps a value where torch is at its best, and 13 ps or more elsewhere.
_MIN_VALUES, _MIN_VALUES_AT_TORCHS_BEST = 2**22, 2**24
# torch gives each row a block of threads, which narrower rows leave mostly idle.
_MIN_WIDTH = 512
# Below this many values in a block's input, a GPU waits for the host already.
_MIN_BLOCK_VALUES = 2**20
# Around a BatchNorm there are few launches to save, and in training its kernels cost the host more.
_MIN_BATCH_NORM_BLOCK_VALUES = 2**25
# With fewer images than this, the host usually sets a convolutional network's pace. A channels-last BatchNorm
# must then have so many values that the GPU saves all that the host spends.
_MIN_IMAGES, _MIN_VALUES_OF_FEW_IMAGES = 128, 2**26


def costs_the_host(module: torch.nn.Module, input: object) -> bool:
    """Return whether a call would cost the host more than it can save the GPU."""
    if type(input) is not Tensor or not (torch.is_grad_enabled() and input.requires_grad):
        return False
    return input.is_cuda and is_small(module, input) and not modes.switch("WAVENORM_STRICT")


def is_small(module: torch.nn.Module, input: Tensor) -> bool:
    """Return whether an input has too few values for a module's kernels to pay."""
    if input.is_nested or input.dim() < 2:
        return False
    count = input.numel()
    if isinstance(module, BatchNorm):
        return count < _MIN_VALUES or (input.stride(1) == 1 and _is_few(input, _MIN_VALUES_AT_TORCHS_BEST))
    # torch's GroupNorm and InstanceNorm cost the host as much as the kernels, and lose channels-last.
    if count >= _MIN_VALUES_AT_TORCHS_BEST or not isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm):
        return False
    return count < _MIN_VALUES or math.prod(module.normalized_shape) >= _MIN_WIDTH


def is_small_block(block: torch.nn.Module, arguments: Iterable[object]) -> bool:
    """Return whether a block's call has tensors on a GPU, and no large one."""
    # Each step of decoding runs this for every block, and `max` with a key would take twice as long.
    largest, most = None, -1
    for each in arguments:
        if isinstance(each, Tensor) and (count := each.numel()) > most and each.is_cuda:
            largest, most = each, count
    if largest is None or most < _MIN_BLOCK_VALUES:
        return largest is not None
    trains = torch.is_grad_enabled() and largest.dim() > 1 and not largest.is_nested
    few = trains and _is_few(largest, _MIN_BATCH_NORM_BLOCK_VALUES)
    return few and any(isinstance(each, BatchNorm) for each in block._modules.values())


def _is_few(images: Tensor, least: int) -> bool:
    """Return whether a BatchNorm's input has too few values, where a large batch would need `least`."""
    return images.numel() < (least if images.size(0) >= _MIN_IMAGES else _MIN_VALUES_OF_FEW_IMAGES)
