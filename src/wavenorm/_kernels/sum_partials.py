"""The second half of every split sum: add the partial results in a fixed order, and cast."""

import triton
import triton.language as tl

from wavenorm._kernels.arguments import Operand
from wavenorm._kernels.tiling import multiple


@triton.jit
def _sum(partials: Operand, totals: Operand, depth: tl.tensor, TILE: tl.constexpr) -> None:
    size = multiple(partials.row_strides[0], partials.ROW_UNITS[0])
    index = tl.program_id(0).to(tl.int64) * TILE.block + tl.arange(0, TILE.block)
    total = tl.full((TILE.rows, TILE.block), 0.0, tl.float32)
    for first in range(0, depth, TILE.rows):
        level = first + tl.arange(0, TILE.rows).to(tl.int64)[:, None]
        pointers = partials.pointer + level * size + index
        total += tl.load(pointers, (level < depth) & (index < size), other=0.0)
    tl.store(totals.pointer + index, tl.sum(total, 0), index < size)


@triton.jit(do_not_specialize=["splits"])
def sum_partials(tensors: tl.tuple, repeats: tl.tuple, splits: tl.tensor, TILE: tl.constexpr) -> None:
    """Sum dense float32 arrays of shape (splits * repeats, size) to (size,).

    `tensors` alternates arrays and their totals. The grid's second axis picks the pair.
    """
    for pair in tl.static_range(len(repeats)):
        if tl.program_id(1) == pair:
            _sum(tensors[2 * pair], tensors[2 * pair + 1], splits * repeats[pair], TILE)
