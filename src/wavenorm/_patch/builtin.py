"""torch's own norm modules, which are one op each, and the calls that are better left to them.

Their backward pass runs no Python, and wavenorm's does. That costs the host up to 250 µs more for each norm.
"""

import math

import torch

from wavenorm._dispatch import modes
from wavenorm._runtime.torch_private import BatchNorm

TORCH_NORMS = tuple(f"torch.nn.modules.{name}" for name in ("normalization", "batchnorm", "instancenorm"))
TOO_SMALL = "in training, its input is so small that the kernels would cost the host more than they save"

# The fewest values on which the kernels save the GPU about 60 µs. By docs/performance.md, they save about
# 4 ps a value where torch is at its best, and 13 ps or more elsewhere.
_MIN_VALUES, _MIN_VALUES_AT_TORCHS_BEST = 2**22, 2**24
# torch gives each row a block of threads, which narrower rows leave mostly idle.
_MIN_WIDTH = 512


def costs_the_host(module: torch.nn.Module, input: object) -> bool:
    """Return whether a call would cost the host more than it can save the GPU."""
    if type(input) is not torch.Tensor or not (torch.is_grad_enabled() and input.requires_grad):
        return False
    return input.is_cuda and is_small(module, input) and not modes.switch("WAVENORM_STRICT")


def is_small(module: torch.nn.Module, input: torch.Tensor) -> bool:
    """Return whether an input has too few values for a module's kernels to pay."""
    if input.is_nested or input.dim() < 2 or (count := input.numel()) >= _MIN_VALUES_AT_TORCHS_BEST:
        return False
    if isinstance(module, BatchNorm):
        return count < _MIN_VALUES or input.stride(1) == 1
    # torch's GroupNorm and InstanceNorm cost the host as much as the kernels, and lose channels-last.
    if not isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm):
        return False
    return count < _MIN_VALUES or math.prod(module.normalized_shape) >= _MIN_WIDTH
