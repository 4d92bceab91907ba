"""The steps of a row norm that forward runs and backward recomputes."""

import triton
import triton.language as tl

from wavenorm._kernels.access import load_parameter, load_tile
from wavenorm._kernels.arguments import Operand
from wavenorm._kernels.elementwise import round_to
from wavenorm._kernels.tiling import Span


@triton.jit
def load_sum(
    tensors: tl.tuple,
    residual: Operand,
    program: tl.tuple,
    rows: Span,
    columns: Span,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """Return one chunk of `input + input_bias + residual`, rounded as it would be stored."""
    value = load_tile(tensors.input, rows, columns, EVICT)
    if tensors.input_bias is not None:
        value += load_parameter(tensors.input_bias, program, columns, TILE)
    if residual is not None:
        value += load_tile(residual, rows, columns, EVICT)
    if tensors.input_bias is not None or residual is not None:
        value = round_to(value, tl.constexpr(STEPS.sum_dtype))
    return value


@triton.jit
def load_affine(
    tensors: tl.tuple, weight_offset: tl.tensor, program: tl.tuple, columns: Span, TILE: tl.constexpr
) -> tl.tuple:
    """Return one chunk of (weight + weight_offset, bias), any of which may be absent."""
    scale = 1.0 if tensors.weight is None else load_parameter(tensors.weight, program, columns, TILE)
    if weight_offset is not None:
        scale += weight_offset
    shift = 0.0 if tensors.bias is None else load_parameter(tensors.bias, program, columns, TILE)
    return scale, shift


@triton.jit
def affine(normalized: tl.tensor, scale: tl.tensor, shift: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Return the activation's argument."""
    return round_to(normalized, tl.constexpr(STEPS.rounding)) * scale + shift
