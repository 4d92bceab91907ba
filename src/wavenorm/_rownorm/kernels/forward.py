"""A row op's forward pass: LayerNorm, RMSNorm or no norm, and then any quantizing.

A program takes one tile of rows, in one of these regimes:

    single_pass:         the tile holds whole rows, which are read once
    two_pass:            it loops over its rows to reduce them, then walks back through the cache
    team:                rows are split into segments, whose programs exchange moments and so read memory once
    reduce, amax, apply: rows are split into segments, and each step is a launch

Only a scale that covers the row or the tensor needs the amax launch, and with no norm nothing reduces.
"""

import triton
import triton.language as tl

from wavenorm._kernels.access import load_segments, load_tile, store_statistic, store_tile
from wavenorm._kernels.arguments import Space, profile_name
from wavenorm._kernels.elementwise import activate
from wavenorm._kernels.moments import (
    Moments,
    finish_loop,
    include_tile,
    merge_columns,
    merge_two,
    start_loop,
    tile_moments,
)
from wavenorm._kernels.pdl import wait_for_previous
from wavenorm._kernels.team import exchange, join, shared
from wavenorm._kernels.tiling import Span, locate, row_span, widen, zero_tile
from wavenorm._rownorm.kernels.arguments import ForwardTensors, Limits, Numbers
from wavenorm._rownorm.kernels.quantize import counted_rows, quantize_tile, row_amax, smooth
from wavenorm._rownorm.kernels.rope import columns_of, load_angles, rotate
from wavenorm._rownorm.kernels.steps import (
    affine,
    capped,
    clamped,
    gated,
    load_affine,
    load_optional,
    load_sum,
)


