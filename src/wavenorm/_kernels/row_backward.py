"""LayerNorm and RMSNorm, backward.

With x the normalized row and g the gradient that reaches it,

    grad_h = rstd * (g - (drift + x * stretch) / width) + grad_sum
    drift = sum(g), or 0 for RMSNorm;  stretch = sum(g * x)

A program keeps one segment of columns and loops over row tiles, so the parameters and the sums of
their gradients stay in registers. It stores those sums once, and `sum_partials` adds them up in a
fixed order. Rows split into several segments take one launch for drift and stretch, and one more.
"""

import triton
import triton.language as tl

from wavenorm._kernels.arguments import BackwardTensors, Operand, Space
from wavenorm._kernels.elementwise import activate_backward, round_to
from wavenorm._kernels.row_steps import affine, load_scale, load_shift, load_sum
from wavenorm._kernels.tiling import (
    Span,
    column_spans,
    count_row_tiles,
    load_tile,
    locate,
    row_span,
    row_sum,
    statistic_pointers,
    store_parameter,
    store_tile,
)


@triton.jit
def _load_statistic(tensor: Operand, rows: Span) -> tl.tensor:
    return 0.0 if tensor is None else tl.load(statistic_pointers(tensor, rows), rows.mask, other=0.0)


@triton.jit
def _new_totals(columns: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """Return zeros for `_accumulate`."""
    if TILE.axis == 0 and not TILE.knob & 32:
        totals = [tl.full(span.mask.shape, 0.0, tl.float32) for span in columns]
    elif TILE.axis == 0:
        totals = [tl.full((span.mask.numel, TILE.rows), 0.0, tl.float32) for span in columns]
    else:
        totals = [tl.full((TILE.rows, span.mask.numel), 0.0, tl.float32) for span in columns]
    return totals


@triton.jit
def _accumulate(tensor: Operand, totals: tl.tuple, chunks: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """Add a tile to a parameter's gradient, if that is wanted.

    A strided tile's rows share a wave, so they are cheap to sum at once, which saves registers.
    Otherwise they lie in different waves, and meet only in `_store_totals`.
    """
    if tensor is not None:
        updated = ()
        for chunk in tl.static_range(len(totals)):
            value = tl.sum(chunks[chunk], 1, keep_dims=True) if TILE.axis == 0 and not TILE.knob & 32 else chunks[chunk]
            updated += (totals[chunk] + value,)
        totals = updated
    return totals


@triton.jit
def _store_totals(
    tensor: Operand, program: tl.tuple, columns: tl.tuple, totals: tl.tuple, TILE: tl.constexpr
) -> None:
    if tensor is not None:
        for chunk in tl.static_range(len(columns)):
            total = tl.sum(totals[chunk], 1 - TILE.axis, keep_dims=True)
            store_parameter(tensor, program, columns[chunk], total)


@triton.jit(do_not_specialize=["row_count", "lanes"])
def row_backward(
    tensors: BackwardTensors, space: Space, row_count: tl.tensor, lanes: tl.tensor, weight_offset: tl.tensor, STEPS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Compute the gradients whose operands are present."""
    program = locate(space, False, TILE)
    columns = column_spans(space, program, program[0] * space.segment_width, TILE)
    if not TILE.knob & 1:
        scales = [load_scale(tensors.weight, weight_offset, program, span) for span in columns]
    shifts = [load_shift(tensors.bias, program, span) for span in columns]
    weight_totals = _new_totals(columns, TILE)
    bias_totals = _new_totals(columns, TILE)
    input_bias_totals = _new_totals(columns, TILE)

    EVICT: tl.constexpr = "evict_first" if TILE.knob & 2 else ""
    tiles = count_row_tiles(row_count, TILE)
    lane = program[len(program) - 1]
    for step in tl.range(lane, tiles, lanes, num_stages=TILE.stages):
        # An applying launch starts where the measuring one ended, with what is still in the cache.
        rows = row_span(space, row_count, program, step if TILE.measure else tiles - 1 - step, TILE)
        mean = _load_statistic(tensors.mean, rows)
        rstd = _load_statistic(tensors.rstd, rows)
        if TILE.knob & 1:
            scales = [load_scale(tensors.weight, weight_offset, program, span) for span in columns]

        xs, gs, stretches, grad_weights, grad_biases = (), (), (), (), ()
        for chunk in tl.static_range(len(columns)):
            span = columns[chunk]
            h = load_sum(tensors.input, tensors.input_bias, None, program, rows, span, STEPS, EVICT)
            x = (h - mean) * rstd
            z = affine(x, scales[chunk], shifts[chunk], STEPS)
            grad_y = load_tile(tensors.grad_output, rows, span, EVICT)
            grad_z = activate_backward(grad_y, z, tl.constexpr(STEPS.activation))
            g = grad_z * scales[chunk]
            xs += (x,)
            gs += (g,)
            stretches += (g * x,)
            grad_weights += (grad_z * round_to(x, tl.constexpr(STEPS.rounding)),)
            grad_biases += (grad_z,)
        weight_totals = _accumulate(tensors.grad_weight, weight_totals, grad_weights, TILE)
        bias_totals = _accumulate(tensors.grad_bias, bias_totals, grad_biases, TILE)
        if tensors.grad_sum is not None:
            grad_sums = [load_tile(tensors.grad_sum, rows, span, EVICT) for span in columns]

        if TILE.measure:
            drift = row_sum(gs, TILE) if STEPS.centred else 0.0
            stretch = row_sum(stretches, TILE)
        else:
            drift = _load_statistic(tensors.drift, rows)
            stretch = _load_statistic(tensors.stretch, rows)

        if TILE.knob & 16:
          if row_count > 0:
            for chunk in tl.static_range(len(columns)):
                h2 = load_sum(tensors.input, tensors.input_bias, None, program, rows, columns[chunk], STEPS, "evict_first")
                if TILE.knob & 1:
                    s2 = load_scale(tensors.weight, weight_offset, program, columns[chunk])
                else:
                    s2 = scales[chunk]
                g2 = load_tile(tensors.grad_output, rows, columns[chunk], "evict_first") * s2
                gh2 = rstd * (g2 - drift / space.width - (h2 - mean) * rstd * (stretch / space.width))
                if tensors.grad_sum is not None:
                    gh2 += grad_sums[chunk]
                store_tile(tensors.grad_input, rows, columns[chunk], gh2, "")
        elif TILE.apply:
            drift /= space.width
            stretch /= space.width
            grad_hs = ()
            for chunk in tl.static_range(len(columns)):
                if TILE.knob & 8:
                    h = load_sum(tensors.input, tensors.input_bias, None, program, rows, columns[chunk], STEPS, "evict_first")
                    g = load_tile(tensors.grad_output, rows, columns[chunk], "evict_first") * scales[chunk]
                    grad_h = rstd * (g - drift - (h - mean) * rstd * stretch)
                else:
                    grad_h = rstd * (gs[chunk] - drift - xs[chunk] * stretch)
                if tensors.grad_sum is not None:
                    grad_h += grad_sums[chunk]
                if tensors.grad_input is not None:
                    store_tile(tensors.grad_input, rows, columns[chunk], grad_h, "evict_first" if TILE.knob & 4 else "")
                if tensors.grad_residual is not None:
                    store_tile(tensors.grad_residual, rows, columns[chunk], grad_h, "")
                grad_hs += (grad_h,)
            input_bias_totals = _accumulate(tensors.grad_input_bias, input_bias_totals, grad_hs, TILE)
        else:
            if STEPS.centred:
                tl.store(statistic_pointers(tensors.drift, rows), drift, rows.mask)
            tl.store(statistic_pointers(tensors.stretch, rows), stretch, rows.mask)

    _store_totals(tensors.grad_weight, program, columns, weight_totals, TILE)
    _store_totals(tensors.grad_bias, program, columns, bias_totals, TILE)
    _store_totals(tensors.grad_input_bias, program, columns, input_bias_totals, TILE)
