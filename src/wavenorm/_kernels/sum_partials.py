"""The second half of every split sum: add the partial results in a fixed order, and cast."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["splits"])
def sum_partials(tensors: tl.tuple, shapes: tl.tuple, splits: tl.tensor, TILE: tl.constexpr) -> None:
    """Sum dense float32 arrays of shape (splits, repeats, size) to (size,).

    `tensors` alternates arrays and their totals, and `shapes` holds each pair's (repeats, size).
    The grid's second axis picks the pair.
    """
    index = tl.program_id(0).to(tl.int64) * TILE.block + tl.arange(0, TILE.block)
    for pair in tl.static_range(len(shapes)):
        if tl.program_id(1) == pair:
            depth = splits * shapes[pair][0]
            size = shapes[pair][1]
            total = tl.full((TILE.rows, TILE.block), 0.0, tl.float32)
            for first in range(0, depth, TILE.rows):
                level = first + tl.arange(0, TILE.rows).to(tl.int64)[:, None]
                pointers = tensors[2 * pair].pointer + level * size + index
                total += tl.load(pointers, (level < depth) & (index < size), other=0.0)
            tl.store(tensors[2 * pair + 1].pointer + index, tl.sum(total, 0), index < size)