@triton.jit
def _gate_first(
    tensors: ForwardTensors,
    rows: Span,
    columns: tl.tuple,
    values: tl.tuple,
    STEPS: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    if STEPS.gate_first:
        products: tl.tuple = ()
        for chunk in tl.static_range(len(columns)):
            products += (gated(values[chunk], load_tile(tensors.gate, rows, columns[chunk], EVICT), STEPS),)
        values = products
    return values


@triton.jit
def _read_late(
    tensors: ForwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    PARAMETERS: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return what follows the statistics, by the chunk: (post_residual, gate), any angles, any parameters."""
    full_size = [
        (
            load_optional(tensors.post_residual, rows, span, ""),
            0.0 if STEPS.gate_first else load_optional(tensors.gate, rows, span, ""),
        )
        for span in columns
    ]
    angles = load_angles(tensors, numbers, rows, columns, TILE)
    parameters: tl.tuple = ()
    if PARAMETERS:
        parameters = [load_affine(tensors, numbers, program, rows, span, TILE) for span in columns]
    return full_size, angles, parameters


@triton.jit
def _store_sum(tensors: ForwardTensors, rows: Span, columns: tl.tuple, values: tl.tuple) -> None:
    if tensors.sum is not None:
        for chunk in tl.static_range(len(columns)):
            store_tile(tensors.sum, rows, columns[chunk], values[chunk], "")


@triton.jit
def _read(
    tensors: ForwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    EVICT: tl.constexpr,
    STORES: tl.constexpr = True,
) -> tl.tuple:
    """Return the values to normalize. A residual sum is stored, unless a team has yet to exchange."""
    values = [load_sum(tensors, numbers, program, rows, span, STEPS, TILE, EVICT) for span in columns]
    if STORES:
        _store_sum(tensors, rows, columns, values)
    return _gate_first(tensors, rows, columns, values, STEPS, EVICT)


@triton.jit
def _read_again(
    tensors: ForwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return what `_read` did. A stored sum is one read, and right even if it overwrote the residual.

    A team has stored none yet, and so does that now.
    """
    if tensors.sum is not None and tensors.slots is None:
        values = [load_tile(tensors.sum, rows, span, "evict_first") for span in columns]
        values = _gate_first(tensors, rows, columns, values, STEPS, "evict_first")
    else:
        values = _read(tensors, numbers, program, rows, columns, STEPS, TILE, "evict_first")
    return values


@triton.jit
def _reduce_loop(
    tensors: ForwardTensors,
    numbers: Numbers,
    space: Space,
    program: tl.tuple,
    rows: Span,
    start: tl.tensor,
    count: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> Moments:
    """Return the moments of `count` columns, a whole number of tiles."""
    own = start_loop(STEPS.centred, TILE)
    for done in range(0, count, TILE.chunks * TILE.block):
        columns = columns_of(space, program, start + done, STEPS, TILE)
        values = _read(
            tensors, numbers, program, rows, columns, STEPS, TILE, "evict_last", tensors.slots is None
        )
        own = include_tile(own, done // TILE.block, values, STEPS.centred, TILE)
    return finish_loop(own, count // TILE.block, STEPS.centred, TILE)


@triton.jit
def _count_columns(space: Space, segment: tl.tensor) -> tl.tensor:
    remaining = space.width - segment.to(tl.int64) * space.segment_width
    return tl.maximum(tl.minimum(remaining, space.segment_width), 0).to(tl.float32)


@triton.jit
def _split_segment(space: Space, start: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Return a segment's columns, and how many lie before its last tile, which stays in registers."""
    COLUMNS: tl.constexpr = TILE.chunks * TILE.block
    count = tl.minimum(space.width - start, space.segment_width)
    return count, (count - 1) // COLUMNS * COLUMNS if TILE.looped else 0


@triton.jit
def _read_in_team(
    tensors: ForwardTensors,
    numbers: Numbers,
    space: Space,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    patience: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """Do what `_read` does. Also return the moments of the whole row."""
    sums = zero_tile(TILE)
    values = zero_tile(TILE)
    state = join(space.programs.sizes[0], 0, patience, TILE)
    while state.member >= 0:
        start = widen(state.member, TILE) * space.segment_width
        count, looped = _split_segment(space, start, TILE)
        if TILE.looped:
            before = _reduce_loop(tensors, numbers, space, program, rows, start, looped, STEPS, TILE)
        spans = columns_of(space, program, start + looped, STEPS, TILE)
        sums = [load_sum(tensors, numbers, program, rows, span, STEPS, TILE, "") for span in spans]
        values = _gate_first(tensors, rows, spans, sums, STEPS, "")
        own = tile_moments(values, spans, count - looped, STEPS.centred, TILE)
        if TILE.looped:
            own = merge_two(before, looped, own, count - looped, STEPS.centred)
        pair = tl.sum(own.mean) if STEPS.centred else 0.0, tl.sum(own.squares)
        state = exchange(state, tensors.slots, pair, TILE, PDL)
    # The sum may overwrite what another member would read, so it waits for the exchange.
    _store_sum(tensors, rows, columns, sums)
    means, squares = shared(state)
    if STEPS.centred:
        counts = _count_columns(space, tl.arange(0, TILE.segment_slots))
        moments = merge_columns(Moments(means, squares), counts, space.width, None)
    else:
        moments = Moments(0.0, tl.sum(squares))
    return values, moments


@triton.jit
def _merge_segments(
    tensors: ForwardTensors, space: Space, rows: Span, STEPS: tl.constexpr, TILE: tl.constexpr
) -> Moments:
    """Return the moments of whole rows from those that the reducing launch stored."""
    squares = load_segments(tensors.partial_squares, space, rows, TILE)
    if STEPS.centred:
        segment = tl.expand_dims(tl.arange(0, TILE.segment_slots), 1 - TILE.axis)
        means = load_segments(tensors.partial_mean, space, rows, TILE)
        # A lone row's are scalars, which have no layout. The segments' would spread, by way of shared memory.
        AXIS: tl.constexpr = None if TILE.rows == 1 else TILE.axis
        moments = merge_columns(Moments(means, squares), _count_columns(space, segment), space.width, AXIS)
    else:
        moments = Moments(0.0, tl.sum(squares, TILE.axis, keep_dims=True))
    return moments


@triton.jit
def _scaled(
    tensors: ForwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    values: tl.tuple,
    statistics: tl.tuple,
    prefetched: tl.tuple,
    CHUNK: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Normalize one chunk, then scale and shift it. Its parameters may have been `prefetched`."""
    if len(prefetched) > 0:
        parameters = prefetched[CHUNK]
    else:
        parameters = load_affine(tensors, numbers, program, rows, columns[CHUNK], TILE)
    mean, rstd = statistics
    return affine(tensors, (values[CHUNK] - mean) * rstd, parameters, STEPS)


@triton.jit
def _write(
    tensors: ForwardTensors,
    numbers: Numbers,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    values: tl.tuple,
    statistics: tl.tuple,
    late: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return a tile's output, and store it if it is wanted."""
    EVICT: tl.constexpr = "evict_first" if TILE.looped else ""
    full_size, angles, prefetched = late
    # A rotation needs two chunks at once. Otherwise each is stored before the next one's parameters load.
    ys: tl.tuple = ()
    for chunk in tl.static_range(len(angles)):
        ys += (
            _scaled(
                tensors, numbers, program, rows, columns, values, statistics, prefetched, chunk, STEPS, TILE
            ),
        )
    ys = rotate(ys, columns, angles, STEPS, TILE)
    results: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        if len(angles) > 0:
            z = ys[chunk]
        else:
            z = _scaled(
                tensors, numbers, program, rows, columns, values, statistics, prefetched, chunk, STEPS, TILE
            )
        post_residual, gate = full_size[chunk]
        if tensors.post_residual is not None:
            z += post_residual
        result = activate(z, tl.constexpr(STEPS.activation))
        if tensors.gate is not None and not STEPS.gate_first:
            result = gated(clamped(result, numbers), capped(gate, numbers), STEPS)
        if tensors.output is not None:
            store_tile(tensors.output, rows, columns[chunk], result, EVICT)
        results += (result,)
    return results


@triton.jit
def _quantize(
    tensors: ForwardTensors,
    space: Space,
    limits: Limits,
    program: tl.tuple,
    rows: Span,
    columns: tl.tuple,
    first: tl.tensor,
    results: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Quantize a tile's output if there is a `data` tensor. Return its amaxes, for a launch that has none."""
    values: tl.tuple = ()
    for chunk in tl.static_range(len(columns)):
        values += (smooth(tensors, limits, program, rows, columns[chunk], results[chunk], TILE),)
    if tensors.data is not None:
        quantize_tile(tensors, space, limits, rows, columns, first, values, FORMAT, TILE)
    return row_amax(values, TILE)


@triton.jit(do_not_specialize=["row_count"], repr=profile_name)
def row_forward(
    tensors: ForwardTensors,
    space: Space,
    row_count: tl.tensor,
    eps: tl.tensor,
    numbers: Numbers,
    limits: Limits,
    patience: tl.tensor,
    FORMAT: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    """Compute activate(rotate((h - mean) * rstd * scale + shift) + post_residual), and gate h or that."""
    COLUMNS: tl.constexpr = TILE.chunks * TILE.block
    TEAM: tl.constexpr = tensors.slots is not None
    if not TEAM:
        wait_for_previous(PDL)
    if tensors.num_rows is not None:
        row_count = counted_rows(tensors, limits, row_count)
    # An applying launch starts where the reducing one ended, with what is still in the cache.
    program = locate(space, not TILE.regime.reduces, TILE)
    rows = row_span(space, row_count, program, program[len(program) - 1], TILE)
    start = program[0] * space.segment_width
    count, looped = _split_segment(space, start, TILE)
    if TILE.regime.reduces and TILE.looped and not TEAM:
        before = _reduce_loop(tensors, numbers, space, program, rows, start, looped, STEPS, TILE)
    columns = columns_of(space, program, start + looped, STEPS, TILE)
    if TEAM:
        values, moments = _read_in_team(
            tensors, numbers, space, program, rows, columns, patience, STEPS, TILE, PDL
        )
    else:
        EVICT: tl.constexpr = "evict_first" if TILE.looped and TILE.regime.applies else ""
        values = _read(tensors, numbers, program, rows, columns, STEPS, TILE, EVICT)
    # The compiler moves no load across the sums' barriers, where it would wait for the cache.
    late = _read_late(tensors, numbers, program, rows, columns, TILE.prefetch, STEPS, TILE)

    if TILE.regime.reduces and not TEAM:
        moments = tile_moments(values, columns, count - looped, STEPS.centred, TILE)
        if TILE.looped:
            moments = merge_two(before, looped, moments, count - looped, STEPS.centred)
    elif STEPS.normalizes and not TEAM:
        moments = _merge_segments(tensors, space, rows, STEPS, TILE)

    if TILE.regime.applies:
        mean = moments.mean if STEPS.normalizes else 0.0
        rstd = tl.rsqrt(moments.squares / space.width + eps) if STEPS.normalizes else 1.0
        results = _write(tensors, numbers, program, rows, columns, values, (mean, rstd), late, STEPS, TILE)
        if FORMAT is not None:
            amax = _quantize(
                tensors, space, limits, program, rows, columns, start + looped, results, FORMAT, TILE
            )
        store_statistic(tensors.mean, rows, mean, rows.mask & (start == 0))
        store_statistic(tensors.rstd, rows, rstd, rows.mask & (start == 0))
        if TILE.looped:
            # Another thread may have stored the part of the sum that this one reads.
            if tensors.sum is not None and not TEAM:
                tl.debug_barrier()
            for done in range(COLUMNS, looped + COLUMNS, COLUMNS):
                first = start + looped - done
                spans = columns_of(space, program, first, STEPS, TILE)
                again = _read_again(tensors, numbers, program, rows, spans, STEPS, TILE)
                others = _read_late(tensors, numbers, program, rows, spans, True, STEPS, TILE)
                outputs = _write(
                    tensors, numbers, program, rows, spans, again, (mean, rstd), others, STEPS, TILE
                )
                if FORMAT is not None:
                    amax = tl.maximum(
                        amax,
                        _quantize(tensors, space, limits, program, rows, spans, first, outputs, FORMAT, TILE),
                    )
        if FORMAT is not None and tensors.data is None:
            store_statistic(tensors.partial_amax, rows, amax.to(tl.float32, bitcast=True), rows.mask)
    else:
        store_statistic(tensors.partial_mean, rows, moments.mean, rows.mask)
        store_statistic(tensors.partial_squares, rows, moments.squares, rows.mask)
