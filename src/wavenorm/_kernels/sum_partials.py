"""The second half of every split sum: add the partial results in a fixed order, and cast."""

import triton
import triton.language as tl

from wavenorm._kernels.arguments import Operand, Partials
from wavenorm._kernels.tiling import multiple
from wavenorm._kernels.waits import take_turn


@triton.jit
def _sum(partials: Operand, totals: Operand, array: Partials, lanes: tl.tensor) -> None:
    depth = lanes * array.per_lane + array.fixed
    size = multiple(partials.row_strides[0], partials.ROW_UNITS[0])
    start = tl.program_id(0).to(tl.int64) * array.BLOCK
    if start < size:
        index = start + tl.arange(0, array.BLOCK)
        total = tl.full((array.BLOCK,), 0.0, tl.float32)
        for first in range(0, depth, array.DEPTH):
            level = first + tl.arange(0, array.DEPTH).to(tl.int64)[:, None]
            pointers = partials.pointer + level * size + index
            total += tl.sum(tl.load(pointers, (level < depth) & (index < size), other=0.0), 0)
        tl.store(totals.pointer + index * totals.column_strides[0], total, index < size)


@triton.jit(do_not_specialize=["lanes"])
def sum_partials(tensors: tl.tuple, arrays: tl.tuple, lanes: tl.tensor, LINK: tl.constexpr) -> None:
    """Sum dense float32 arrays of shape (depth, size) to (size,).

    `tensors` alternates the arrays and their totals. The grid's second axis picks the array.
    """
    take_turn(LINK)
    for index in tl.static_range(len(arrays)):
        if tl.program_id(1) == index:
            _sum(tensors[2 * index], tensors[2 * index + 1], arrays[index], lanes)
