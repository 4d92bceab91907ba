"""Backward's work on each value: it repeats the forward steps, and goes back through those after the norm."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavenorm._kernels.access import load_broadcast, load_tile
from wavenorm._kernels.elementwise import activate, activate_backward
from wavenorm._kernels.tiling import Span
from wavenorm._rownorm.kernels.arguments import BackwardTensors, Numbers
from wavenorm._rownorm.kernels.rope import load_angles, rotate, rotate_backward
from wavenorm._rownorm.kernels.steps import affine, capped, clamped, gated, load_optional, load_sum, modulate


class _Values(NamedTuple):
    h: Any
    gate: Any
    xhat: Any
    grad: Any
    post_residual: Any


class Terms(NamedTuple):
    """One chunk of xhat, of dy, and of the gradients on the way to dy.

    Each is a block, so that a loop can carry them. With no gate, the last two mean nothing.
    """

    xhat: Any
    dy: Any
    # Of the activation's argument, and of the value before RoPE.
    grad_z: Any
    grad_y: Any
    # Of the value before any modulation for each token, and of that modulation's scale.
    grad_affine: Any
    grad_mod_scale: Any
    # The gate's gradient. For a gate that comes first, that for each unit of the gated value's gradient.
    gate_term: Any
    # The activation of a gate that comes first.
    opening: Any


@triton.jit
def _load(
    tensors: BackwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    rows: Span,
    columns: Span,
    statistics: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    EVICT: tl.constexpr,
) -> _Values:
    if STEPS.summed:
        h = load_tile(tensors.input, rows, columns, EVICT)
    else:
        h = load_sum(tensors, numbers, program, rows, columns, STEPS, TILE, EVICT)
    gate = load_optional(tensors.gate, rows, columns, EVICT)
    mean, rstd = statistics
    xhat = ((gated(h, gate, STEPS) if STEPS.gate_first else h) - mean) * rstd
    if STEPS.centred and (STEPS.activation != "" or tensors.gate is not None):
        # Past the row's end xhat is -mean * rstd, which may round to infinity and spoil the sums.
        xhat = tl.where(columns.mask, xhat, 0.0)
    grad = load_tile(tensors.grad_output, rows, columns, EVICT)
    return _Values(h, gate, xhat, grad, load_optional(tensors.post_residual, rows, columns, EVICT))


@triton.jit
def _through_epilogue(
    tensors: BackwardTensors, numbers: Numbers, values: _Values, y: tl.tensor, STEPS: tl.constexpr
) -> tl.tuple:
    """Return one chunk of grad_z and of the gate's term. `y` is the value that the post-residual joins."""
    z = y if tensors.post_residual is None else y + values.post_residual
    grad = values.grad
    if tensors.gate is None:
        gate_term = grad
    elif STEPS.gate_first:
        gate_term = activate_backward(values.h, values.gate, tl.constexpr(STEPS.gate_activation))
    else:
        ungated, gate = activate(z, tl.constexpr(STEPS.activation)), capped(values.gate, numbers)
        gate_term = activate_backward(
            grad * clamped(ungated, numbers), gate, tl.constexpr(STEPS.gate_activation)
        )
        grad = gated(grad, gate, STEPS)
        if numbers.limit is not None:
            gate_term = tl.where(values.gate <= numbers.limit, gate_term, 0.0)
            grad = tl.where(tl.abs(ungated) <= numbers.limit, grad, 0.0)
    return activate_backward(grad, z, tl.constexpr(STEPS.activation)), gate_term


@triton.jit
def _recompute_chunks(
    tensors: BackwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    parameters: tl.tuple,
    statistics: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    # Triton lays a value out like the last load behind it, which must not be a table of one row.
    angles = load_angles(tensors, numbers, rows, columns, TILE)
    values = [
        _load(tensors, numbers, program, rows, span, statistics, STEPS, TILE, EVICT) for span in columns
    ]
    ys: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        folded = parameters[chunk]
        if STEPS.token_modulation:
            folded = modulate(tensors, folded, program, rows, columns[chunk], TILE)
        ys += (affine(tensors, values[chunk].xhat, folded, STEPS),)
    ys = rotate(ys, columns, angles, STEPS, TILE)

    late: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        late += (_through_epilogue(tensors, numbers, values[chunk], ys[chunk], STEPS),)
    grad_ys = rotate_backward([each[0] for each in late], columns, angles, STEPS, TILE)

    chunks: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        xhat, grad_y = values[chunk].xhat, grad_ys[chunk]
        grad_z, gate_term = late[chunk]
        grad_affine = grad_y
        if STEPS.token_modulation and tensors.mod_scale is not None:
            grad_affine *= 1 + load_broadcast(tensors.mod_scale, program, rows, columns[chunk], TILE)
        dy = grad_affine * parameters[chunk][0]
        grad_mod_scale = grad_y * affine(tensors, xhat, parameters[chunk], STEPS)
        opening = gated(1.0, values[chunk].gate, STEPS) if STEPS.gate_first else xhat
        chunks += ((xhat, dy, grad_z, grad_y, grad_affine, grad_mod_scale, gate_term, opening),)
    return chunks


@triton.jit
def recompute(
    tensors: BackwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    parameters: tl.tuple,
    statistics: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    """Return each chunk's terms. `parameters` has any modulation folded in, unless it is for each token."""
    # Taking as few chunks at a time as RoPE allows keeps the fewest values in registers.
    COUNT: tl.constexpr = 2 if STEPS.turned > 0 and not STEPS.interleaved else 1
    chunks: tl.tuple = ()
    for first in tl.static_range(0, len(columns), COUNT):
        spans, own = columns[first : first + COUNT], parameters[first : first + COUNT]
        chunks += _recompute_chunks(
            tensors, numbers, program, rows, spans, own, statistics, STEPS, TILE, EVICT
        )
    return [Terms(*terms) for terms in chunks]
