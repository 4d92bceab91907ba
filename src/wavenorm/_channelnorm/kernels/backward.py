"""BatchNorm, GroupNorm and InstanceNorm, backward, in the same three steps as forward.

With xhat the normalized input, grad_z the gradient of the activation's argument, and dy = grad_z * scale,

    reduce: each channel's sum(grad_z) and sum(grad_z * xhat)
    merge:  the parameters' gradients, and each set's mean_dy and mean_dy_xhat
    apply:  grad_input = rstd * (dy - mean_dy - xhat * mean_dy_xhat)

Running statistics are constants, so both means drop out and reducing writes `grad_input` itself.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavenorm._channelnorm.kernels.arguments import BackwardTensors, ChannelSpace
from wavenorm._channelnorm.kernels.steps import (
    Program,
    Rows,
    columns_of,
    count_tiles,
    load_coefficients,
    load_factor,
    locate_member,
    locate_program,
    locate_splits,
    partial_pointers,
    rows_of,
    set_sum,
)
from wavenorm._kernels.access import (
    load_statistic,
    load_tile,
    statistic_pointers,
    store_statistic,
    store_tile,
)
from wavenorm._kernels.arguments import TensorRef, profile_name
from wavenorm._kernels.elementwise import activate_backward
from wavenorm._kernels.pdl import wait_for_previous
from wavenorm._kernels.team import exchange, join, shared
from wavenorm._kernels.tiling import block_of, chunk_sum, rounded


class Coefficients(NamedTuple):
    """Each row's xhat = gap * rstd and z = gap * slope + shift, where gap = input - centre."""

    centre: Any
    rstd: Any
    slope: Any
    shift: Any


@triton.jit
def _coefficients(tensors: BackwardTensors, rows: Rows) -> Coefficients:
    scale, shift = load_coefficients(tensors, rows)
    centre = load_statistic(tensors.mean, rows.sets) - load_statistic(tensors.input_bias, rows.channels)
    rstd = load_statistic(tensors.rstd, rows.sets)
    return Coefficients(centre, rstd, rstd * scale, shift)


