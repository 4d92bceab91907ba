"""Fused normalization kernels for PyTorch, on AMD and NVIDIA GPUs."""

from wavenorm import nn
from wavenorm._channels.functional import batch_norm, group_norm, instance_norm
from wavenorm._explain import plan
from wavenorm._plan import Plan
from wavenorm._rows.functional import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__version__ = "0.1.0"

__all__ = [
    "Plan",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "nn",
    "plan",
    "rms_norm",
]
