"""A row op's backward pass.

With xhat the normalized row and dy the gradient that reaches it,

    grad_h = rstd * (dy - mean_dy - xhat * mean_dy_xhat) + grad_sum

where the means are over the row, and RMSNorm has no mean_dy. A program keeps one segment of columns and
loops over row tiles, so the parameters and the sums of their gradients stay in registers. It stores those
sums once, and `sum_partials` adds them up in a fixed order. Rows that fit a tile take a single pass. Wider
ones take a team, whose programs exchange their sums over each row, or else a launch that reduces each segment
and one that applies. With no norm, grad_h is dy.
"""

import triton
import triton.language as tl

from wavenorm._kernels.access import (
    load_broadcast,
    load_statistic,
    load_tile,
    prefetch,
    store_statistic,
    store_tile,
)
from wavenorm._kernels.arguments import Space, profile_name
from wavenorm._kernels.pdl import wait_for_previous
from wavenorm._kernels.team import exchange, join, shared
from wavenorm._kernels.tiling import (
    Span,
    count_row_tiles,
    locate,
    row_span,
    row_sum,
    unravel,
    widen,
    zero_tile,
)
from wavenorm._rownorm.kernels.arguments import BackwardTensors, Numbers
from wavenorm._rownorm.kernels.dropout import dropout_factor, load_key
from wavenorm._rownorm.kernels.rope import columns_of
from wavenorm._rownorm.kernels.steps import before_weight, load_addend, load_affine, load_unmodulated
from wavenorm._rownorm.kernels.terms import Terms, recompute
from wavenorm._rownorm.kernels.totals import accumulate, collect, demodulate, new_totals, store_totals


