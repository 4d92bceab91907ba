"""BatchNorm, GroupNorm and InstanceNorm, forward, in three steps.

    reduce:  the moments of each channel, or of one split of its positions
    merge:   those of each set, and from them its statistics
    apply:   activate((input + input_bias - mean) * rstd * scale + shift + post_residual)

If a program can take whole sets, one launch does all three, in a single pass if a tile holds them and
else in two. So it does, in two, if a team of programs can take each set. Otherwise each step is a launch, and
the splits spread every set over the chip. Applying walks backwards, into what is still cached.
"""

import triton
import triton.language as tl

from wavenorm._channelnorm.kernels.arguments import ChannelSpace, ForwardTensors
from wavenorm._channelnorm.kernels.steps import (
    Program,
    Rows,
    columns_of,
    count_tiles,
    load_coefficients,
    locate_member,
    locate_program,
    locate_splits,
    partial_pointers,
    rows_of,
    set_sum,
    tile_start,
)
from wavenorm._kernels.access import load_statistic, load_tile, store_statistic, store_tile
from wavenorm._kernels.arguments import profile_name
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


@triton.jit
def _read(tensors: ForwardTensors, rows: Rows, columns: tl.tuple, EVICT: tl.constexpr) -> tl.tuple:
    return [load_tile(tensors.input, rows.full, span, EVICT) for span in columns]


