"""Loads and stores of full-size tensors, parameters and statistics. Values are float32 in between."""

import triton
import triton.language as tl

from wavenorm._kernels.arguments import Space, TensorRef
from wavenorm._kernels.elementwise import bfloat16_bits, widened
from wavenorm._kernels.tiling import Span, block_of, multiple


@triton.jit
def _offset(coordinates: tl.tuple, strides: tl.tuple, UNITS: tl.tuple) -> tl.tensor:
    offset = 0
    for axis in tl.static_range(len(coordinates)):
        if UNITS[axis] > 0:
            offset += coordinates[axis] * multiple(strides[axis], UNITS[axis])
    return offset


@triton.jit
def column_offset(tensor: TensorRef, columns: Span) -> tl.tensor:
    """Return how far each column lies from the start of its row."""
    coordinates = columns.coordinates
    if tensor.policy.FIRST_COLUMN > 0:
        coordinates = (coordinates[0] + tensor.policy.FIRST_COLUMN,)
    return _offset(coordinates, tensor.column_strides, tensor.COLUMN_UNITS)


@triton.jit
def _tile_pointers(tensor: TensorRef, rows: Span, columns: Span) -> tl.tensor:
    start = _offset(rows.coordinates, tensor.row_strides, tensor.ROW_UNITS)
    if len(columns.window) > 0:
        # A window starts on a whole vector, which this tells the compiler.
        VECTOR: tl.constexpr = 128 // tensor.pointer.dtype.element_ty.primitive_bitwidth
        start = (start - columns.window[0]) // VECTOR * VECTOR
    along = column_offset(tensor, columns)
    return tensor.pointer + start + along


@triton.jit
def load_tile(tensor: TensorRef, rows: Span, columns: Span, EVICT: tl.constexpr) -> tl.tensor:
    """Load one chunk of a full-size tensor, with zeros outside the rows."""
    pointers = _tile_pointers(tensor, rows, columns)
    if len(columns.window) == 0:
        CACHE: tl.constexpr = ".cg" if tensor.policy.STREAMS and EVICT != "evict_last" else ""
        value = tl.load(pointers, rows.mask & columns.mask, 0.0, cache_modifier=CACHE, eviction_policy=EVICT)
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
    return widened(value, tensor.policy.ROUNDS_BY_HAND)


@triton.jit
def prefetch(tensor: TensorRef, rows: Span, columns: Span) -> None:
    """Ask NVIDIA's L2 cache for the lines that hold some values of a tensor, if that is present."""
    if tensor is not None:
        pointers = tl.where(rows.mask & columns.mask, _tile_pointers(tensor, rows, columns), tensor.pointer)
        # Triton wants a result, so the instruction names one in a comment.
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def store_tile(tensor: TensorRef, rows: Span, columns: Span, value: tl.tensor, EVICT: tl.constexpr) -> None:
    """Store one chunk of a full-size tensor."""
    pointers = _tile_pointers(tensor, rows, columns)
    if tensor.policy.ROUNDS_BY_HAND and pointers.dtype.element_ty == tl.bfloat16:
        value = (bfloat16_bits(value) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    if len(columns.window) == 0:
        tl.store(pointers, value, rows.mask & columns.mask, eviction_policy=EVICT)
    else:
        _, _, _, filled = columns.window
        tl.store(pointers, value, rows.mask & filled, eviction_policy=EVICT)
        tl.store(pointers, value, rows.mask & (columns.mask & ~filled))


@triton.jit
def parameter_pointers(tensor: TensorRef, program: tl.tuple, columns: Span) -> tl.tensor:
    """Return the addresses of one chunk of a tensor that all the program's rows share."""
    start = _offset(program, tensor.row_strides, tensor.ROW_UNITS)
    if len(columns.window) > 0:
        start -= columns.window[0] * tensor.column_strides[0]
    along = column_offset(tensor, columns)
    return tensor.pointer + start + along


@triton.jit
def load_parameter(tensor: TensorRef, program: tl.tuple, columns: Span, TILE: tl.constexpr) -> tl.tensor:
    """Load one chunk of a tensor that all the program's rows share."""
    pointers = parameter_pointers(tensor, program, columns)
    if TILE.run > 1 and not TILE.strided:
        # A load of a single row would be spread over the threads in its own way, and Triton would
        # move whole tiles through shared memory to match it, at 1.4 times the kernel's time.
        pointers += block_of(0, tl.int32, TILE.rows, TILE)
    return widened(tl.load(pointers, columns.mask, other=0.0), tensor.policy.ROUNDS_BY_HAND)


@triton.jit
def store_parameter(tensor: TensorRef, program: tl.tuple, columns: Span, value: tl.tensor) -> None:
    """Store one chunk of a tensor that all the program's rows share."""
    tl.store(parameter_pointers(tensor, program, columns), value, columns.mask)


@triton.jit
def row_offset(tensor: TensorRef, rows: Span) -> tl.tensor:
    """Return where each row starts."""
    return _offset(rows.coordinates, tensor.row_strides, tensor.ROW_UNITS)


@triton.jit
def statistic_pointers(tensor: TensorRef, rows: Span) -> tl.tensor:
    """Return the addresses of a tensor that holds one value for each row."""
    return tensor.pointer + row_offset(tensor, rows)


@triton.jit
def load_statistic(tensor: TensorRef, rows: Span) -> tl.tensor:
    """Load one value for each row, or zero if the tensor is absent."""
    if tensor is None:
        value = 0.0
    else:
        value = widened(
            tl.load(statistic_pointers(tensor, rows), rows.mask, other=0.0), tensor.policy.ROUNDS_BY_HAND
        )
    return value


@triton.jit
def load_broadcast(
    tensor: TensorRef, program: tl.tuple, rows: Span, columns: Span, TILE: tl.constexpr
) -> tl.tensor:
    """Load one chunk of a tensor that has a value for each column, for each row, or for each of both."""
    if not tensor.policy.BY_ROW:
        value = load_parameter(tensor, program, columns, TILE)
    elif len(tensor.column_strides) == 0:
        value = load_statistic(tensor, rows)
    else:
        value = load_tile(tensor, rows, columns, "")
    return value


@triton.jit
def load_segments(tensor: TensorRef, space: Space, rows: Span, TILE: tl.constexpr) -> tl.tensor:
    """Load the value that an earlier launch stored for each segment of each row, and then zeros."""
    segment = tl.expand_dims(tl.arange(0, TILE.segment_slots), 1 - TILE.axis)
    mask = rows.mask & (segment < space.programs.sizes[0])
    return tl.load(statistic_pointers(tensor, rows) + segment, mask, other=0.0)


@triton.jit
def store_statistic(tensor: TensorRef, rows: Span, value: tl.tensor, mask: tl.tensor) -> None:
    """Store one value for each row, if the tensor is present."""
    if tensor is not None:
        tl.store(statistic_pointers(tensor, rows), value, mask)
