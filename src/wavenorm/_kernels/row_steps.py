"""The steps of a row norm that forward runs and backward recomputes."""

import triton
import triton.language as tl

from wavenorm._kernels.arguments import Operand
from wavenorm._kernels.elementwise import round_to
from wavenorm._kernels.tiling import Span, load_parameter, load_tile


@triton.jit
def load_sum(
    input: Operand,
    input_bias: Operand,
    residual: Operand,
    program: tl.tuple,
    rows: Span,
    columns: Span,
    STEPS: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """Return one chunk of `input + input_bias + residual`, rounded as it would be stored."""
    value = load_tile(input, rows, columns, EVICT)
    if input_bias is not None:
        value += load_parameter(input_bias, program, columns)
    if residual is not None:
        value += load_tile(residual, rows, columns, EVICT)
    if input_bias is not None or residual is not None:
        value = round_to(value, tl.constexpr(STEPS.sum_dtype))
    return value


@triton.jit
def load_scale(weight: Operand, offset: tl.tensor, program: tl.tuple, columns: Span) -> tl.tensor:
    """Return one chunk of `weight + offset`, where either may be absent."""
    scale = 1.0 if weight is None else load_parameter(weight, program, columns)
    if offset is not None:
        scale += offset
    return scale


@triton.jit
def load_shift(bias: Operand, program: tl.tuple, columns: Span) -> tl.tensor:
    """Return one chunk of the bias, or zero."""
    return 0.0 if bias is None else load_parameter(bias, program, columns)


@triton.jit
def affine(normalized: tl.tensor, scale: tl.tensor, shift: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Return the activation's argument."""
    return round_to(normalized, tl.constexpr(STEPS.rounding)) * scale + shift