@triton.jit
def _reduce(
    tensors: ForwardTensors, space: ChannelSpace, program: Program, rows: Rows, TILE: tl.constexpr
) -> tl.tuple:
    """Return the count and the moments of a program's share of each row."""
    COLUMNS: tl.constexpr = TILE.chunks * TILE.block
    EVICT: tl.constexpr = "evict_last" if TILE.regime.applies else ""
    if TILE.looped:
        steps = count_tiles(space.width // COLUMNS * COLUMNS, program, TILE)
        own = start_loop(True, TILE)
        for step in tl.range(steps, num_stages=TILE.stages):
            values = _read(tensors, rows, columns_of(space, program, step, TILE), EVICT)
            own = include_tile(own, step * TILE.chunks, values, True, TILE)
        count = steps * COLUMNS
        moments = finish_loop(own, steps * TILE.chunks, True, TILE)
        # One program has a last tile that is not full.
        rest = space.width - tile_start(program, steps, TILE)
        if rest > 0:
            columns = columns_of(space, program, steps, TILE)
            last = tile_moments(_read(tensors, rows, columns, EVICT), columns, rest, True, TILE)
            moments = merge_two(moments, count, last, rest, True)
            count += rest
    else:
        count = space.width
        columns = columns_of(space, program, 0, TILE)
        moments = tile_moments(_read(tensors, rows, columns, EVICT), columns, count, True, TILE)
    return count, moments


@triton.jit
def _store_partials(pointers: tl.tensor, rows: Rows, count: tl.tensor, moments: Moments) -> None:
    tl.store(pointers, tl.cast(count, tl.float32), rows.full.mask)
    tl.store(pointers + 1, moments.mean, rows.full.mask)
    tl.store(pointers + 2, moments.squares, rows.full.mask)


@triton.jit
def _count_partials(
    tensors: ForwardTensors, space: ChannelSpace, rows: Rows, TILE: tl.constexpr
) -> tl.tensor:
    """Return each channel's count of values, or one if it has none."""
    pointers, mask = locate_splits(tensors.partials, space, rows, 3, TILE)
    return tl.maximum(tl.sum(tl.load(pointers, mask, other=0.0), TILE.axis, keep_dims=True), 1.0)


@triton.jit
def _merge_partials(
    tensors: ForwardTensors, space: ChannelSpace, rows: Rows, count: tl.tensor, TILE: tl.constexpr
) -> Moments:
    """Return each channel's moments."""
    pointers, mask = locate_splits(tensors.partials, space, rows, 3, TILE)
    parts = Moments(tl.load(pointers + 1, mask, other=0.0), tl.load(pointers + 2, mask, other=0.0))
    return merge_columns(parts, tl.load(pointers, mask, other=0.0), count, TILE.axis)


@triton.jit
def _merge_members(
    tensors: ForwardTensors,
    rows: Rows,
    own: Moments,
    count: tl.tensor,
    members: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> Moments:
    """Merge the moments of `members` channels of each set, each of `count` values."""
    mean = own.mean + load_statistic(tensors.input_bias, rows.channels)
    squares = own.squares
    if STEPS.members > 1:
        together = tl.div_rn(set_sum(mean, STEPS, TILE), tl.cast(members, tl.float32))
        gap = tl.where(rows.channels.mask, mean - together, 0.0)
        squares = set_sum(squares + count * gap * gap, STEPS, TILE)
        mean = together
    return Moments(mean, squares)


@triton.jit
def _reduce_sets(
    tensors: ForwardTensors,
    space: ChannelSpace,
    program: Program,
    count: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> Moments:
    """Return the moments of each row's set, from its values or from their partial moments."""
    zeros = tl.expand_dims(tl.full((TILE.rows,), 0.0, tl.float32), TILE.axis)
    moments = Moments(zeros, zeros)
    for turn in tl.range(tl.constexpr(STEPS.turns), num_stages=1 if TILE.looped else TILE.stages):
        rows = rows_of(space, program, turn, STEPS, TILE)
        if TILE.regime.reduces:
            _, own = _reduce(tensors, space, program, rows, TILE)
        else:
            own = _merge_partials(tensors, space, rows, count, TILE)
        members = tl.minimum(STEPS.members - turn * STEPS.slots, STEPS.slots)
        own = _merge_members(tensors, rows, own, count, members, STEPS, TILE)
        moments = (
            merge_two(moments, turn * STEPS.slots * count, own, members * count, True)
            if STEPS.turns > 1
            else own
        )
    return moments


@triton.jit
def _store_statistics(
    tensors: ForwardTensors,
    rows: Rows,
    moments: Moments,
    size: tl.tensor,
    samples: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
) -> tl.tensor:
    """Store the statistics of sets of `size` values, move the running ones, and return `rstd`."""
    rstd = tl.rsqrt(tl.div_rn(moments.squares, size) + eps)
    unbiased = tl.div_rn(moments.squares, size - 1)
    store_statistic(tensors.mean, rows.sets, moments.mean, rows.first)
    store_statistic(tensors.rstd, rows.sets, rstd, rows.first)
    store_statistic(tensors.variance, rows.sets, unbiased, rows.first)
    if tensors.next_mean is not None:
        if tensors.batches is not None:
            momentum = tl.div_rn(1.0, tl.load(tensors.batches.pointer).to(tl.float32))
        mean = (1 - momentum) * load_statistic(tensors.running_mean, rows.sets) + momentum * moments.mean
        variance = (1 - momentum) * load_statistic(tensors.running_var, rows.sets) + momentum * unbiased
        # The host refuses a single value, unless only the device knows the count.
        moves = rows.first if tensors.total is None else rows.first & (size > 1)
        store_statistic(tensors.next_mean, rows.sets, tl.div_rn(mean, samples.to(tl.float32)), moves)
        store_statistic(tensors.next_var, rows.sets, tl.div_rn(variance, samples.to(tl.float32)), moves)
    return rstd


@triton.jit
def _line(tensors: ForwardTensors, rows: Rows, mean: tl.tensor, rstd: tl.tensor) -> tl.tuple:
    """Return each row's (centre, slope, shift). Centring first keeps a large mean from cancelling."""
    scale, shift = load_coefficients(tensors, rows)
    return mean - load_statistic(tensors.input_bias, rows.channels), rstd * scale, shift


@triton.jit
def _write(
    tensors: ForwardTensors,
    rows: Rows,
    columns: tl.tuple,
    values: tl.tuple,
    line: tl.tuple,
    STEPS: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    centre, slope, shift = line
    # No load moves past a store, so all of them come first.
    residuals = (
        ()
        if tensors.post_residual is None
        else [load_tile(tensors.post_residual, rows.full, span, EVICT) for span in columns]
    )
    for chunk in tl.static_range(len(columns)):
        z = (values[chunk] - centre) * slope + shift
        if tensors.post_residual is not None:
            z += residuals[chunk]
        store_tile(
            tensors.output, rows.full, columns[chunk], activate(z, tl.constexpr(STEPS.activation)), EVICT
        )


@triton.jit
def _apply_rows(
    tensors: ForwardTensors,
    space: ChannelSpace,
    program: Program,
    rows: Rows,
    line: tl.tuple,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    EVICT: tl.constexpr = "" if STEPS.use_running_stats else "evict_first"
    steps = count_tiles(space.width, program, TILE)
    for step in tl.range(steps, num_stages=TILE.stages):
        columns = columns_of(space, program, steps - 1 - step, TILE)
        _write(tensors, rows, columns, _read(tensors, rows, columns, EVICT), line, STEPS, EVICT)


@triton.jit
def _apply(
    tensors: ForwardTensors,
    space: ChannelSpace,
    program: Program,
    mean: tl.tensor,
    rstd: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    for turn in tl.range(tl.constexpr(STEPS.turns), num_stages=1 if TILE.looped else TILE.stages):
        rows = rows_of(space, program, STEPS.turns - 1 - turn, STEPS, TILE)
        _apply_rows(tensors, space, program, rows, _line(tensors, rows, mean, rstd), STEPS, TILE)


@triton.jit
def _count_columns(space: ChannelSpace, split: tl.tensor, splits: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return how many columns a split takes of each row."""
    COLUMNS: tl.constexpr = TILE.chunks * TILE.block
    full = space.width // COLUMNS
    rest = tl.where(split == full % splits, space.width % COLUMNS, 0)
    return (tl.cdiv(full - split, splits) * COLUMNS + rest).to(tl.float32)


@triton.jit
def _reduce_in_team(
    tensors: ForwardTensors,
    space: ChannelSpace,
    team: Program,
    size: tl.tensor,
    patience: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """Return this member's index, and the moments of its set."""
    state = join(team.splits * STEPS.turns, 0, patience, TILE)
    while state.member >= 0:
        program, rows = locate_member(space, team, state.member, STEPS, TILE)
        count, own = _reduce(tensors, space, program, rows, TILE)
        own = Moments(own.mean + load_statistic(tensors.input_bias, rows.channels), own.squares)
        counts = tl.where(rows.full.mask, tl.cast(count, tl.float32), 0.0)
        state = exchange(state, tensors.slots, merge_columns(own, counts, tl.sum(counts), None), TILE, PDL)

    member = tl.arange(0, TILE.segment_slots)
    channels = tl.maximum(tl.minimum(STEPS.members - member // team.splits * STEPS.slots, STEPS.slots), 0)
    sizes = channels * _count_columns(space, member % team.splits, team.splits, TILE)
    return state.own, merge_columns(Moments(*shared(state)), sizes, size, None)


@triton.jit(do_not_specialize=["samples", "splits"], repr=profile_name)
def channel_forward(
    tensors: ForwardTensors,
    space: ChannelSpace,
    samples: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    patience: tl.tensor,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    """Run the regime's steps. A channel has `count` values in each set, as a float."""
    program = locate_program(space, samples, splits, STEPS, TILE)
    rows = rows_of(space, program, 0, STEPS, TILE)
    size = count * STEPS.members
    if tensors.slots is None:
        wait_for_previous(PDL)

    if TILE.regime.name == "single_pass":
        columns = columns_of(space, program, 0, TILE)
        values = _read(tensors, rows, columns, "")
        own = tile_moments(values, columns, count, True, TILE)
        moments = _merge_members(tensors, rows, own, count, STEPS.members, STEPS, TILE)
        rstd = _store_statistics(tensors, rows, moments, size, samples, eps, momentum)
        _write(tensors, rows, columns, values, _line(tensors, rows, moments.mean, rstd), STEPS, "")
    elif tensors.slots is not None:
        member, moments = _reduce_in_team(tensors, space, program, size, patience, STEPS, TILE, PDL)
        program, rows = locate_member(space, program, member, STEPS, TILE)
        leader = Rows(rows.full, rows.channels, rows.sets, rows.first & (member == 0))
        rstd = _store_statistics(tensors, leader, moments, size, samples, eps, momentum)
        _apply_rows(tensors, space, program, rows, _line(tensors, rows, moments.mean, rstd), STEPS, TILE)
    elif TILE.regime.merges:
        if tensors.total is not None:
            count = _count_partials(tensors, space, rows, TILE)
            size = count
            store_statistic(tensors.total, rows.sets, count, rows.first)
        moments = _reduce_sets(tensors, space, program, count, STEPS, TILE)
        if tensors.share is not None:
            _store_partials(partial_pointers(tensors.share, space, rows, 0, 1, 3), rows, count, moments)
        rstd = _store_statistics(tensors, rows, moments, size, samples, eps, momentum)
        if TILE.regime.applies:
            _apply(tensors, space, program, moments.mean, rstd, STEPS, TILE)
    elif TILE.regime.reduces:
        reduced, moments = _reduce(tensors, space, program, rows, TILE)
        pointers = partial_pointers(tensors.partials, space, rows, program.split, program.splits, 3)
        _store_partials(pointers, rows, reduced, moments)
    elif STEPS.use_running_stats:
        mean = load_statistic(tensors.running_mean, rows.sets)
        rstd = tl.rsqrt(load_statistic(tensors.running_var, rows.sets) + eps)
        _apply(tensors, space, program, mean, rstd, STEPS, TILE)
        store_statistic(tensors.mean, rows.sets, mean, rows.first & (program.split == 0))
        store_statistic(tensors.rstd, rows.sets, rstd, rows.first & (program.split == 0))
    else:
        mean = load_statistic(tensors.mean, rows.sets)
        _apply(tensors, space, program, mean, load_statistic(tensors.rstd, rows.sets), STEPS, TILE)