@triton.jit
def _load_parameters(
    tensors: BackwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    columns: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return each chunk's (scale, shift), with any modulation that the rows share folded in."""
    if STEPS.token_modulation:
        parameters = [load_unmodulated(tensors, numbers, program, span, TILE) for span in columns]
    else:
        parameters = [load_affine(tensors, numbers, program, None, span, TILE) for span in columns]
    return parameters


@triton.jit
def _row_sums(terms: tl.tuple, STEPS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Return the sums of dy and of dy * xhat over a tile's columns."""
    sum_dy = row_sum([term.dy for term in terms], TILE) if STEPS.centred else 0.0
    return sum_dy, row_sum([term.dy * term.xhat for term in terms], TILE)


@triton.jit
def _prefetch(
    tensors: BackwardTensors, space: Space, program: tl.tuple, rows: Span, TILE: tl.constexpr
) -> None:
    """Start a later tile on its way to the cache. Triton pipelines no loop that holds a team's polling."""
    THREADS: tl.constexpr = TILE.segment_slots
    within = widen(tl.arange(0, THREADS) * (TILE.chunks * TILE.block // THREADS), TILE)
    index = tl.expand_dims(program[0] * space.segment_width + within, 1 - TILE.axis)
    columns = Span(unravel(index, space.columns), index < space.width, ())
    prefetch(tensors.input, rows, columns)
    prefetch(tensors.grad_output, rows, columns)
    prefetch(tensors.grad_sum, rows, columns)
    prefetch(tensors.gate, rows, columns)


@triton.jit
def _recompute_in_team(
    tensors: BackwardTensors,
    numbers: Numbers,
    space: Space,
    program: tl.tuple,
    rows: Span,
    statistics: tl.tuple,
    skipped: tl.tensor,
    patience: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """Return this segment's terms, and the whole row's sums. Each round loads its own parameters."""
    terms = [Terms(zero, zero, zero, zero, zero, zero, zero, zero) for zero in zero_tile(TILE)]
    state = join(space.programs.sizes[0], skipped, patience, TILE)
    while state.member >= 0:
        spans = columns_of(space, program, widen(state.member, TILE) * space.segment_width, STEPS, TILE)
        parameters = _load_parameters(tensors, numbers, program, spans, STEPS, TILE)
        terms = recompute(tensors, numbers, program, rows, spans, parameters, statistics, STEPS, TILE, "")
        sum_dy, sum_dy_xhat = _row_sums(terms, STEPS, TILE)
        pair = tl.sum(sum_dy) if STEPS.centred else 0.0, tl.sum(sum_dy_xhat)
        state = exchange(state, tensors.slots, pair, TILE, PDL)
    dys, products = shared(state)
    return terms, (tl.sum(dys) if STEPS.centred else 0.0, tl.sum(products))


@triton.jit
def _read_early(
    tensors: BackwardTensors,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    scales: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return the chunks of `grad_sum`, `input_scale` and the addend. `scales` has any that the rows share."""
    grad_sums: tl.tuple = ()
    addends: tl.tuple = ()
    if tensors.grad_sum is not None:
        grad_sums = [load_tile(tensors.grad_sum, rows, span, "") for span in columns]
    if tensors.input_scale is not None and len(scales) == 0:
        scales = [load_broadcast(tensors.input_scale, program, rows, span, TILE) for span in columns]
    if tensors.addend is not None:
        addends = [
            load_addend(tensors.addend, tensors.input_bias, program, rows, span, TILE, "") for span in columns
        ]
    return grad_sums, scales, addends


@triton.jit
def _write_late(
    tensors: BackwardTensors, rows: Span, columns: tl.tuple, terms: tl.tuple, STEPS: tl.constexpr
) -> None:
    """Store the gradients of the full-size tensors that come after the statistics, which need no row sums."""
    for chunk in tl.static_range(len(columns)):
        if tensors.grad_post_residual is not None:
            store_tile(tensors.grad_post_residual, rows, columns[chunk], terms[chunk].grad_z, "")
        if tensors.grad_gate is not None and not STEPS.gate_first:
            store_tile(tensors.grad_gate, rows, columns[chunk], terms[chunk].gate_term, "")


@triton.jit
def _write(
    tensors: BackwardTensors,
    numbers: Numbers,
    key: tl.tensor,
    rows: Span,
    columns: tl.tuple,
    terms: tl.tuple,
    early: tl.tuple,
    rstd: tl.tensor,
    means: tl.tuple,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Store a tile of the gradients of the sum's terms. Return the input's, and `input_scale`'s."""
    mean_dy, mean_dy_xhat = means
    grad_sums, scales, addends = early
    grad_inputs: tl.tuple = ()
    grad_scales: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        grad_h = terms[chunk].dy
        if STEPS.normalizes:
            grad_h = rstd * (grad_h - mean_dy - terms[chunk].xhat * mean_dy_xhat)
        if STEPS.gate_first:
            if tensors.grad_gate is not None:
                store_tile(tensors.grad_gate, rows, columns[chunk], grad_h * terms[chunk].gate_term, "")
            grad_h *= terms[chunk].opening
        if tensors.grad_sum is not None:
            grad_h += grad_sums[chunk]

        grad = grad_h
        if tensors.seed is not None:
            grad *= dropout_factor(tensors.seed, key, numbers, rows, columns[chunk])
        if tensors.grad_input_scale is not None:
            grad_scales += (grad * addends[chunk],)
        if tensors.input_scale is not None:
            grad *= scales[chunk]
        if tensors.grad_input is not None:
            store_tile(tensors.grad_input, rows, columns[chunk], grad, "")
        if tensors.grad_residual is not None:
            store_tile(tensors.grad_residual, rows, columns[chunk], grad_h, "")
        grad_inputs += (grad,)
    return grad_inputs, grad_scales


@triton.jit(do_not_specialize=["row_count", "row_programs"], repr=profile_name)
def row_backward(
    tensors: BackwardTensors,
    space: Space,
    row_count: tl.tensor,
    row_programs: tl.tensor,
    numbers: Numbers,
    patience: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    """Compute the gradients whose operands are present."""
    # Modulation that the rows share folds into the weight and the bias, and so takes their totals.
    FOLDED: tl.constexpr = not STEPS.token_modulation
    MODULATED: tl.constexpr = FOLDED and tensors.grad_mod_scale is not None
    SCALE_GRADIENT: tl.constexpr = tensors.grad_weight is not None or MODULATED
    SHIFT_GRADIENT: tl.constexpr = (
        tensors.grad_bias is not None
        or (FOLDED and tensors.grad_mod_shift is not None)
        or (MODULATED and tensors.bias is not None)
    )
    if tensors.slots is None:
        wait_for_previous(PDL)
    program = locate(space, False, TILE)
    columns = columns_of(space, program, program[0] * space.segment_width, STEPS, TILE)
    parameters = _load_parameters(tensors, numbers, program, columns, STEPS, TILE)
    key = load_key(tensors.seed)
    input_scales: tl.tuple = ()
    if tensors.input_scale is not None and not tensors.input_scale.policy.BY_ROW:
        input_scales = [load_broadcast(tensors.input_scale, program, None, span, TILE) for span in columns]
    weight_totals = new_totals(columns, TILE)
    bias_totals = new_totals(columns, TILE)
    mod_scale_totals = new_totals(columns, TILE)
    mod_shift_totals = new_totals(columns, TILE)
    input_bias_totals = new_totals(columns, TILE)
    input_scale_totals = new_totals(columns, TILE)

    tiles = count_row_tiles(row_count, TILE)
    for step in tl.range(program[len(program) - 1], tiles, row_programs, num_stages=TILE.stages):
        # An applying launch starts where the reducing one ended, with what is still in the cache.
        phase = step % TILE.phases
        tile = step if TILE.regime.reduces else tiles - TILE.phases - (step - phase) + phase
        rows = row_span(space, row_count, program, tile, TILE)
        mean = load_statistic(tensors.mean, rows)
        rstd = load_statistic(tensors.rstd, rows) if STEPS.normalizes else 1.0
        statistics = mean, rstd
        if TILE.prefetch:
            _prefetch(
                tensors, space, program, row_span(space, row_count, program, step + row_programs, TILE), TILE
            )
        if tensors.slots is not None:
            skipped = (step - program[len(program) - 1]) * (tl.num_programs(0) // row_programs)
            terms, sums = _recompute_in_team(
                tensors, numbers, space, program, rows, statistics, skipped, patience, STEPS, TILE, PDL
            )
        else:
            terms = recompute(
                tensors, numbers, program, rows, columns, parameters, statistics, STEPS, TILE, ""
            )
        # The compiler moves no load across the sums' barriers, so what `_write` needs is loaded here.
        early = _read_early(tensors, program, rows, columns, input_scales, TILE)

        scaled = [term.grad_affine * before_weight(tensors, term.xhat, STEPS) for term in terms]
        weight_totals = accumulate(SCALE_GRADIENT, weight_totals, scaled, TILE)
        bias_totals = accumulate(SHIFT_GRADIENT, bias_totals, [term.grad_affine for term in terms], TILE)
        if not FOLDED:
            scales, shifts = [term.grad_mod_scale for term in terms], [term.grad_y for term in terms]
            mod_scale_totals = collect(tensors.grad_mod_scale, mod_scale_totals, rows, columns, scales, TILE)
            mod_shift_totals = collect(tensors.grad_mod_shift, mod_shift_totals, rows, columns, shifts, TILE)
        _write_late(tensors, rows, columns, terms, STEPS)

        if tensors.slots is not None:
            sum_dy, sum_dy_xhat = sums
        elif TILE.regime.reduces:
            sum_dy, sum_dy_xhat = _row_sums(terms, STEPS, TILE)
        else:
            sum_dy = load_statistic(tensors.sum_dy, rows)
            sum_dy_xhat = load_statistic(tensors.sum_dy_xhat, rows)

        if TILE.regime.applies:
            if TILE.reread:
                # Its own eviction policy keeps the compiler from merging this read with the first.
                terms = recompute(
                    tensors,
                    numbers,
                    program,
                    rows,
                    columns,
                    parameters,
                    statistics,
                    STEPS,
                    TILE,
                    "evict_first",
                )
            means = sum_dy / space.width, sum_dy_xhat / space.width
            grad_inputs, grad_scales = _write(
                tensors, numbers, key, rows, columns, terms, early, rstd, means, STEPS
            )
            input_bias_totals = collect(
                tensors.grad_input_bias, input_bias_totals, rows, columns, grad_inputs, TILE
            )
            input_scale_totals = collect(
                tensors.grad_input_scale, input_scale_totals, rows, columns, grad_scales, TILE
            )
        else:
            store_statistic(tensors.sum_dy, rows, sum_dy, rows.mask)
            store_statistic(tensors.sum_dy_xhat, rows, sum_dy_xhat, rows.mask)

    store_totals(tensors.grad_mod_shift, program, columns, bias_totals if FOLDED else mod_shift_totals, TILE)
    if FOLDED and tensors.mod_scale is not None:
        weight_totals, bias_totals, mod_scale_totals = demodulate(
            tensors, numbers, program, columns, weight_totals, bias_totals, TILE
        )
    store_totals(tensors.grad_mod_scale, program, columns, mod_scale_totals, TILE)
    store_totals(tensors.grad_weight, program, columns, weight_totals, TILE)
    store_totals(tensors.grad_bias, program, columns, bias_totals, TILE)
    store_totals(tensors.grad_input_bias, program, columns, input_bias_totals, TILE)
    store_totals(tensors.grad_input_scale, program, columns, input_scale_totals, TILE)
