"""Which elements a program touches, and how it loads, stores and sums them.

A tile is a tuple of equal chunks, so that a width of 5,120 is five blocks of 1,024 and not one
block of 8,192 with three eighths masked. Values are float32 between a load and a store.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavenorm._kernels.arguments import Axes, Operand, Space


class Span(NamedTuple):
    """Rows or columns of a tile.

    Peeled columns count from the first aligned one, which `origin` then holds. Otherwise it is an
    empty tuple, since a device function cannot return None.
    """

    coordinates: Any
    mask: Any
    origin: Any


@triton.jit
def _multiple(value: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Return a multiple of `UNIT` unchanged, in a form from which the compiler can tell."""
    return value // UNIT * UNIT


@triton.jit
def _unravel(index: tl.tensor, axes: Axes) -> tl.tuple:
    coordinates = ()
    for axis in tl.static_range(len(axes.sizes) - 1):
        size = _multiple(axes.sizes[axis], axes.UNIT if axis == 0 else 1)
        coordinates += (index % size,)
        index //= size
    return coordinates + (index,)


@triton.jit
def _widen(index: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return index.to(tl.int64 if TILE.long_offsets else tl.int32)


@triton.jit
def locate(space: Space, BACKWARDS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Return this program's (segment, *part, lane)."""
    index = tl.program_id(0)
    if BACKWARDS:
        index = tl.num_programs(0) - 1 - index
    return _unravel(_widen(index, TILE), space.programs)


@triton.jit
def count_row_tiles(row_count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return how many values of `tile` cover the rows in `row_span`."""
    return tl.cdiv(_widen(row_count, TILE), TILE.rows * TILE.phases) * TILE.phases


@triton.jit
def row_span(space: Space, row_count: tl.tensor, program: tl.tuple, tile: tl.tensor, TILE: tl.constexpr) -> Span:
    """Return the rows of one tile, which lie `TILE.phases` apart."""
    index = tile // TILE.phases * TILE.rows + _widen(tl.arange(0, TILE.rows), TILE)
    index = tl.expand_dims(index * TILE.phases + tile % TILE.phases, TILE.axis)
    mask = index < _multiple(row_count, space.rows.UNIT)
    return Span(program + _unravel(index, space.rows), mask, ())


@triton.jit
def column_spans(space: Space, program: tl.tuple, first: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Return a span for each chunk from column `first` on, then one for any peeled ends."""
    width = _multiple(space.width, space.columns.UNIT)
    if TILE.phases > 1:
        phase = program[len(program) - 1] % TILE.phases
        head = (TILE.vector - phase * width % TILE.vector) % TILE.vector
        body = (width - head) // TILE.vector * TILE.vector
        origin = (head,)
    else:
        origin = ()
        body = width

    spans = ()
    for chunk in tl.static_range(tl.constexpr(TILE.chunks)):
        index = tl.arange(chunk * TILE.block, (chunk + 1) * TILE.block)
        index = first + _widen(index, TILE)
        if TILE.knob & 64:
            index = tl.max_contiguous(tl.multiple_of(index + space.segment_width // (1 << 30), 1), 1)
        index = tl.expand_dims(index, 1 - TILE.axis)
        mask = tl.full(index.shape, True, tl.int1) if chunk < TILE.whole_chunks else index < body
        spans += ((_unravel(index, space.columns), mask, origin),)

    if TILE.phases > 1:
        index = tl.arange(0, 2 * TILE.vector)[None, :]
        index = tl.where(index < head, index, index + body)
        spans += (((index,), index < width, ()),)
    # Appending to a tuple loses its items' field names, so they get those last.
    return [Span(*span) for span in spans]


@triton.jit
def _offset(coordinates: tl.tuple, strides: tl.tuple, UNITS: tl.tuple) -> tl.tensor:
    offset = 0
    for axis in tl.static_range(len(coordinates)):
        if UNITS[axis] > 0:
            offset += coordinates[axis] * _multiple(strides[axis], UNITS[axis])
    return offset


@triton.jit
def _tile_pointers(tensor: Operand, rows: Span, columns: Span) -> tl.tensor:
    start = _offset(rows.coordinates, tensor.row_strides, tensor.ROW_UNITS)
    if len(columns.origin) > 0:
        BITS: tl.constexpr = tensor.pointer.dtype.element_ty.primitive_bitwidth
        start = _multiple(start + columns.origin[0], 128 // BITS)
    along = _offset(columns.coordinates, tensor.column_strides, tensor.COLUMN_UNITS)
    return tensor.pointer + start + along


@triton.jit
def load_tile(tensor: Operand, rows: Span, columns: Span, EVICT: tl.constexpr) -> tl.tensor:
    """Load one chunk of an activation, with zeros outside the tensor."""
    pointers = _tile_pointers(tensor, rows, columns)
    mask = rows.mask & columns.mask
    return tl.load(pointers, mask, other=0.0, eviction_policy=EVICT).to(tl.float32)


@triton.jit
def store_tile(tensor: Operand, rows: Span, columns: Span, value: tl.tensor, EVICT: tl.constexpr) -> None:
    """Store one chunk of an activation."""
    tl.store(_tile_pointers(tensor, rows, columns), value, rows.mask & columns.mask, eviction_policy=EVICT)


@triton.jit
def _parameter_pointers(tensor: Operand, program: tl.tuple, columns: Span) -> tl.tensor:
    start = _offset(program, tensor.row_strides, tensor.ROW_UNITS)
    if len(columns.origin) > 0:
        start += columns.origin[0] * tensor.column_strides[0]
    along = _offset(columns.coordinates, tensor.column_strides, tensor.COLUMN_UNITS)
    return tensor.pointer + start + along


@triton.jit
def load_parameter(tensor: Operand, program: tl.tuple, columns: Span) -> tl.tensor:
    """Load one chunk of a tensor that all the program's rows share."""
    pointers = _parameter_pointers(tensor, program, columns)
    return tl.load(pointers, columns.mask, other=0.0).to(tl.float32)


@triton.jit
def store_parameter(tensor: Operand, program: tl.tuple, columns: Span, value: tl.tensor) -> None:
    """Store one chunk of a tensor that all the program's rows share."""
    tl.store(_parameter_pointers(tensor, program, columns), value, columns.mask)


@triton.jit
def statistic_pointers(tensor: Operand, rows: Span) -> tl.tensor:
    """Return the addresses of a tensor that holds one value for each row."""
    return tensor.pointer + _offset(rows.coordinates, tensor.row_strides, tensor.ROW_UNITS)


@triton.jit
def row_sum(chunks: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Sum a tile along its columns. Chunks add up within a thread, so threads meet only once."""
    total = chunks[0]
    for chunk in tl.static_range(1, tl.constexpr(TILE.chunks)):
        total += chunks[chunk]
    total = tl.sum(total, TILE.axis, keep_dims=True)
    if TILE.phases > 1:
        total += tl.sum(chunks[TILE.chunks], TILE.axis, keep_dims=True)
    return total
