"""The tile rules for row norms.

Figures in the comments are multiples of a copy's time, measured on an H100 in bfloat16. Other
targets get the same rules, scaled by their wave size, registers, shared memory and compute units.
"""

import dataclasses
from typing import NamedTuple

from wavenorm._rows.problem import PARAMETER_GRADIENTS, RowProblem
from wavenorm._target import MAX_BLOCK_THREADS, Target

_MIN_WAVES = 4
_THREAD_REGISTERS = 255
# Registers that a thread needs for addresses and masks, and those that a window adds.
_OVERHEAD = 14
_WINDOW_OVERHEAD = 40

# The widest rows that one program loops over. A wider one no longer finds its second read in the
# cache, and split across the chip it is as fast with many rows and far faster with few.
_LOOPED_WIDTH = 2**18
_LOOPED_STRIDED_WIDTH = 4096
_MAX_FORWARD_SEGMENTS = 128

# Backward's loads in flight on a compute unit. At width 2,048, 32 KiB gives 1.10, 40 KiB 1.06 and
# 48 KiB 1.12: too few leave the memory idle, and too many let the programs drift apart.
_BYTES_IN_FLIGHT = 41 * 1024
# One program cannot turn smaller tiles around fast enough: 1.20 against 1.08 for two, at 6 KiB.
_MIN_SOLE_TILE_BYTES = 8 * 1024

# Windows need rows for each phase, and rows so wide that most of their stores are whole vectors.
_MIN_WINDOW_ROWS = 256
_MIN_WINDOW_WIDTH = 120


class Shape(NamedTuple):
    """A tile of `chunks` blocks of `rows` by `block` values, and the threads that hold it."""

    rows: int
    block: int
    chunks: int
    threads: int

    @property
    def columns(self) -> int:
        """The columns that the tile holds."""
        return self.block * self.chunks

    @property
    def per_thread(self) -> float:
        """The values that each thread holds."""
        return self.rows * self.columns / self.threads


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile's shape, and how programs use it. `Tile` explains the fields that the two share."""

    shape: Shape
    segment_width: int
    frugal: bool = False
    stages: int = 1
    phases: int = 1
    programs_per_unit: int = 1


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)


def pow2(number: int) -> int:
    """Round up to a power of two."""
    return 1 << (number - 1).bit_length()


def _pow2_below(number: float) -> int:
    return 1 << max(int(number).bit_length() - 1, 0)


