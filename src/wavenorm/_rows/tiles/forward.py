"""The forward pass's tile."""

from wavenorm._integers import ceil_div
from wavenorm._planning import Shape
from wavenorm._rows.norm import MODULATION
from wavenorm._rows.problem import RowProblem
from wavenorm._rows.tiles.shapes import Tiling, row_shape, segment_shape, strided_shape
from wavenorm._target import MAX_BLOCK_THREADS, MIN_WAVES, Target

# The widest rows that one program loops over. A wider one no longer finds its second read in the
# cache, and split across the chip it is as fast with many rows and far faster with few.
_LOOPED_WIDTH = 2**18
_LOOPED_STRIDED_WIDTH = 4096
_MAX_FORWARD_SEGMENTS = 128


def forward_tiling(problem: RowProblem, target: Target) -> Tiling:
    """Tile the forward pass. The row count plays no part, so it cannot change a row's result."""
    width = problem.width
    if width > (_LOOPED_STRIDED_WIDTH if problem.strided else _LOOPED_WIDTH):
        return split_tiling(problem, target)
    if problem.strided:
        shape = _strided_forward_shape(problem, target)
        return Tiling(shape, width, prefetch=shape.threads <= 256)
    shape = _row_forward_shape(problem, target)
    # Loading parameters early hides their latency (1.01 against 1.04 for 2,048 rows of 4,096), but
    # costs occupancy with more tensors or a wide row (1.15 against 1.02 for LayerNorm at 8,192).
    light = (
        width <= 8192
        and not {"bias", "residual", "mod_shift", "gate", "post_residual"} & problem.tensors.keys()
    )
    return Tiling(shape, width, prefetch=light)


def split_tiling(problem: RowProblem, target: Target) -> Tiling:
    """Share each row between programs."""
    shape = segment_shape(problem, 4, target)
    tiles = ceil_div(problem.width, shape.columns * _MAX_FORWARD_SEGMENTS)
    return Tiling(shape, shape.columns * max(tiles, 8 if problem.strided else 1))


def _row_forward_shape(problem: RowProblem, target: Target) -> Shape:
    width, vector, min_threads = problem.width, problem.vector, MIN_WAVES * target.wave
    if problem.widest_run == 1:
        # Loads of one element take a register each, so the same tile needs fewer, larger threads.
        shape = row_shape(width, vector, 5, min_threads, 256)
        return shape if shape.chunks <= 8 else Shape(1, 512 * vector, 3, 512)
    # Quantizing does more for each row, which a thread with more values spreads further.
    chunks = 5 if "data" in problem.tensors else 3
    # More chunks beat more threads: 1.00 against 1.11 for LayerNorm at width 9,216.
    for max_threads, max_chunks in ((256, 5), (512, 4), (MAX_BLOCK_THREADS, 4)):
        shape = row_shape(width, vector, chunks, min_threads, max_threads)
        if shape.chunks <= max_chunks:
            return shape
    # One program to a compute unit keeps the looped rows in the cache: 1.05 at width 65,536,
    # against 1.26 with half the tile. Its last tile is never read again, so it should be full.
    return shape._replace(chunks=min((4, 3), key=lambda count: -width % (count * shape.block)))


def _strided_forward_shape(problem: RowProblem, target: Target) -> Shape:
    # Fewer than 64 bytes across waste bandwidth: 1.16 against 1.01 over 256 channels.
    rows = 4 * problem.vector
    shape = strided_shape(problem.width, problem.vector, rows, 6, target)
    if shape.threads <= 512:
        if problem.widest_run == 1 and shape.threads < 256:
            # With one element to a thread, more rows keep each sum in fewer waves: 1.07, from 1.47.
            return shape._replace(rows=2 * shape.rows, threads=2 * shape.threads)
        return shape
    # The registers of a full block hold a plain RMSNorm and no more.
    plain = not (
        problem.norm.centred
        or problem.norm.activation
        or {"sum", "input_bias", "gate", "post_residual", *MODULATION} & problem.tensors.keys()
    )
    threads = MAX_BLOCK_THREADS if plain else 512
    block = threads * problem.vector // rows
    # A fourth chunk fits too, unless a loop needs the registers.
    return Shape(rows, block, 4 if problem.width <= 4 * block else 3, threads)