@triton.jit
def _recompute(
    tensors: BackwardTensors,
    rows: Rows,
    columns: tl.tuple,
    line: Coefficients,
    STEPS: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    """Return the chunks of the gap, and those of grad_z."""
    gaps: tl.tuple = ()
    grad_zs: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        gap = load_tile(tensors.input, rows.full, columns[chunk], EVICT) - line.centre
        if tensors.output is not None:
            # It has the argument's sign, which is all that such an activation's slope depends on.
            z = load_tile(tensors.output, rows.full, columns[chunk], EVICT)
        else:
            z = gap * line.slope + line.shift
        if tensors.post_residual is not None:
            z += load_tile(tensors.post_residual, rows.full, columns[chunk], EVICT)
        grad = load_tile(tensors.grad_output, rows.full, columns[chunk], EVICT)
        gaps += (gap,)
        grad_zs += (activate_backward(grad, z, tl.constexpr(STEPS.activation)),)
    return gaps, grad_zs


@triton.jit
def _reduce_tile(
    tensors: BackwardTensors,
    rows: Rows,
    columns: tl.tuple,
    terms: tl.tuple,
    line: Coefficients,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Store the gradients that need no sum. Return blocks of terms of sum(grad_z) and sum(grad_z * gap)."""
    gaps, grad_zs = terms
    products: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        products += (grad_zs[chunk] * gaps[chunk],)
        if tensors.grad_post_residual is not None:
            store_tile(tensors.grad_post_residual, rows.full, columns[chunk], grad_zs[chunk], "")
        if STEPS.use_running_stats and tensors.grad_input is not None:
            store_tile(tensors.grad_input, rows.full, columns[chunk], grad_zs[chunk] * line.slope, "")
    return chunk_sum(grad_zs), chunk_sum(products)


@triton.jit
def _row_sums(blocks: tl.tuple, rstd: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    grads, products = blocks
    return tl.sum(grads, TILE.axis, keep_dims=True), tl.sum(products, TILE.axis, keep_dims=True) * rstd


@triton.jit
def _reduce(
    tensors: BackwardTensors,
    space: ChannelSpace,
    program: Program,
    rows: Rows,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return the two sums over a program's share of each row."""
    line = _coefficients(tensors, rows)
    grads = block_of(0.0, tl.float32, TILE.rows, TILE)
    products = grads
    for step in tl.range(count_tiles(space.width, program, TILE), num_stages=TILE.stages):
        columns = columns_of(space, program, step, TILE)
        terms = _recompute(tensors, rows, columns, line, STEPS, "evict_last" if TILE.regime.applies else "")
        grad, product = _reduce_tile(tensors, rows, columns, terms, line, STEPS)
        grads += grad
        products += product
    return _row_sums((grads, products), line.rstd, TILE)


@triton.jit
def _sum_partials(tensors: BackwardTensors, space: ChannelSpace, rows: Rows, TILE: tl.constexpr) -> tl.tuple:
    """Return each channel's two sums."""
    pointers, mask = locate_splits(tensors.partials, space, rows, 2, TILE)
    return [
        tl.sum(tl.load(each, mask, other=0.0), TILE.axis, keep_dims=True) for each in (pointers, pointers + 1)
    ]


@triton.jit
def _store_share(gradient: TensorRef, rows: Rows, split: tl.tensor, value: tl.tensor) -> None:
    """Store one split's share of a sample's gradient of a parameter, whose columns are the splits."""
    if gradient is not None:
        pointers = statistic_pointers(gradient, rows.channels) + split * gradient.column_strides[0]
        tl.store(pointers, value, rows.channels.mask)


@triton.jit
def _merge_channels(tensors: BackwardTensors, rows: Rows, split: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """Store shares of the parameters' gradients. Return each channel's sums times its scale."""
    grad, product = sums
    weight = load_factor(tensors.weight, rows, 0.0)
    modulation = load_factor(tensors.mod_scale, rows, 1.0)
    affine = weight * product + load_statistic(tensors.bias, rows.channels) * grad
    _store_share(tensors.grad_weight, rows, split, modulation * product)
    _store_share(tensors.grad_bias, rows, split, modulation * grad)
    _store_share(tensors.grad_mod_scale, rows, split, affine)
    _store_share(tensors.grad_mod_shift, rows, split, grad)
    return weight * modulation * grad, weight * modulation * product


@triton.jit
def _set_means(sums: tl.tuple, count: tl.tensor, STEPS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    return [set_sum(each, STEPS, TILE) / (count * STEPS.members) for each in sums]


@triton.jit
def _reduce_sets(
    tensors: BackwardTensors,
    space: ChannelSpace,
    program: Program,
    count: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return the mean_dy and mean_dy_xhat of each row's set, from its values or from their partial sums."""
    mean_dy = tl.expand_dims(tl.full((TILE.rows,), 0.0, tl.float32), TILE.axis)
    mean_dy_xhat = mean_dy
    for turn in tl.range(tl.constexpr(STEPS.turns), num_stages=1 if TILE.looped else TILE.stages):
        rows = rows_of(space, program, turn, STEPS, TILE)
        if TILE.regime.reduces:
            sums = _reduce(tensors, space, program, rows, STEPS, TILE)
        else:
            sums = _sum_partials(tensors, space, rows, TILE)
        grad, product = _merge_channels(tensors, rows, 0, sums)
        mean_dy += grad
        mean_dy_xhat += product
    return _set_means((mean_dy, mean_dy_xhat), count, STEPS, TILE)


@triton.jit
def _write(
    tensors: BackwardTensors,
    rows: Rows,
    columns: tl.tuple,
    terms: tl.tuple,
    line: Coefficients,
    means: tl.tuple,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """Store a tile of `grad_input`. Return a block that adds up to its sum."""
    gaps, grad_zs = terms
    mean_dy, mean_dy_xhat = means
    # The module's formula, as a line in the gap, takes two multiply-adds.
    level = -mean_dy * line.rstd
    tilt = -mean_dy_xhat * line.rstd * line.rstd
    inside: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        grad = grad_zs[chunk] * line.slope + (gaps[chunk] * tilt + level)
        if tensors.grad_input is not None:
            store_tile(tensors.grad_input, rows.full, columns[chunk], grad, EVICT)
        inside += (tl.where(columns[chunk].mask, grad, 0.0),)
    return chunk_sum(inside)


@triton.jit
def _store_input_bias(
    tensors: BackwardTensors, program: Program, rows: Rows, total: tl.tensor, TILE: tl.constexpr
) -> None:
    if tensors.grad_input_bias is not None:
        _store_share(tensors.grad_input_bias, rows, program.split, tl.sum(total, TILE.axis, keep_dims=True))


@triton.jit
def _apply_rows(
    tensors: BackwardTensors,
    space: ChannelSpace,
    program: Program,
    rows: Rows,
    means: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    steps = count_tiles(space.width, program, TILE)
    line = _coefficients(tensors, rows)
    total = block_of(0.0, tl.float32, TILE.rows, TILE)
    for step in tl.range(steps, num_stages=TILE.stages):
        columns = columns_of(space, program, steps - 1 - step, TILE)
        terms = _recompute(tensors, rows, columns, line, STEPS, "evict_first")
        total += _write(tensors, rows, columns, terms, line, means, "evict_first")
    _store_input_bias(tensors, program, rows, total, TILE)


@triton.jit
def _apply(
    tensors: BackwardTensors,
    space: ChannelSpace,
    program: Program,
    means: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    for turn in tl.range(tl.constexpr(STEPS.turns), num_stages=1 if TILE.looped else TILE.stages):
        rows = rows_of(space, program, STEPS.turns - 1 - turn, STEPS, TILE)
        _apply_rows(tensors, space, program, rows, means, STEPS, TILE)


@triton.jit
def _run_in_team(
    tensors: BackwardTensors,
    space: ChannelSpace,
    team: Program,
    count: tl.tensor,
    patience: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Run all three steps. A member that helps another stores what that one will, to the bit."""
    state = join(team.splits * STEPS.turns, 0, patience, TILE)
    while state.member >= 0:
        program, rows = locate_member(space, team, state.member, STEPS, TILE)
        sums = _reduce(tensors, space, program, rows, STEPS, TILE)
        scaled = _merge_channels(tensors, rows, program.split, sums)
        state = exchange(state, tensors.slots, [tl.sum(rounded(each)) for each in scaled], TILE, PDL)

    means = [tl.sum(each) / (count * STEPS.members) for each in shared(state)]
    program, rows = locate_member(space, team, state.own, STEPS, TILE)
    _apply_rows(tensors, space, program, rows, means, STEPS, TILE)


@triton.jit(do_not_specialize=["samples", "splits"], repr=profile_name)
def channel_backward(
    tensors: BackwardTensors,
    space: ChannelSpace,
    samples: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    patience: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    """Run the regime's steps, for the gradients whose operands are present."""
    program = locate_program(space, samples, splits, STEPS, TILE)
    rows = rows_of(space, program, 0, STEPS, TILE)
    if tensors.slots is None:
        wait_for_previous(PDL)

    if TILE.regime.name == "single_pass":
        columns = columns_of(space, program, 0, TILE)
        line = _coefficients(tensors, rows)
        terms = _recompute(tensors, rows, columns, line, STEPS, "")
        sums = _row_sums(_reduce_tile(tensors, rows, columns, terms, line, STEPS), line.rstd, TILE)
        means = _set_means(_merge_channels(tensors, rows, 0, sums), count, STEPS, TILE)
        total = _write(tensors, rows, columns, terms, line, means, "")
        _store_input_bias(tensors, program, rows, total, TILE)
    elif tensors.slots is not None:
        _run_in_team(tensors, space, program, count, patience, STEPS, TILE, PDL)
    elif TILE.regime.merges:
        means = _reduce_sets(tensors, space, program, count, STEPS, TILE)
        store_statistic(tensors.mean_dy, rows.sets, means[0], rows.first)
        store_statistic(tensors.mean_dy_xhat, rows.sets, means[1], rows.first)
        if TILE.regime.applies:
            _apply(tensors, space, program, means, STEPS, TILE)
    elif TILE.regime.reduces:
        grad, product = _reduce(tensors, space, program, rows, STEPS, TILE)
        if tensors.partials is not None:
            pointers = partial_pointers(tensors.partials, space, rows, program.split, program.splits, 2)
            tl.store(pointers, grad, rows.full.mask)
            tl.store(pointers + 1, product, rows.full.mask)
    else:
        means = load_statistic(tensors.mean_dy, rows.sets), load_statistic(tensors.mean_dy_xhat, rows.sets)
        _apply(tensors, space, program, means, STEPS, TILE)
