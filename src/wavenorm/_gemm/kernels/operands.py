"""Loads of a GEMM's tensors by the tile, and the prologue that turns them into an operand."""

import triton
import triton.language as tl

from wavenorm._gemm.kernels.arguments import AxisGroup, Matrix
from wavenorm._gemm.kernels.decode import decode, nibbles, repeated
from wavenorm._kernels.tiling import multiple


@triton.jit
def _offset(index: tl.tensor, group: AxisGroup) -> tl.tensor:
    offset = 0
    for axis in tl.static_range(len(group.strides)):
        coordinate = index
        if axis < len(group.SIZES):
            coordinate, index = index % group.SIZES[axis], index // group.SIZES[axis]
        elif axis < len(group.sizes):
            coordinate, index = index % group.sizes[axis], index // group.sizes[axis]
        if group.UNITS[axis] != 0:
            offset += coordinate * multiple(group.strides[axis], group.UNITS[axis])
    return offset


@triton.jit
def span(
    start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr, EVEN: tl.constexpr, AXIS: tl.constexpr
) -> tl.tuple:
    """Return indices along one axis of a tile and their mask, and then the same for the first alone.

    `EVEN` says that none reaches the end.
    """
    index = tl.expand_dims(start + tl.arange(0, SIZE), 1 - AXIS)
    return index, tl.full(index.shape, True, tl.int1) if EVEN else index < end, start, start < end


@triton.jit
def load(
    matrix: Matrix, batch: tl.tensor, first: tl.tuple, second: tl.tuple, TO_LDS: tl.constexpr
) -> tl.tensor:
    """Load a tile over two spans, with a size of 1 along what does not vary."""
    pointers, mask = matrix.pointer + _offset(batch, matrix.batch), tl.full((), True, tl.int1)
    if len(matrix.first.strides) > 0:
        pointers += _offset(first[0] - matrix.START, matrix.first)
        mask = first[1] if matrix.END == 0 else (first[0] >= matrix.START) & (first[0] < matrix.END)
    if len(matrix.second.SIZES) > 0:
        # A tile that lies within one group of a scale reads that scale once.
        if matrix.second.UNITS[0] == 0 and matrix.second.SIZES[0] % second[0].numel == 0:
            second = second[2:]
    if len(matrix.second.strides) > 0:
        pointers += _offset(second[0], matrix.second)
        mask = second[1] & mask
    # With strides of zero, the mask may vary where the pointers do not.
    pointers, mask = tl.broadcast(pointers, mask)
    if TO_LDS and len(pointers.shape) == 2:
        # Triton may give several lanes the same vector of a lone row or column, such as a norm's weight.
        # It cannot compile that as a copy to LDS, where each lane writes after the last. Single values work.
        if pointers.shape[0] == 1 or pointers.shape[1] == 1:
            pointers = tl.max_contiguous(pointers, (1, 1))
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def load_operand(
    matrix: Matrix, batch: tl.tensor, first: tl.tuple, ks: tl.tuple, TILE: tl.constexpr
) -> tl.tensor:
    """Load the values of one of an operand's tensors for a block of K, and read each byte only once."""
    AXIS: tl.constexpr = 1 if ks[0].shape[0] == 1 else 0
    RUN: tl.constexpr = matrix.RUN
    if RUN > 1:
        EVEN: tl.constexpr = TILE.k == TILE.split_k * TILE.k_steps * TILE.block_k
        ks = span(ks[2] // RUN, (TILE.k + RUN - 1) // RUN, TILE.block_k // RUN, EVEN, AXIS)
    value = load(matrix, batch, first, ks, TILE.direct_to_lds)
    if matrix.NIBBLES:
        value = nibbles(value, matrix.CODE, matrix.IN_WORDS, AXIS, TILE)
    else:
        if len(matrix.CODE) > 0:
            value = decode(value, matrix.CODE)
            if RUN > 1 and TILE.dtype == "bf16" and value.dtype != tl.bfloat16:
                # bfloat16 holds any 8-bit scale exactly, and lets one instruction scale two values.
                value = value.to(tl.float32).to(tl.bfloat16)
        if RUN > 1:
            value = repeated(value, RUN, AXIS)
    return value


@triton.jit
def prologue(
    FORMULA: tl.constexpr,
    tensors: tl.tuple,
    batch: tl.tensor,
    first: tl.tuple,
    ks: tl.tuple,
    PADS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return a prologue's results for one block of K."""
    values = FORMULA([load_operand(each, batch, first, ks, TILE) for each in tensors], first[0])
    if PADS:
        values = [tl.where(ks[1], each.to(tl.float32), 0.0) for each in values]
    return [tl.broadcast(each, first[0] + ks[0])[0] for each in values]
