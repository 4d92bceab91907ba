"""The public quantizing functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wavenorm._activations import Activation, GateActivation
from wavenorm._quant.family import QUANT
from wavenorm._quant.formats import Quant, unpack
from wavenorm._quant.quantized import Quantized
from wavenorm._routing.call import call
from wavenorm._rows.checks import Options
from wavenorm._rows.functional import hashable

# The row options of a call that has no norm.
NO_NORM = tuple(Options(centred=False, normalized_shape=None, eps=0.0))


def layer_norm_quant(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    quant: Quant,
    smooth_scale: Tensor | None = None,
    residual: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    keep_residual: bool = True,
    keep_output: bool = False,
    input_bias: Tensor | None = None,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    post_residual: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    gate_activation: GateActivation = "silu",
    dim: int | None = None,
    num_groups: int = 1,
    round_before_weight: bool | torch.dtype = False,
    weight_offset: float = 0.0,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
) -> Quantized:
    """Apply `layer_norm`, or `add_layer_norm` if there is a residual, and quantize the last axis.

    The float32 result is multiplied by `smooth_scale` and rounded once, to its codes. This is for
    inference, and no result has a gradient.

    `quant` says how to quantize, and `smooth_scale` has the shape (input.shape[-1],). `keep_residual`
    says whether to return the sum, and `keep_output` whether to return the norm's own output, in
    `out_dtype`. The other arguments are `add_layer_norm`'s.
    """
    inputs = input, residual, weight, bias, input_bias, mod_scale, mod_shift, gate, post_residual
    options = (
        True, hashable(normalized_shape), eps, dim, num_groups, round_before_weight, weight_offset,
        activation, gate_first, gate_activation, out_dtype, memory_format, residual_dtype,
    )  # fmt: skip
    return _quantize(inputs, smooth_scale, None, options, True, quant, keep_residual, keep_output)


def rms_norm_quant(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    quant: Quant,
    smooth_scale: Tensor | None = None,
    residual: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    keep_residual: bool = True,
    keep_output: bool = False,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    post_residual: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    gate_activation: GateActivation = "silu",
    dim: int | None = None,
    num_groups: int = 1,
    round_before_weight: bool | torch.dtype = False,
    weight_offset: float = 0.0,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
) -> Quantized:
    """Apply `rms_norm`, or `add_rms_norm` if there is a residual, and quantize as `layer_norm_quant` does."""
    inputs = input, residual, weight, bias, input_bias, mod_scale, mod_shift, gate, post_residual
    options = (
        False, hashable(normalized_shape), eps, dim, num_groups, round_before_weight, weight_offset,
        activation, gate_first, gate_activation, out_dtype, memory_format, residual_dtype,
    )  # fmt: skip
    return _quantize(inputs, smooth_scale, None, options, True, quant, keep_residual, keep_output)


def quantize(
    input: Tensor, quant: Quant, *, smooth_scale: Tensor | None = None, expert_ids: Tensor | None = None
) -> Quantized:
    """Quantize the last axis of `input * smooth_scale`, with no norm.

    Args:
        input: A tensor of shape (..., width).
        quant: How to quantize.
        smooth_scale: Of shape (width,), or (experts, width) with `expert_ids`.
        expert_ids: Integers of shape (..., choices). The result then has the shape (choices, ..., width),
            with each row smoothed for its expert. An id outside `range(experts)` gives a row of zeros.
    """
    return _quantize((input, *[None] * 8), smooth_scale, expert_ids, NO_NORM, False, quant, False, False)


def _quantize(
    inputs: tuple[Any, ...],
    smooth_scale: Tensor | None,
    expert_ids: Tensor | None,
    options: tuple[Any, ...],
    normalize: bool,
    quant: Quant,
    keep_residual: bool,
    keep_output: bool,
) -> Quantized:
    static_scale, format = unpack(quant)
    data, scale, total, output = call(
        QUANT,
        (*inputs, smooth_scale, static_scale, expert_ids, None, None, None, None),
        (*options, normalize, *format, keep_residual, keep_output),
    )
    odd = quant.dtype == torch.float4_e2m1fn_x2 and bool(inputs[0].shape[-1] % 2)
    return Quantized(
        data.view(quant.dtype),
        scale.view(quant.scale_dtype) if quant.scale_dtype.itemsize == 1 else scale,
        total if keep_residual and inputs[1] is not None else None,
        output if keep_output else None,
        (quant.group_size, quant.scale_layout, odd),
    )
