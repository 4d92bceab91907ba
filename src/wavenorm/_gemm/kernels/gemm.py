"""The one GEMM kernel. Its two prologues and its epilogue are device functions that a launch passes in."""

import triton
import triton.language as tl

from wavenorm._gemm.kernels.arguments import GemmTensors
from wavenorm._gemm.kernels.operands import load, load_operand, prologue, span
from wavenorm._kernels.arguments import profile_name
from wavenorm._kernels.pdl import wait_for_previous

# Neighbouring programs take this many tiles along M at the same N, so both operands stay in the cache.
_GROUP_M = tl.constexpr(8)


@triton.jit
def _converted(operand: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if TILE.truncates and (operand.dtype == tl.int8 or operand.dtype == tl.uint8):
        operand = operand.to(tl.float32).to(tl.bfloat16, fp_downcast_rounding="rtz")
    return operand.to(tl.dtype(TILE.dtype))


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    left, right = _converted(left, TILE), _converted(right, TILE)
    if TILE.swap_ab:
        left, right = right, left
    # Hopper sums fp8 products with fewer bits than float32 has, so each block is added in full precision.
    imprecise: tl.constexpr = TILE.block_k if left.dtype.is_fp8() else None
    precision: tl.constexpr = TILE.precision
    return tl.dot(left, right, acc, precision, max_num_imprecise_acc=imprecise, out_dtype=acc.dtype)


@triton.jit
def _wait_for_mma() -> None:
    """Wait until Hopper's matrix instructions are done with their operands.

    Triton 3.6 to 3.8 let a loop overwrite an operand that these still read, if it is in registers or has
    a second reader, which gives wrong sums: https://github.com/triton-lang/triton/issues/9433.
    """
    # Triton wants a result, so the instruction names one in a comment.
    tl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _mainloop(
    tensors: GemmTensors,
    coordinates: tl.tuple,
    m: tl.tensor,
    accs: tl.tuple,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return the accumulators over one split of K, and an RMSNorm's sums of squares there."""
    split, batch, first_row, first_column = coordinates
    M_AXIS: tl.constexpr = 1 if TILE.swap_ab else 0
    EVEN: tl.constexpr = TILE.k == TILE.split_k * TILE.k_steps * TILE.block_k
    rows = span(first_row, m, TILE.block_m, False, M_AXIS)
    columns = span(first_column, TILE.n, TILE.block_n, TILE.n % TILE.block_n == 0, 1 - M_AXIS)
    block = span(0, TILE.k, TILE.block_k, EVEN, 1 - M_AXIS)
    squares = tl.zeros((rows[0] + block[0]).shape, tl.float32)
    for step in range(tl.constexpr(TILE.k_steps)):
        start = (split * TILE.k_steps + step) * TILE.block_k
        ks = span(start, TILE.k, TILE.block_k, EVEN, 1 - M_AXIS)
        left = prologue(LEFT, tensors.left, batch, rows, ks, TILE.pads_left, TILE)
        ks = span(start, TILE.k, TILE.block_k, EVEN, M_AXIS)
        if TILE.scales_sums:
            values = prologue(RIGHT, tensors.right[:1], batch, columns, ks, TILE.pads_right, TILE)[0]
            scale = load_operand(tensors.right[1], batch, columns, ks, TILE).to(tl.float32)
            accs = (accs[0] + _dot(left[0], values, tl.zeros_like(accs[0]), TILE) * scale,)
        else:
            right = prologue(RIGHT, tensors.right, batch, columns, ks, TILE.pads_right, TILE)
            for index in tl.static_range(len(accs)):
                accs = accs[1:] + (_dot(left[0], right[index], accs[0], TILE),)
        if TILE.eps is not None:
            squares += left[1].to(tl.float32) * left[1].to(tl.float32)
        if TILE.waits_for_mma:
            _wait_for_mma()
    return accs, tl.sum(squares, 1 - M_AXIS, keep_dims=True)


@triton.jit
def _coordinates(m: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Return this program's split, batch, first row and first column."""
    program = tl.program_id(0).to(tl.int64) if TILE.long_offsets else tl.program_id(0)
    splits: tl.constexpr = TILE.split_k if TILE.runs_mainloop else 1
    tiles_n: tl.constexpr = (TILE.n + TILE.block_n - 1) // TILE.block_n
    tiles_m = (m - 1) // TILE.block_m + 1
    split, tile = program % splits, program // splits
    batch, tile = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
    first_tile_m, tile = tile // (_GROUP_M * tiles_n) * _GROUP_M, tile % (_GROUP_M * tiles_n)
    group_m = tl.minimum(tiles_m - first_tile_m, _GROUP_M)
    return split, batch, (first_tile_m + tile % group_m) * TILE.block_m, tile // group_m * TILE.block_n


@triton.jit(do_not_specialize=["total_m"], repr=profile_name)
def gemm(
    tensors: GemmTensors,
    m: tl.tensor,
    total_m: tl.tensor,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    """Compute a tile of `epilogue(left @ right.T)`. Each batch has `m` rows, and all have `total_m`."""
    wait_for_previous(PDL)
    coordinates = _coordinates(m, TILE)
    split, batch, first_row, first_column = coordinates
    M_AXIS: tl.constexpr = 1 if TILE.swap_ab else 0
    rows = span(first_row, m, TILE.block_m, False, M_AXIS)
    columns = span(first_column, TILE.n, TILE.block_n, TILE.n % TILE.block_n == 0, 1 - M_AXIS)
    row, mask = batch * m + rows[0], rows[1] & columns[1]
    offsets = row * TILE.n + columns[0]
    total_m = total_m.to(row.dtype)

    zeros = tl.zeros(mask.shape, tl.int32 if TILE.dtype == "int8" else tl.float32)
    accs = (zeros,) if TILE.accumulators == 1 else (zeros, zeros)
    if TILE.runs_mainloop:
        accs, squares = _mainloop(tensors, coordinates, m, accs, LEFT, RIGHT, TILE)
    else:
        # A fixed order makes the sum deterministic.
        squares = tl.zeros(row.shape, tl.float32)
        for part in tl.static_range(tl.constexpr(TILE.split_k)):
            for index in tl.static_range(len(accs)):
                plane = tensors.partials.pointer + (part * TILE.accumulators + index) * total_m * TILE.n
                accs = accs[1:] + (accs[0] + tl.load(plane + offsets, mask),)
            if TILE.eps is not None:
                squares += tl.load(tensors.squares.pointer + part * total_m + row, rows[1])

    if TILE.runs_epilogue:
        inputs: tl.tuple = ()
        for index in tl.static_range(len(accs)):
            rstd = 1 if TILE.eps is None else tl.rsqrt(squares / TILE.k + TILE.eps)
            inputs += (accs[index] * rstd,)
        for index in tl.static_range(len(tensors.epilogue)):
            inputs += (load(tensors.epilogue[index], batch, rows, columns, False),)
        value = EPILOGUE(inputs, rows[0])[0]
        tl.store(tensors.output.pointer + offsets, value, mask)
    else:
        for index in tl.static_range(len(accs)):
            plane = tensors.partials.pointer + (split * TILE.accumulators + index) * total_m * TILE.n
            tl.store(plane + offsets, accs[index], mask)
        if TILE.eps is not None:
            tl.store(tensors.squares.pointer + split * total_m + row, squares, rows[1] & (first_column == 0))
