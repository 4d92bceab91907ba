"""Which elements a program touches, and how it loads, stores and sums them.

A tile is a tuple of equal chunks, so that a width of 5,120 is five blocks of 1,024 and not one
block of 8,192 with three eighths masked. Values are float32 between a load and a store.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavenorm._kernels.arguments import Axes, Operand, Space


class Span(NamedTuple):
    """Rows or columns of a tile. `window` is empty unless the tile has phases."""

    coordinates: Any
    mask: Any
    window: Any


@triton.jit
def multiple(value: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Return a multiple of `UNIT` unchanged, in a form from which the compiler can tell."""
    return value if UNIT == 1 else value // UNIT * UNIT


@triton.jit
def _unravel(index: tl.tensor, axes: Axes) -> tl.tuple:
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(axes.sizes) - 1):
        size = multiple(axes.sizes[axis], axes.UNIT if axis == 0 else 1)
        coordinates += (index % size,)
        index //= size
    return coordinates + (index,)


@triton.jit
def _widen(index: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return index.to(tl.int64 if TILE.long_offsets else tl.int32)


@triton.jit
def block_of(VALUE: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return a constant block of `ROWS` rows."""
    return tl.full((ROWS, TILE.block) if TILE.axis == 1 else (TILE.block, ROWS), VALUE, DTYPE)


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
def row_span(
    space: Space, row_count: tl.tensor, program: tl.tuple, tile: tl.tensor, TILE: tl.constexpr
) -> Span:
    """Return the rows of one tile, which lie `TILE.phases` apart."""
    index = tile // TILE.phases * TILE.rows + _widen(tl.arange(0, TILE.rows), TILE)
    index = tl.expand_dims(index * TILE.phases + tile % TILE.phases, TILE.axis)
    mask = index < multiple(row_count, space.rows.UNIT)
    window = (index == row_count - 1,) if TILE.overhang else ()
    return Span(program + _unravel(index, space.rows), mask, window)


@triton.jit
def _below(index: tl.tensor, stop: tl.tensor, KNOWN: tl.constexpr) -> tl.tensor:
    """Return `index < stop`, as a constant if it is `KNOWN` to hold."""
    return tl.full(index.shape, True, tl.int1) if KNOWN else index < stop


@triton.jit
def column_spans(space: Space, program: tl.tuple, first: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Return a span for each chunk from column `first` on."""
    width = multiple(space.width, space.columns.UNIT)
    spans: tl.tuple = ()
    for chunk in tl.static_range(tl.constexpr(TILE.chunks)):
        index = tl.arange(chunk * TILE.block, (chunk + 1) * TILE.block)
        if TILE.run < 8 and not TILE.strided:
            # Aligned parameters would otherwise give each thread a longer run of columns, and the
            # activations' accesses would no longer coalesce.
            index = tl.multiple_of(tl.max_contiguous(index, tl.constexpr(TILE.run)), tl.constexpr(TILE.run))
        index = tl.expand_dims(first + _widen(index, TILE), 1 - TILE.axis)
        if TILE.phases == 1:
            spans += ((_unravel(index, space.columns), _below(index, width, chunk < TILE.whole_chunks), ()),)
        else:
            # The row fills the window's positions from `shift` to `stop`.
            shift = program[len(program) - 1] % TILE.phases * width % TILE.phases
            stop = shift + width
            mask = _below(index, stop, chunk < TILE.whole_chunks)
            touched = _below(index, tl.cdiv(stop, TILE.phases) * TILE.phases, chunk < TILE.whole_chunks)
            before_tail = _below(index, stop // TILE.phases * TILE.phases, chunk < TILE.whole_chunks)
            filled = before_tail
            if chunk == 0:
                mask &= index >= shift
                filled &= ~(index < tl.cdiv(shift, TILE.phases) * TILE.phases)
            spans += (((index,), mask, (shift, touched, before_tail, filled)),)
    # Appending to a tuple loses its items' field names, so they get those last.
    return [Span(*span) for span in spans]


@triton.jit
def _offset(coordinates: tl.tuple, strides: tl.tuple, UNITS: tl.tuple) -> tl.tensor:
    offset = 0
    for axis in tl.static_range(len(coordinates)):
        if UNITS[axis] > 0:
            offset += coordinates[axis] * multiple(strides[axis], UNITS[axis])
    return offset


@triton.jit
def _tile_pointers(tensor: Operand, rows: Span, columns: Span) -> tl.tensor:
    start = _offset(rows.coordinates, tensor.row_strides, tensor.ROW_UNITS)
    if len(columns.window) > 0:
        BITS: tl.constexpr = tensor.pointer.dtype.element_ty.primitive_bitwidth
        start = multiple(start - columns.window[0], 128 // BITS)
    along = _offset(columns.coordinates, tensor.column_strides, tensor.COLUMN_UNITS)
    return tensor.pointer + start + along


@triton.jit
def load_tile(tensor: Operand, rows: Span, columns: Span, EVICT: tl.constexpr) -> tl.tensor:
    """Load one chunk of an activation, with zeros outside the rows."""
    pointers = _tile_pointers(tensor, rows, columns)
    if len(columns.window) == 0:
        value = tl.load(pointers, rows.mask & columns.mask, other=0.0, eviction_policy=EVICT)
    else:
        # The end vectors reach into the neighbouring rows.
        _, touched, before_tail, _ = columns.window
        if len(rows.window) > 0:
            touched = before_tail | (touched & ~rows.window[0])
        value = tl.load(pointers, rows.mask & touched, other=0.0, eviction_policy=EVICT)
        if len(rows.window) > 0:
            # The last row has no next one, so it reads its tail by the element.
            tail = rows.window[0] & columns.mask & ~before_tail
            value = tl.where(tail, tl.load(pointers, tail, other=0.0), value)
        value = tl.where(columns.mask, value, 0.0)
    return value.to(tl.float32)


@triton.jit
def store_tile(tensor: Operand, rows: Span, columns: Span, value: tl.tensor, EVICT: tl.constexpr) -> None:
    """Store one chunk of an activation."""
    pointers = _tile_pointers(tensor, rows, columns)
    if len(columns.window) == 0:
        tl.store(pointers, value, rows.mask & columns.mask, eviction_policy=EVICT)
    else:
        _, _, _, filled = columns.window
        tl.store(pointers, value, rows.mask & filled, eviction_policy=EVICT)
        tl.store(pointers, value, rows.mask & (columns.mask & ~filled))


@triton.jit
def _parameter_pointers(tensor: Operand, program: tl.tuple, columns: Span) -> tl.tensor:
    start = _offset(program, tensor.row_strides, tensor.ROW_UNITS)
    if len(columns.window) > 0:
        start -= columns.window[0] * tensor.column_strides[0]
    along = _offset(columns.coordinates, tensor.column_strides, tensor.COLUMN_UNITS)
    return tensor.pointer + start + along


@triton.jit
def load_parameter(tensor: Operand, program: tl.tuple, columns: Span, TILE: tl.constexpr) -> tl.tensor:
    """Load one chunk of a tensor that all the program's rows share."""
    pointers = _parameter_pointers(tensor, program, columns)
    if TILE.run > 1 and not TILE.strided:
        # A load of a single row would be spread over the threads in its own way, and Triton would
        # move whole tiles through shared memory to match it, at 1.4 times the kernel's time.
        pointers += block_of(0, tl.int32, TILE.rows, TILE)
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
def store_statistic(tensor: Operand, rows: Span, value: tl.tensor, mask: tl.tensor) -> None:
    """Store one value for each row, if the tensor is present."""
    if tensor is not None:
        tl.store(statistic_pointers(tensor, rows), value, mask)


@triton.jit
def chunk_sum(chunks: tl.tuple) -> tl.tensor:
    """Add a tile's chunks elementwise."""
    total = chunks[0]
    for chunk in tl.static_range(1, len(chunks)):
        total += chunks[chunk]
    return total


@triton.jit
def row_sum(chunks: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Sum a tile along its columns. Chunks add up within a thread, so threads meet only once."""
    return tl.sum(chunk_sum(chunks), TILE.axis, keep_dims=True)