def _row_shape(width: int, vector: int, max_chunks: int, max_threads: int, target: Target) -> Shape:
    """Hold whole rows, with a vector for each thread in each chunk.

    The block is the smallest that needs no more than `max_chunks`, unless threads run out. Fewer
    threads on a row mean fewer steps in each sum: LayerNorm at width 4,096 takes 1.02 with two
    chunks and 1.08 with one.
    """
    # A block is at least 64 bytes of a row, so that every access takes whole sectors.
    row_threads = min(
        max(pow2(ceil_div(width, max_chunks * vector)), min(4, pow2(ceil_div(width, vector)))), max_threads
    )
    threads = max(row_threads, _MIN_WAVES * target.wave)
    block = row_threads * vector
    return Shape(threads // row_threads, block, ceil_div(width, block), threads)


def _strided_shape(width: int, vector: int, rows: int, max_chunks: int, target: Target) -> Shape:
    """Hold whole strided rows: as many as fit the fewest threads, and at least `rows` of them.

    Here each sum crosses every wave for every row, so waves cost more than chunks do. LayerNorm
    over 96 channels takes 1.03 with 4 waves and 6 chunks, and 1.58 with 8 and 3.
    """
    block = pow2(ceil_div(width, max_chunks))
    threads = max(block * rows // vector, _MIN_WAVES * target.wave)
    return Shape(threads * vector // block, block, ceil_div(width, block), threads)


def _segment_shape(problem: RowProblem, chunks: int, target: Target) -> Shape:
    """Hold a piece of some rows. A strided piece is 128 bytes across: 1.75, against 2.16 for 64."""
    if problem.strided:
        threads, rows = _MIN_WAVES * target.wave, 8 * problem.vector
        return Shape(rows, threads * problem.vector // rows, chunks, threads)
    threads = 2 * _MIN_WAVES * target.wave
    return Shape(1, threads * problem.vector, chunks, threads)


def forward_tiling(problem: RowProblem, target: Target) -> Tiling:
    """Tile the forward pass. The row count plays no part, so it cannot change a row's result."""
    width = problem.width
    if width > (_LOOPED_STRIDED_WIDTH if problem.strided else _LOOPED_WIDTH):
        shape = _segment_shape(problem, 4, target)
        tiles = ceil_div(width, shape.columns * _MAX_FORWARD_SEGMENTS)
        return Tiling(shape, shape.columns * max(tiles, 4 if problem.strided else 1), frugal=True)
    if problem.strided:
        shape = _strided_forward_shape(problem, target)
        return Tiling(shape, width, frugal=shape.threads > 256)
    shape = _row_forward_shape(problem, target)
    # Loading parameters early hides their latency (1.01 against 1.04 for 2,048 rows of 4,096), but
    # costs occupancy if there are two or the row is wide (1.15 against 1.02 for LayerNorm at 8,192).
    return Tiling(shape, width, frugal="bias" in problem.tensors or width > 8192)


def _row_forward_shape(problem: RowProblem, target: Target) -> Shape:
    width, vector = problem.width, problem.vector
    if problem.widest_run == 1:
        # Loads of one element take a register each, so the same tile needs fewer, larger threads.
        shape = _row_shape(width, vector, 5, 256, target)
        return shape if shape.chunks <= 8 else Shape(1, 512 * vector, 3, 512)
    for threads in (512, MAX_BLOCK_THREADS):
        shape = _row_shape(width, vector, 3, threads, target)
        if shape.chunks <= 4:
            return shape
    # One program to a compute unit keeps the looped rows in the cache: 1.05 at width 65,536,
    # against 1.26 with half the tile. Its last tile is never read again, so it should be full.
    return shape._replace(chunks=min((4, 3), key=lambda chunks: -width % (chunks * shape.block)))


def _strided_forward_shape(problem: RowProblem, target: Target) -> Shape:
    # Fewer than 64 bytes across waste bandwidth: 1.16 against 1.01 over 256 channels.
    rows = 4 * problem.vector
    shape = _strided_shape(problem.width, problem.vector, rows, 6, target)
    if shape.threads <= 512:
        if problem.widest_run == 1 and shape.threads < 256:
            # With one element to a thread, more rows keep each sum in fewer waves: 1.07, from 1.47.
            return shape._replace(rows=2 * shape.rows, threads=2 * shape.threads)
        return shape
    # The registers of a full block hold a plain RMSNorm and no more.
    plain = not (
        problem.norm.centred or problem.norm.activation or {"sum", "input_bias"} & problem.tensors.keys()
    )
    threads, chunks = (MAX_BLOCK_THREADS, 4) if plain else (512, 3)
    return Shape(rows, threads * problem.vector // rows, chunks, threads)


def backward_tiling(problem: RowProblem, target: Target) -> Tiling:
    """Tile the backward pass: whole rows if the registers hold them, or else segments."""
    windowed = (
        problem.packed
        and problem.narrowest_run * problem.itemsize < 4
        and problem.width >= _MIN_WINDOW_WIDTH
        and problem.row_count >= _MIN_WINDOW_ROWS
    )
    phases = problem.vector if windowed else 1
    # Only accesses of four bytes or more can be copied to shared memory ahead of their use.
    pipelined = target.async_copy and (windowed or problem.narrowest_run * problem.itemsize >= 4)
    live = _live_registers(problem, pipelined or windowed or problem.narrowest_run > 1)
    # A very wide window may spill, which is cheaper than segments: 1.6 against 2.3 at width 12,287.
    overhead = _OVERHEAD + _WINDOW_OVERHEAD * (windowed and problem.width <= 8192)

    def fits(shape: Shape, registers: float) -> bool:
        limit = min(_THREAD_REGISTERS, target.registers // shape.threads)
        return shape.threads <= MAX_BLOCK_THREADS and shape.per_thread * registers + overhead <= limit

    whole = _backward_shapes(problem, phases, target)
    shape = next((shape for shape in whole if fits(shape, live)), None)
    # Reading a tile twice frees most of two registers: 1.18 against 1.84 for LayerNorm at 16,384.
    plain = pipelined and not (windowed or problem.norm.activation)
    frugal = shape is None and plain and not problem.strided and fits(whole[-1], live - 1.5)
    if frugal:
        shape = whole[-1]
    elif shape is None:
        pieces = [_segment_shape(problem, chunks, target) for chunks in ((2, 1) if windowed else (4, 2, 1))]
        shape = next((piece for piece in pieces if fits(piece, live)), pieces[-1])

    tile_bytes = shape.rows * min(shape.columns, problem.width) * problem.bytes_read
    if plain:
        split_strided = problem.strided and shape.columns < problem.width
        programs = 1 if tile_bytes >= _MIN_SOLE_TILE_BYTES and not split_strided else 2
        ahead = min(max(round(_BYTES_IN_FLIGHT / (programs * tile_bytes)), 2), 5)
    else:
        # Arithmetic or latency sets the pace, so take as many programs as the registers hold.
        registers = min(shape.per_thread * live + overhead + 16, _THREAD_REGISTERS)
        # A power of two: if the estimate is wrong, the programs still run in full rounds.
        programs = min(_pow2_below(target.registers / (shape.threads * registers)), 8)
        ahead = 2 if pipelined else 0

    # A tile that is read twice is buffered twice, and one such pair keeps the memory busy.
    buffer_bytes = shape.rows * shape.columns * problem.bytes_read * (2 if frugal else 1)
    room = target.shared_bytes * 7 // 8
    ahead = min(1 if frugal else ahead, room // buffer_bytes)
    programs = max(1, min(programs, room // max(ahead * buffer_bytes, 1)))
    return Tiling(shape, shape.columns, frugal, ahead + 1, phases, programs)


def _live_registers(problem: RowProblem, vectorized: bool) -> float:
    """Estimate the registers that backward needs for each value of its tile."""
    tensors = problem.tensors
    per_column = sum(name in tensors for name in ("weight", "bias", "input_bias", *PARAMETER_GRADIENTS))
    per_value = 2 + ("grad_sum" in tensors) + 2.5 * bool(problem.norm.activation)
    if not vectorized:
        per_value += 4 if problem.strided else 1
    if problem.strided:
        # Wider dtypes are spread over the threads differently, and pass through a second layout.
        mixed = any(tensors[name].dtype.itemsize > problem.itemsize for name in problem.activations)
        return (
            per_value
            + 1
            + 2 * mixed
            + 0.25 * problem.norm.centred
            + 0.5 * ("grad_sum" in tensors)
            + per_column / min(problem.narrowest_run, 6)
        )
    return per_value + per_column


def _backward_shapes(problem: RowProblem, phases: int, target: Target) -> list[Shape]:
    """Return the shapes that hold whole rows, best first."""
    width, vector = problem.width + phases - 1, problem.vector
    # The most threads that can each have all their registers: the fewer, the less overhead.
    threads = _pow2_below(target.registers / _THREAD_REGISTERS)
    if problem.strided:
        shapes = [
            _strided_shape(width, vector, rows * vector, chunks, target)
            for rows in (4, 2)
            for chunks in (6, 3)
        ]
        return [shape for shape in shapes if shape.threads <= 512]
    # Two programs of 4 waves hide a window's extra work, and one of 8 does not: 1.08 against 1.30.
    preferred = [_row_shape(width, vector, 5, threads, target)] if phases > 1 and width > 3072 else []
    return [*preferred, *(_row_shape(width, vector, chunks, threads, target) for chunks in (3, 1))]


def sum_shape(depth: int, target: Target) -> Shape:
    """Tile the sum of partial results. Latency sets its time, so each thread loads its share at once."""
    threads = _MIN_WAVES * target.wave
    return Shape(8, 4 * threads, 1, threads) if depth <= 32 else Shape(2 * threads, 16, 1, threads)
