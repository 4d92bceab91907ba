"""The calls of `wavenorm.linear` with so many rows that it writes the weight out as floats, for BLAS."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wavenorm._core.activations import ACTIVATIONS
from wavenorm._core.layout import known
from wavenorm._dispatch import modes
from wavenorm._dispatch.family import Tensors
from wavenorm._gemm.dequantize import dequantize
from wavenorm._gemm.packing import Packing
from wavenorm._rownorm.quant.formats import ELEMENTS
from wavenorm._runtime.torch_private import transformed

_HALVES = (torch.float16, torch.bfloat16)
# The fewest rows, by the weight's bits, and the fewest products at which dequantizing first is faster.
_MIN_ROWS, _MIN_PRODUCTS = {4: 320, 8: 640}, 2**33


def suits_blas(tensors: Mapping[str, Any], stored: Packing | None) -> bool:
    """Return whether many rows of plain floats meet a quantized weight, and nothing can want gradients."""
    input, weight = tensors["input"], tensors["weight"]
    if not isinstance(input, Tensor) or input.is_nested or input.dtype not in _HALVES or weight.itemsize > 1:
        return False
    # A stored graph may be run with gradients later, and a transform hides which tensors require them.
    compiling = torch.compiler.is_compiling() and not (modes.exporting() or transformed())
    if not (compiling or modes.direct(tensors.values())) or weight.dim() != 2:
        return False
    rows, bits = math.prod(list(input.shape[:-1])), 8 if stored is None else ELEMENTS[stored.element].bits
    if not (_surely(rows >= _MIN_ROWS[bits]) and _surely(input.numel() * weight.shape[0] >= _MIN_PRODUCTS)):
        return False
    trained = (getattr(each, "requires_grad", False) for each in tensors.values())
    return not (torch.is_grad_enabled() and any(trained))


def _surely(condition: bool) -> bool:
    """Return a condition on sizes. Dynamic ones stay free of any guard."""
    return known(condition) if torch.compiler.is_compiling() else condition


def by_blas(inputs: Tensors, stored: Packing | None, activation: str | None) -> Tensor:
    """Compute a checked call whose result has its input's dtype."""
    input, bias = inputs["input"], inputs.get("bias")
    weight = dequantize(inputs, stored, input.dtype)
    output = F.linear(input, weight, None if bias is None else bias.to(input.dtype))
    output = output if activation is None else ACTIVATIONS[activation](output)
    return output.contiguous()
